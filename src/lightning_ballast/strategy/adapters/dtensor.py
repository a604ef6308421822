"""FSDP2 and tensor parallelism, alone or together: a parameter is a DTensor, and each rank holds a box of it."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.distributed.tensor.placement_types import _StridedShard
from typing_extensions import override

from lightning_ballast.errors import UnsupportedError
from lightning_ballast.strategy.adapter import Adapter, Unit
from lightning_ballast.strategy.group import Group
from lightning_ballast.strategy.model import Located, Members, Setup
from lightning_ballast.strategy.shard import Gradients, Layout
from lightning_ballast.strategy.updates import PaddedUpdates, Updates
from lightning_ballast.strategy.usage import Deadlock, Usage
from lightning_ballast.strategy.versions import of_torch, require, require_declared


class DTensorAdapter(Adapter):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._units: list[Any] = [unit for unit in self.module.modules() if isinstance(unit, FSDPModule)]
        self._editable_in_forward = not self._units
        for unit in self._units:
            require(unit, "_get_fsdp_state")
            require(unit._get_fsdp_state(), "_training_state", "_register_pre_backward_hook")
            require(unit._get_fsdp_state(), "_state_ctx", "_modules_to_run_forward")
        for _, parameters in self._parameter_sets():
            require(parameters, "fsdp_params", "_all_gather_result", "_to_sharded", "_init_mp_dtypes")
            require(parameters, "_training_state", "_post_forward_indices", "comm_ctx")
            for member in parameters.fsdp_params:
                require(member, "sharded_param")
                require_declared(type(member), "_unsharded_param", "_sharded_post_forward_param")

    @override
    def set_trainable(self, flags: Mapping[str, bool]) -> None:
        super().set_trainable(flags)
        for _, parameters in self._parameter_sets():
            # FSDP2 takes its dtypes from what is trainable at the first forward (pytorch/pytorch#186998).
            parameters._init_mp_dtypes()

    @cached_property
    def updates(self) -> Updates:
        return PaddedUpdates(self, self.setup)

    @override
    def watch_usage(self) -> Usage:
        members = {
            self._name_of(member.sharded_param): (member, unit, parameters)
            for unit, parameters in self._parameter_sets()
            for member in parameters.fsdp_params
        }
        return _FSDP2Usage(self, members) if members else Usage(self)

    @override
    @contextmanager
    def rerunning(self) -> Iterator[None]:
        with super().rerunning():
            try:
                yield
            finally:
                self._abandon_pass()

    @override
    def units(self) -> list[Unit]:
        if self._units:
            return [Unit(unit, unit, gather_for_backward=partial(_gather_for_backward, unit)) for unit in self._units]
        return [
            Unit(layer, layer, waits_in_call=True)
            for layer in self.module.modules()
            if any(isinstance(parameter, DTensor) for parameter in layer.parameters(recurse=False))
        ]

    @override
    def _locate(self, fetch: Callable[[], Tensor]) -> Located:
        tensor: Any = fetch()
        if not isinstance(tensor, DTensor):
            return super()._locate(fetch)
        require(tensor, "_local_tensor", "_spec")
        return _layout_of(tensor, self.group), lambda: fetch()._local_tensor  # type: ignore[attr-defined]

    def _abandon_pass(self) -> None:
        """Does FSDP's bookkeeping for the end of a backward, wherever the last forward or backward has stopped."""
        for state in (unit._get_fsdp_state() for unit in self._units):
            state._training_state = type(state._training_state).IDLE
            state._modules_to_run_forward.clear()
            state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
        for _, parameters in self._parameter_sets():
            parameters._training_state = type(parameters._training_state).IDLE
            parameters._post_forward_indices.clear()
            getattr(parameters.comm_ctx, "post_forward_order", []).clear()  # It appears at the first forward.

    @override
    def _drop_gathered(self) -> None:
        for _, parameters in self._parameter_sets():
            _drop_prefetch(parameters)
            # Not `reshard()`: that does nothing for a root unit whose forward an exception cut short.
            parameters._to_sharded()

    @override
    def _refresh_working_copies(self, communicate: bool) -> None:
        for unit in self._units:
            # With this event of the user's, the next gather would wait for the optimizer's step and not for the edit.
            unit.set_post_optim_event(None)

    def _parameter_sets(self) -> Iterator[tuple[Any, Any]]:
        """FSDP2's groups of parameters that are gathered and reduced together, each with its unit."""
        for unit in self._units:
            for parameters in of_torch.fsdp2_parameter_sets(unit._get_fsdp_state()):
                yield unit, parameters

    @override
    def _holder_of(self, parameter: nn.Parameter) -> tuple[Tensor, str | None]:
        return parameter, "_local_tensor" if isinstance(parameter, DTensor) else None

    @override
    def _ordinary_local_gradients(self, members: Members, found: Gradients, kinds: set[type]) -> Gradients | None:
        if not kinds <= {Tensor, DTensor}:
            return None
        tensors, placements = [], self._placements
        for name, gradient in zip(found.names, found.tensors, strict=True):
            if isinstance(gradient, DTensor):
                if gradient._spec.placements != placements.get(name):
                    return None
                tensors.append(gradient._local_tensor)
            elif gradient.is_sparse:
                return None
            else:
                tensors.append(gradient)
        return Gradients(found.scale, found.names, tensors, found.replicas)

    @cached_property
    def _placements(self) -> dict[str, Any]:
        return {name: each.placements for name, each in self.parameters.items() if isinstance(each, DTensor)}

    @override
    def _local_gradient(self, parameter: Any) -> Tensor:
        if not isinstance(parameter.grad, DTensor):
            return super()._local_gradient(parameter)
        if parameter.grad.placements != parameter.placements:
            # Sequence parallelism leaves partial sums. The optimizer would reduce them later in any case.
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        return parameter.grad.to_local()


class _FSDP2Usage(Usage):
    """Watches the gathered parameters, which are those in the graph. They appear at a unit's first forward."""

    def __init__(self, adapter: DTensorAdapter, members: dict[str, tuple[Any, Any, Any]]) -> None:
        super().__init__(adapter)
        self._members = members

    @override
    def before_backward(self, loss: Tensor) -> Deadlock | None:
        super().before_backward(loss)
        bundles: dict[Any, list[str]] = {}
        for name, (_, unit, parameters) in self._members.items():
            bundles.setdefault(parameters if of_torch.fsdp2_reduces_unused(unit, parameters) else name, []).append(name)
        return self._mismatch(
            self._predict(loss),
            bundles.values(),
            "FSDP2 reduces the gradients that each rank has, and their sizes would not match. Make each of them "
            "reach the loss on every rank, if need be multiplied by 0, or, from torch 2.13 on, call "
            "`set_reduce_scatter_unused_params(True)` on a unit that every rank uses.",
        )

    @override
    def _leaves(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in super()._leaves():
            if name not in self._members:
                yield name, parameter
            elif (gathered := getattr(self._members[name][0], "_unsharded_param", None)) is not None:
                yield name, gathered


def _gather_for_backward(unit: Any, value: Any) -> None:
    if (state := unit._get_fsdp_state())._training_state.name == "FORWARD":
        state._register_pre_backward_hook(value)


def _drop_prefetch(parameters: Any) -> None:
    """Drops a gather that no forward has used yet. The next would take it, and with it the old values."""
    pending, parameters._all_gather_result = parameters._all_gather_result, None
    if pending is None:
        return
    if pending.all_gather_work is not None:
        pending.all_gather_work.wait()
    if pending.all_gather_event is not None:
        pending.all_gather_event.synchronize()


def _layout_of(tensor: DTensor, group: Group) -> Layout:
    mesh, placements = tensor.device_mesh, tensor.placements
    _check_is_box(tensor)
    split_over = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
    parts = math.prod(mesh.size(axis) for axis in split_over)
    if parts == 1:
        return Layout.whole(tensor.shape, group)
    sizes, offsets = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)
    coordinate = mesh.get_coordinate()
    assert coordinate is not None
    # A mesh that is a slice of a larger one has copies along the other axes. The one with rank 0 in it counts.
    counted = 0 in mesh.mesh and not any(at for axis, at in enumerate(coordinate) if axis not in split_over)
    ranges = tuple((offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))
    return Layout(tuple(tensor.shape), ranges, replicas=group.size // parts, counted=counted)


def _check_is_box(tensor: DTensor) -> None:
    """Refuses placements under which a rank's part is no box.

    A strided shard is one when it only says that later axes split its dimension first, as FSDP2 over TP does.
    """
    placements: Any = tensor.placements
    for axis, placement in enumerate(placements):
        if isinstance(placement, _StridedShard):
            later = [a for a in range(axis + 1, len(placements)) if getattr(placements[a], "dim", -1) == placement.dim]
            is_box = placement.split_factor == math.prod(tensor.device_mesh.size(a) for a in later)
        else:
            is_box = placement.is_replicate() or isinstance(placement, Shard)
        if not is_box:
            raise UnsupportedError(
                f"A tensor of shape {tuple(tensor.shape)} has the placements {placements}, which Ballast cannot map "
                "to a part of the full tensor. Use `Shard` and `Replicate` for parameters and buffers."
            )
