"""Every rank holds every tensor, as on one device. The other adapters change what differs from this."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast import names
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.patching import set_requires_grad
from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.interface import Adapter, Wait
from lightning_ballast.strategy.layout import Layout
from lightning_ballast.strategy.shard import Gradients, Shard
from lightning_ballast.strategy.updates import Updates
from lightning_ballast.strategy.usage import Usage
from lightning_ballast.strategy.versions import of_torch, require

Located = tuple[Layout, Callable[[], Tensor]]
"""Where a tensor's local values belong, and how to read them."""

_Found = TypeVar("_Found")
_STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step")


@dataclass(frozen=True)
class _Members:
    """What one optimizer holds."""

    parameters: list[nn.Parameter]
    names: list[str]
    replicas: list[int]
    in_model: frozenset[str]
    ordinary: bool
    """Whether all are real, and none is empty."""


class ReplicatedAdapter(Adapter):
    _editable_in_forward = True
    _gathers_without_waiting = False
    """Whether the engine may gather the weights on a stream of its own, which does not wait for the current one."""

    def __init__(self, module: nn.Module, group: Group, scaler: GradScaler | None = None) -> None:
        self.module = module
        self.group = group
        self.fences = []
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        if self._scaler is not None:
            require(scaler, "_per_optimizer_states", "_get_scale_async")
        self._optimized: dict[Optimizer, _Members] = {}

    @cached_property
    def weights(self) -> dict[str, Shard]:
        self._drop_gathered()
        tensors = (*self.module.named_parameters(), *self.module.named_buffers())
        if lazy := [name for name, tensor in tensors if nn.parameter.is_lazy(tensor)]:
            raise UnsupportedError(
                f"{names.listed(lazy)} belong to a lazy module, and have no shape yet. "
                "Run one forward before `fit`, or in the module's `setup`."
            )
        found = (
            (f"{path}.{name}", parameter, parameter)
            for path, module in names.named_modules(self.module)
            for name, parameter in module._parameters.items()
            if parameter is not None
        )
        return {
            name: Shard(name, *self._locate_parameter(parameter), aliases, parameter)
            for name, aliases, parameter in _merge_tied(found)
        }

    @cached_property
    def buffers(self) -> dict[str, Shard]:
        # Modules assign new tensors to their buffers, so each read goes through the module.
        found = (
            (f"{path}.{name}", buffer, partial(getattr, module, name))
            for path, module in names.named_modules(self.module)
            for name, buffer in module._buffers.items()
            if buffer is not None and buffer.layout == torch.strided and name not in module._non_persistent_buffers_set
        )
        return {name: Shard(name, *self._locate(fetch), aliases) for name, aliases, fetch in _merge_tied(found)}

    @override
    @contextmanager
    def edit_weights(self, *, communicate: bool = True) -> Iterator[None]:
        for fence in self.fences:
            fence()
        with torch.no_grad():
            self._drop_gathered()
            if self._weights_are_offloaded:
                self.group.wait_for_device()  # Uploads of the old values may still be queued.
            yield
            self._refresh_working_copies(communicate)
            if self._gathers_without_waiting:
                self.group.wait_for_device()
            torch.clear_autocast_cache()  # of the 16-bit casts, inside the user's own `autocast`

    @override
    def check_editable(self) -> None:
        if self._editable_in_forward:  # Only an engine under a Trainer gets past this.
            return
        hook = self.trainer.lightning_module._current_fx_name
        if self.trainer.state.status == "running" and hook in _STEP_METHODS:
            raise UnsupportedError(
                f"The weights cannot be exchanged inside `{hook}`, where this engine holds gathered copies of them. "
                "Do it in a hook between batches, such as `on_train_batch_end` or `on_validation_batch_end`."
            )

    @override
    def gathered_copies(self) -> list[Tensor]:
        return []

    @override
    def optimized(self, optimizer: Optimizer) -> frozenset[str]:
        return self._members(optimizer).in_model

    @override
    def at_boundary(self) -> bool:
        return True

    @override
    def watch_step(self, optimizer: Optimizer) -> Callable[[bool], bool]:
        if self._scaler is None:
            return lambda _: True
        # The scaler fills this record during the step and then lets go of it. A fused optimizer is called even
        # on an overflow, so the record is the one witness that serves all optimizers.
        record = self._scaler_record(optimizer)
        return lambda finite: (
            record["stage"] is OptState.STEPPED and (finite or not any(record["found_inf_per_device"].values()))
        )

    @override
    def gradients(self, optimizer: Optimizer) -> Gradients:
        members, scale = self._members(optimizer), self._loss_scale(optimizer)
        found: list[Any] = [parameter.grad for parameter in members.parameters]
        # With thousands of small tensors, a loop in Python would cost more than the norm does.
        if members.ordinary and set(map(type, found)) == {Tensor} and not any(map(attrgetter("is_sparse"), found)):
            return Gradients(scale, list(members.names), found, list(members.replicas))
        gradients = Gradients(scale)
        for parameter, name, replicas in zip(members.parameters, members.names, members.replicas, strict=True):
            if parameter.grad is not None:
                gradients.add(name, self._local_gradient(parameter), replicas)
        return gradients

    @override
    def own_clipping(self) -> str | None:
        return None

    @override
    def check_training(self) -> None:
        pass

    @override
    def loss_scale(self) -> float | None:
        return None if self._scaler is None else self._scaler.get_scale()

    @override
    def unscaled_loss(self, loss: Tensor) -> Tensor:
        scale = None if self._scaler is None else self._scaler._get_scale_async()
        return loss if scale is None else loss / scale.reshape(())

    @override
    def unscale(self, optimizer: Optimizer) -> None:
        if self._scaler is not None and self._scaler_record(optimizer)["stage"] is OptState.READY:
            self._scaler.unscale_(optimizer)
            verdicts = self._scaler_record(optimizer)["found_inf_per_device"]
            verdicts.update({device: flag.view(()) for device, flag in verdicts.items()})  # as fused Adam wants it

    @override
    def set_trainable(self, flags: Mapping[str, bool]) -> None:
        self._drop_gathered()  # a unit that is left gathered keeps the old flags
        for name, flag in flags.items():
            set_requires_grad(self.parameters[name], flag)
        if flags:
            of_torch.show_flags_to_compiled_code()

    @override
    def check_thawing(self) -> None:
        pass

    @cached_property
    def updates(self) -> Updates:
        return Updates(self)

    @override
    def watch_usage(self) -> Usage:
        return Usage(self)

    @override
    def waits(self) -> list[Wait]:
        return []

    @override
    def side_exit(self, inner: nn.Module) -> Callable[[Any], None]:
        return lambda output: None

    @cached_property
    def _shard_of(self) -> dict[int, Shard]:
        return {id(shard.parameter): shard for shard in self.weights.values()}

    @cached_property
    def _weights_are_offloaded(self) -> bool:
        """Whether the engine keeps weights in host memory, and uploads them without making the host wait."""
        return any(shard.read().is_cpu for shard in self.weights.values())

    def _members(self, optimizer: Optimizer) -> "_Members":
        groups = self._parameter_groups(optimizer)
        count = sum(map(len, groups))  # fine-tuning callbacks add groups as they go
        if optimizer not in self._optimized or len(self._optimized[optimizer].parameters) != count:
            held = [parameter for group in groups for parameter in group]
            unknown = set(map(id, held)) - self._shard_of.keys()
            if late := [name for name, parameter in self.module.named_parameters() if id(parameter) in unknown]:
                raise UnsupportedError(
                    f"{names.listed(map(names.clean, late))} joined the model after training had started, so Ballast "
                    "does not follow them. Create them in `configure_model` or earlier, or start a new `fit`."
                )
            layouts = (self._locate_parameter(p)[0] if id(p) in unknown else self._shard_of[id(p)].layout for p in held)
            self._optimized[optimizer] = _Members(
                held,
                list(map(self._name_of, held)),
                [layout.replicas for layout in layouts],
                frozenset(self._name_of(parameter) for parameter in held if id(parameter) not in unknown),
                all(parameter.numel() and not parameter.is_complex() for parameter in held),
            )
        return self._optimized[optimizer]

    def _name_of(self, parameter: nn.Parameter) -> str:
        shard = self._shard_of.get(id(parameter))
        return shard.name if shard else "(a parameter outside the model)"

    def _locate(self, fetch: Callable[[], Tensor]) -> Located:
        return Layout.whole(fetch().shape, self.group), fetch

    def _locate_parameter(self, parameter: nn.Parameter) -> Located:
        return self._locate(lambda: parameter)

    def _drop_gathered(self) -> None:
        """Frees the full weights that a forward left behind, so that the next one gathers them anew."""

    def _refresh_working_copies(self, communicate: bool) -> None:
        """Brings the tensors that the forward uses in line with the masters."""

    def _parameter_groups(self, optimizer: Optimizer) -> list[list[nn.Parameter]]:
        return [group["params"] for group in optimizer.param_groups]

    def _local_gradient(self, parameter: Any) -> Tensor:
        if not parameter.grad.is_sparse:
            return parameter.grad
        parameter.grad = parameter.grad.coalesce()  # repeated indices must be added before they are squared
        return parameter.grad.values()

    def _loss_scale(self, optimizer: Optimizer) -> Tensor | float | None:
        if self._scaler is None:
            return None
        # Lightning has unscaled, unless the optimizer is fused and does that itself.
        still_scaled = self._scaler_record(optimizer)["stage"] is OptState.READY
        return self._scaler._get_scale_async() if still_scaled else 1.0

    def _scaler_record(self, optimizer: Optimizer) -> dict[str, Any]:
        assert self._scaler is not None
        return self._scaler._per_optimizer_states[id(optimizer)]


def _merge_tied(found: Iterable[tuple[str, Tensor, _Found]]) -> Iterator[tuple[str, tuple[str, ...], _Found]]:
    """From (name, tensor, payload) to (first name, other names, payload), once for each distinct tensor."""
    merged: dict[int, tuple[list[str], _Found]] = {}
    for name, tensor, payload in found:
        merged.setdefault(id(tensor), ([], payload))[0].append(names.clean(name))
    for (first, *others), payload in merged.values():
        yield first, tuple(others), payload
