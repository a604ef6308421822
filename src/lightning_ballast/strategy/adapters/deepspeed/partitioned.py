"""ZeRO-1 and 2: a parameter group is one flat tensor. Each rank has all of it, and the masters of one window."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast.patching import intercepted
from lightning_ballast.strategy.adapters.deepspeed.base import DeepSpeedAdapter, ZeroUsage
from lightning_ballast.strategy.adapters.deepspeed.updates import BF16Updates, SummingUpdates, Zero12Updates
from lightning_ballast.strategy.model import Located, Setup
from lightning_ballast.strategy.optimizer_state import Windows
from lightning_ballast.strategy.shard import Gradients, Layout
from lightning_ballast.strategy.usage import Usage
from lightning_ballast.strategy.versions import of_deepspeed, require


@dataclass(frozen=True)
class _Slot:
    """Where one parameter lies in its group."""

    layout: Layout
    working: Tensor
    """All of the parameter, inside the group's flat working copy."""
    partition: Tensor
    """This rank's masters for the group."""
    window: slice
    """The parameter's elements in `partition`."""


class _PartitionedAdapter(DeepSpeedAdapter):
    _updates_class = Zero12Updates

    @abstractmethod
    def _flat_groups(self) -> Iterator[tuple[list[nn.Parameter], list[int], Tensor, Tensor]]:
        """For each group: its parameters, their offsets, the flat working copy and this rank's masters."""

    @cached_property
    def _slots(self) -> dict[nn.Parameter, _Slot]:
        slots = {}
        for parameters, offsets, working, partition in self._flat_groups():
            size = partition.numel()
            for parameter, offset in zip(parameters, offsets, strict=True):
                start = self.group.rank * size - offset  # of this rank's window, seen from the parameter
                layout = Layout.flat_range(parameter.shape, start, start + size)
                window = slice(max(-start, 0), max(-start, 0) + layout.local_shape[0])
                slots[parameter] = _Slot(layout, working.data[offset : offset + layout.numel], partition, window)
        return slots

    @override
    def gathered_copies(self) -> list[Tensor]:
        return [working.data for _, _, working, _ in self._flat_groups()]

    @override
    def _windows(self) -> Windows:
        windows: Windows = {partition: [] for *_, partition in self._flat_groups()}
        for parameter, slot in self._slots.items():
            if slot.window.stop > slot.window.start:
                windows[slot.partition].append((self._name_of(parameter), slot.window))
        return windows

    @override
    def _locate_parameter(self, parameter: nn.Parameter) -> Located:
        if parameter not in self._slots:  # frozen when DeepSpeed started
            return super()._locate_parameter(parameter)
        slot = self._slots[parameter]
        return slot.layout, lambda: slot.partition.data[slot.window]

    @override
    def _holder_of(self, parameter: nn.Parameter) -> tuple[Tensor, str | None]:
        return self._slots[parameter].partition if parameter in self._slots else parameter, None

    @override
    def _refresh_working_copies(self, communicate: bool) -> None:
        if communicate:
            self._wrapper.update_lp_params()
        for parameter, slot in self._slots.items():
            # After `fit`, Lightning moves the parameters to the CPU, out of the flat tensor.
            if parameter.data_ptr() != slot.working.data_ptr():
                parameter.data.copy_(slot.working.view(parameter.shape))

    @override
    def _parameter_groups(self, optimizer: Optimizer) -> list[list[nn.Parameter]]:
        return self._held

    @cached_property
    def _held(self) -> list[list[nn.Parameter]]:
        return [list(self._slots)]

    @override
    def _settings_and_parameters(self, optimizer: Optimizer) -> Iterable[tuple[dict[str, Any], list[nn.Parameter]]]:
        held = (parameters for parameters, *_ in self._flat_groups())
        return zip(self._wrapper.optimizer.param_groups, held, strict=True)


class Zero12Adapter(_PartitionedAdapter):
    _needs = (
        "round_robin_bit16_groups",
        "bit16_groups_flat",
        "single_partition_of_fp32_groups",
        "averaged_gradients",
        "update_lp_params",
        "cpu_offload",
        "partition_gradients",
        "_hp_optimizer_states_linked",
    )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.steps_inside_forward and of_deepspeed.forgets_earlier_backwards():
            self._updates_class = SummingUpdates

    @override
    def gradients(self, optimizer: Optimizer) -> Gradients:
        wrapper, gradients = self._wrapper, Gradients(self._loss_scale(optimizer))
        if wrapper.cpu_offload:
            self.group.wait_for_device()  # The copies to the host may still be queued.
        for index, (names, windows) in enumerate(self._owned):
            gradients.names += names
            if wrapper.cpu_offload:
                flat = wrapper.single_partition_of_fp32_groups[index].grad
                gradients.tensors += [flat[window] for window in windows]
            else:
                # The pieces tile the partition. One that starts where no parameter does is padding.
                pieces = wrapper.averaged_gradients[index]
                starts = accumulate((piece.numel() for piece in pieces), initial=0)
                by_start = dict(zip(starts, pieces, strict=False))
                gradients.tensors += [by_start[window.start] for window in windows]
        gradients.replicas = [1] * len(gradients.names)
        return gradients

    @override
    def drop_unfinished_step(self) -> None:
        """Feigns an overflow, on which stage 2 drops its running sums. Its way of doing so differs by release."""
        wrapper = self._wrapper
        require(wrapper, "all_grad_tensors", "check_grad_overflow", "check_overflow", "_update_scale")
        checks, wrapper.check_grad_overflow = wrapper.check_grad_overflow, True
        try:
            with (
                intercepted(wrapper, "check_overflow", lambda *_, **__: setattr(wrapper, "overflow", True)),
                intercepted(wrapper, "_update_scale", lambda *_, **__: None),
            ):
                wrapper.step()
        finally:
            wrapper.check_grad_overflow, wrapper.overflow = checks, False
        wrapper.all_grad_tensors.clear()
        if isinstance(self.updates, SummingUpdates):
            self.updates.sums = None

    @override
    def watch_usage(self) -> Usage:
        return ZeroUsage(self, reduces_now=lambda: self._wrapper.partition_gradients or self.at_boundary())

    @cached_property
    def _owned(self) -> list[tuple[list[str], list[slice]]]:
        """For each group: the names of the parameters in this rank's partition, and their windows in it."""
        groups = ([p for p in held if self._slots[p].layout.local_shape[0]] for held, *_ in self._flat_groups())
        return [([self._name_of(p) for p in owned], [self._slots[p].window for p in owned]) for owned in groups]

    @override
    def _flat_groups(self) -> Iterator[tuple[list[nn.Parameter], list[int], Tensor, Tensor]]:
        # Not `_hp_mapping`, which is wrong with `round_robin_gradients`.
        wrapper = self._wrapper
        return zip(
            wrapper.round_robin_bit16_groups,
            of_deepspeed.parameter_offsets(wrapper),
            wrapper.bit16_groups_flat,
            wrapper.single_partition_of_fp32_groups,
            strict=True,
        )


class BF16Adapter(_PartitionedAdapter):
    """Stage 1 in bf16 with fp32 accumulation: the masters are partitioned, but the gradients are whole."""

    _updates_class = BF16Updates
    _needs = (
        "bf16_groups",
        "bf16_groups_flat",
        "fp32_groups_flat_partition",
        "fp32_groups_gradients",
        "fp32_groups_gradients_flat",
        "update_lp_params",
        "_hp_optimizer_states_linked",
    )

    @override
    def gradients(self, optimizer: Optimizer) -> Gradients:
        members = self._members(optimizer)
        tensors = list(chain.from_iterable(self._wrapper.fp32_groups_gradients))
        gradients = Gradients(None, members.names, tensors, [self.group.size] * len(tensors))
        return gradients.where(tensor.numel() for tensor in tensors)

    @override
    def _flat_groups(self) -> Iterator[tuple[list[nn.Parameter], list[int], Tensor, Tensor]]:
        wrapper = self._wrapper
        offsets = [of_deepspeed.end_to_end(group) for group in wrapper.bf16_groups]
        return zip(
            wrapper.bf16_groups, offsets, wrapper.bf16_groups_flat, wrapper.fp32_groups_flat_partition, strict=True
        )
