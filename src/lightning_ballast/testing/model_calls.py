"""Calls any module with the inputs that a test gives, and finds the prediction in what it returns."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_ballast.errors import ConfigurationError

OutputKey = str | int | Callable[[Any], Any] | None
_USUAL_KEYS = ("logits", "encoder_output", "combiner_output", "last_hidden_state")


def bind(module: nn.Module, inputs: Any, kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or list is positional arguments and a dict is keywords, unless `forward` takes it only as a whole."""
    spread: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    if isinstance(inputs, Mapping):
        spread = (), {**inputs, **kwargs}
    elif isinstance(inputs, tuple | list):
        spread = tuple(inputs), dict(kwargs)
    whole = (inputs,), dict(kwargs)
    if spread is None or (not _accepts(module, *spread) and _accepts(module, *whole)):
        return whole
    return spread


def to_device_of(module: nn.Module, data: Any) -> Any:
    return move_data_to_device(data, next(module.parameters()).device)


def loss_of(output: Any, target: Any, loss_fn: Callable[[Any, Any], Tensor] | None, key: OutputKey) -> Tensor:
    prediction = _prediction(output, key)
    loss = (loss_fn or _mean_squared_error)(prediction, target)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise ConfigurationError(f"`loss_fn` must return a tensor with one element; got {got}. Take its mean.")
    return loss


def _accepts(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(module.forward).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # TorchScript has no signature
        pass
    return True


def _prediction(output: Any, key: OutputKey) -> Any:
    if callable(key):
        return key(output)
    if key is not None:
        try:
            output = getattr(output, key) if isinstance(key, str) and not isinstance(output, Mapping) else output[key]
        except (LookupError, AttributeError, TypeError):
            raise ConfigurationError(f"`output_key={key!r}` is not in the output, {_outline(output)}.") from None
    while not isinstance(output, Tensor):
        fields = output if isinstance(output, Mapping) else {name: getattr(output, name, None) for name in _USUAL_KEYS}
        if usual := [fields[name] for name in _USUAL_KEYS if fields.get(name) is not None]:
            output = usual[0]
        elif isinstance(output, tuple | list) and output:
            output = output[0]
        elif isinstance(output, Mapping) and len(output) == 1:
            (output,) = output.values()
        else:
            raise ConfigurationError(
                f"Cannot tell the prediction in the output, {_outline(output)}. "
                "Pass `output_key`: a key, an index, or a function of the output."
            )
    return output


def _outline(output: Any) -> str:
    if isinstance(output, Mapping):
        return f"which has the keys {list(output)}"
    return f"which is a {type(output).__name__}" + (f" of {len(output)}" if isinstance(output, tuple | list) else "")


def _mean_squared_error(prediction: Any, target: Any) -> Tensor:
    if not isinstance(prediction, Tensor) or not isinstance(target, Tensor) or prediction.shape != target.shape:
        first, second = (tuple(t.shape) if isinstance(t, Tensor) else type(t).__name__ for t in (prediction, target))
        raise ConfigurationError(
            f"The default loss is MSE, which needs a target like the prediction, {first}; got {second}. "
            "Give such a target, or a `loss_fn`."
        )
    wide = torch.promote_types(prediction.dtype, torch.float32)
    return F.mse_loss(prediction.to(wide), target.to(prediction.device, wide))
