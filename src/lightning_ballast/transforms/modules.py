"""The modules that scale a field or a batch, and that decode a categorical field."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self, override

from lightning_ballast import arguments, devices
from lightning_ballast.errors import CheckpointError, ConfigurationError
from lightning_ballast.transforms.fields import replaced


class FieldScaler(nn.Module):
    """`(x - mean) / std`, and its `inverse`. Each is one number, or one for each feature along `dim`.

    Floats keep their dtype, and integers become floats.

    Args:
        mean: What is subtracted: a number, or a list with one for each feature.
        std: What it is then divided by, in the same forms. It must not be zero.
        dim: The dimension of the features.
        name: What an error message calls this field.

    Examples:
        >>> import torch
        >>> FieldScaler(mean=[1, 2], std=2)(torch.tensor([[3.0, 2.0]]))
        tensor([[1., 0.]])
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Any = 0.0, std: Any = 1.0, dim: int = -1, *, name: str = "the field") -> None:
        super().__init__()
        self.name = name
        self.dim = arguments.whole_number("dim", dim, at_least=-64)
        means, stds = _numbers(f"mean of {name}", mean), _numbers(f"scale of {name}", std)
        if zeros := (stds == 0).flatten().nonzero().flatten().tolist():
            where = f" at the features {zeros}" * stds.ndim
            raise ConfigurationError(f"The scale of {name} is zero{where}. Use 1 to leave a feature as it is.")
        if means.ndim and stds.ndim and len(means) != len(stds):
            raise ConfigurationError(
                f"There are {len(means)} means and {len(stds)} scales for {name}. Give equally many."
            )
        self.register_buffer("mean", means)
        self.register_buffer("std", stds)
        if not (on_default_device := torch.empty(0)).is_meta:
            self.to(on_default_device.device)

    @override
    def forward(self, x: Tensor) -> Tensor:
        mean, std, dtype = self._fitted_to(x)
        return ((x.to(mean.dtype) - mean) / std).to(dtype)

    def inverse(self, x: Tensor) -> Tensor:
        """Undoes the scaling of `x`."""
        mean, std, dtype = self._fitted_to(x)
        return (x.to(mean.dtype) * std + mean).to(dtype)

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`Module.to` comes here. On a device that has no float64, the values stay on the host and keep their bits."""
        destination = fn(self.mean.new_empty(0, dtype=torch.float32)).device
        if self.mean.dtype is torch.float64 and devices.widest_float(destination) is not torch.float64:
            return self
        before = self.mean, self.std
        super()._apply(fn, recurse)
        for new, old in zip((self.mean, self.std), before, strict=True):
            if new is not old and not old.is_meta:  # `to_empty` comes here too, and nothing else would fill them.
                new.copy_(old)
        return self

    def _fitted_to(self, x: Tensor) -> tuple[Tensor, Tensor, torch.dtype]:
        dtype = x.dtype if x.is_floating_point() or x.is_complex() else torch.get_default_dtype()
        mean, std = (value.to(x.device, torch.promote_types(dtype, torch.float32)) for value in (self.mean, self.std))
        features = max(mean.numel(), std.numel())
        if features == 1:
            return mean.reshape(()), std.reshape(()), dtype
        if not -x.ndim <= self.dim < x.ndim or x.shape[self.dim] != features:
            raise ConfigurationError(
                f"There are {features} values for dimension {self.dim} of {self.name}, whose shape is "
                f"{tuple(x.shape)}. Give one for each feature, or set `dim`."
            )
        shape = (-1,) + (1,) * (x.ndim - 1 - self.dim % x.ndim)
        return mean.reshape(shape), std.reshape(shape), dtype


class BatchScaler(nn.Module):
    """Scales the named fields of a batch, and returns a new batch. `scaler["pos"]` is one field's `FieldScaler`.

    Args:
        scalers: From a dotted path in the batch to the scaler of that field.
        optional: The paths that a batch may lack.
    """

    def __init__(self, scalers: Mapping[str, FieldScaler], optional: Collection[str] = ()) -> None:
        super().__init__()
        self.paths, self.optional = list(scalers), frozenset(optional)
        self.scalers = nn.ModuleList(scalers.values())

    def __getitem__(self, path: str | int) -> FieldScaler:
        if str(path) not in self.paths:
            raise KeyError(f"{path!r} is none of the fields {self.paths}.")
        return self.scalers[self.paths.index(str(path))]  # type: ignore[return-value]

    @override
    def forward(self, batch: Any) -> Any:
        for path in self.paths:
            batch = replaced(batch, path, self[path], optional=path in self.optional)
        return batch

    def inverse(self, batch: Any) -> Any:
        """Undoes the scaling of each named field of `batch`, and returns a new batch."""
        for path in self.paths:
            batch = replaced(batch, path, self[path].inverse, optional=path in self.optional)
        return batch

    def to_state(self) -> dict[str, Any]:
        fields = {
            path: {"mean": self[path].mean.cpu(), "std": self[path].std.cpu(), "dim": self[path].dim}
            for path in self.paths
        }
        return {"fields": fields, "optional": sorted(self.optional)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], owner: str) -> "BatchScaler":
        try:
            scalers = {path: FieldScaler(**saved, name=repr(path)) for path, saved in state["fields"].items()}
            return cls(scalers, state["optional"])
        except (KeyError, TypeError, AttributeError, ConfigurationError) as error:
            raise CheckpointError(f"The state of {owner} is damaged ({error}). Use another checkpoint.") from None


class OneHotDecoder(nn.Module):
    """Turns a categorical field's scores into one-hot, along `dim`. Of equal scores, the first wins.

    Args:
        dim: The dimension of the categories.

    Examples:
        >>> import torch
        >>> OneHotDecoder()(torch.tensor([[0.1, 0.7, 0.2]]))
        tensor([[0., 1., 0.]])
    """

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = arguments.whole_number("dim", dim, at_least=-64)

    @override
    def forward(self, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).scatter_(self.dim, scores.argmax(self.dim, keepdim=True), 1)


def _numbers(what: str, value: Any) -> Tensor:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not arguments.is_list(value):
        return torch.tensor(arguments.number(what, value), dtype=torch.float64, device="cpu")
    if not len(value):
        raise ConfigurationError(f"The {what} is an empty list. Give one number, or one for each feature.")
    return torch.tensor([arguments.number(what, item) for item in value], dtype=torch.float64, device="cpu")
