"""ZeRO-3: every parameter is cut into equal, padded ranges, one a rank."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast.patching import patch_for_good
from lightning_ballast.strategy.adapter import Unit
from lightning_ballast.strategy.adapters.deepspeed.base import DeepSpeedAdapter, ZeroUsage
from lightning_ballast.strategy.adapters.deepspeed.updates import Zero3Updates
from lightning_ballast.strategy.model import Located, Setup
from lightning_ballast.strategy.optimizer_state import Windows
from lightning_ballast.strategy.shard import Gradients, Layout
from lightning_ballast.strategy.usage import Usage
from lightning_ballast.strategy.versions import require


class _Owned(NamedTuple):
    """The parameters of one sub-group of which this rank has some elements."""

    names: list[str]
    positions: list[int]
    windows: list[slice]
    padded: list[tuple[int, int]]
    """The index in these lists of each that does not fill its range, and how many elements it has there."""


class Zero3InferenceAdapter(DeepSpeedAdapter):
    """ZeRO-3 outside `fit`, where there are no masters, only the ranges that the forward gathers."""

    _editable_in_forward = False
    _gathers_without_waiting = True
    _weights_are_offloaded = True  # The masters do not tell: `offload_param` moves the working copies alone.

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        require(self._partitioner, "partition_all_parameters")
        for parameter in self.module.parameters():
            require(parameter, "ds_tensor", "ds_shape", "ds_secondary_tensor")

    @property
    def _partitioner(self) -> Any:
        return self._wrapper

    @override
    def _locate_parameter(self, parameter: Any) -> Located:
        if not hasattr(parameter, "ds_tensor"):  # It was made after DeepSpeed had started.
            return super()._locate_parameter(parameter)
        size = parameter.ds_tensor.ds_numel
        layout = Layout.flat_range(parameter.ds_shape, self.group.rank * size, (self.group.rank + 1) * size)
        (count,) = layout.local_shape
        return layout, lambda: parameter.ds_tensor.data[:count]

    @override
    def _holder_of(self, parameter: nn.Parameter) -> tuple[Tensor, str | None]:
        return parameter, "ds_tensor"

    @override
    def _drop_gathered(self) -> None:
        self._partitioner.partition_all_parameters()
        # Once any engine in the process has asked for hierarchical partitions, all later ones keep such copies.
        for parameter in self.module.parameters():
            parameter.ds_secondary_tensor = None  # type: ignore[attr-defined]


class Zero3Adapter(Zero3InferenceAdapter):
    _updates_class = Zero3Updates
    _needs = (
        "fp16_groups",
        "fp16_partitioned_groups_flat",
        "fp32_partitioned_groups_flat",
        "grad_position",
        "averaged_gradients",
        "get_param_id",
        "offload_optimizer",
        "parameter_offload",
        "partial_offload",
        "sub_group_to_group_id",
    )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        require(self._partitioner.get_param_coordinator(), "_clean_inflight_param_registry", "_invalidate_trace")
        # DeepSpeed's own list misses a module that its parent holds twice, which would be read back as empty.
        require(self._engine, "_get_shared_params")
        patch_for_good(self._engine, "_get_shared_params", _first_names, self._engine.module)

    @property
    @override
    def _partitioner(self) -> Any:
        return self._wrapper.parameter_offload

    @override
    def watch_usage(self) -> Usage:
        return ZeroUsage(self, reduces_now=lambda: True)

    @override
    @contextmanager
    def rerunning(self) -> Iterator[None]:
        with super().rerunning():
            try:
                yield
            except Exception:
                self._forget_the_order_of_modules()
                raise

    def _forget_the_order_of_modules(self) -> None:
        """The ranks have stopped at different modules, and some inside a gather that never began."""
        coordinator = self._partitioner.get_param_coordinator()
        coordinator._clean_inflight_param_registry()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()
        parameter: Any
        for parameter in self.module.parameters():
            if getattr(parameter, "ds_status", None) is ZeroParamStatus.INFLIGHT:
                parameter.ds_status = ZeroParamStatus.NOT_AVAILABLE

    @override
    def units(self) -> list[Unit]:
        return [Unit(layer, layer) for layer in self.module.modules() if layer._parameters]

    @override
    def gradients(self, optimizer: Optimizer) -> Gradients:
        wrapper = self._wrapper
        gradients = Gradients(self._loss_scale(optimizer))
        if wrapper.offload_optimizer:
            self.group.wait_for_device()  # The copies to the host may still be queued.
        for sub_group, owned in self._owned.items():
            gradients.names += owned.names
            if wrapper.offload_optimizer:
                flat = wrapper.fp32_partitioned_groups_flat[sub_group].grad
                gradients.tensors += [flat[window] for window in owned.windows]
            else:
                averaged = wrapper.averaged_gradients[sub_group]
                pieces = [averaged[position] for position in owned.positions]
                for index, count in owned.padded:
                    pieces[index] = pieces[index][:count]
                gradients.tensors += pieces
        gradients.replicas = [1] * len(gradients.names)
        return gradients

    @cached_property
    def _owned(self) -> dict[int, _Owned]:
        groups: dict[int, _Owned] = {}
        parameter: Any
        for parameter, (sub_group, position, window) in self._slots.items():
            if count := window.stop - window.start:
                owned = groups.setdefault(sub_group, _Owned([], [], [], []))
                if count < parameter.ds_tensor.ds_numel:
                    owned.padded.append((len(owned.names), count))
                owned.names.append(self._name_of(parameter))
                owned.positions.append(position)
                owned.windows.append(window)
        return groups

    @cached_property
    def _slots(self) -> dict[nn.Parameter, tuple[int, int, slice]]:
        """For each trained parameter: its sub-group, its place in that, and its elements in the flat masters."""
        wrapper, slots = self._wrapper, {}
        for parameters in wrapper.fp16_groups:
            for position, parameter in enumerate(parameters):
                sub_group, offset, _ = wrapper.grad_position[wrapper.get_param_id(parameter)]
                (count,) = super()._locate_parameter(parameter)[0].local_shape
                slots[parameter] = sub_group, position, slice(offset, offset + count)
        return slots

    @override
    def _locate_parameter(self, parameter: Any) -> Located:
        layout, read = super()._locate_parameter(parameter)
        if parameter not in self._slots:  # frozen when DeepSpeed started
            return layout, read
        sub_group, _, window = self._slots[parameter]
        masters = self._wrapper.fp32_partitioned_groups_flat[sub_group]
        return layout, lambda: masters.data[window]

    @override
    def _holder_of(self, parameter: nn.Parameter) -> tuple[Tensor, str | None]:
        if parameter not in self._slots:
            return super()._holder_of(parameter)
        return self._wrapper.fp32_partitioned_groups_flat[self._slots[parameter][0]], None

    @override
    def _windows(self) -> Windows:
        flats = self._wrapper.fp32_partitioned_groups_flat
        windows: Windows = {flat: [] for flat in flats}
        for parameter, (sub_group, _, window) in self._slots.items():
            if window.stop > window.start:
                windows[flats[sub_group]].append((self._name_of(parameter), window))
        return windows

    @override
    def _refresh_working_copies(self, communicate: bool) -> None:
        wrapper = self._wrapper
        for working, masters in zip(
            wrapper.fp16_partitioned_groups_flat, wrapper.fp32_partitioned_groups_flat, strict=True
        ):
            working.data.copy_(masters.data)

    @override
    def _parameter_groups(self, optimizer: Optimizer) -> list[list[nn.Parameter]]:
        return self._wrapper.fp16_groups

    @override
    def _settings_and_parameters(self, optimizer: Optimizer) -> Iterable[tuple[dict[str, Any], list[nn.Parameter]]]:
        wrapper = self._wrapper
        held: list[list[nn.Parameter]] = [[] for _ in wrapper.optimizer.param_groups]
        for sub_group, parameters in enumerate(wrapper.fp16_groups):
            held[wrapper.sub_group_to_group_id[sub_group]] += parameters
        return zip(wrapper.optimizer.param_groups, held, strict=True)


def _first_names(module: nn.Module, _: object) -> dict[str, str]:
    """From the other names of a tied parameter to the one that a checkpoint stores it under."""
    first = {parameter: name for name, parameter in module.named_parameters()}
    every = module.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in every if name != first[parameter]}
