"""FSDP2 and tensor parallelism for a module that does not shard itself."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast.strategy.choose import has_dtensors
from lightning_ballast.strategy.versions import of_torch


class AutoParallelStrategy(ModelParallelStrategy):
    """Shards any module, unless its `configure_model` has done that."""

    def __init__(self, units: Collection[type[nn.Module]] = (), **options: Any) -> None:
        super().__init__(**options)
        self._units = tuple(units)

    @override
    def setup(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        if self.root_device.type == "cpu" and self.device_mesh["data_parallel"].size() > 1:
            of_torch.check_fsdp2_runs_on_cpu()
        if not has_dtensors(module):
            self.precision_plugin.convert_module(module)
            if self.device_mesh["tensor_parallel"].size() > 1:
                _split_linear_layers(module, self.device_mesh["tensor_parallel"])
            if self.device_mesh["data_parallel"].size() > 1 or not has_dtensors(module):
                _shard_fully(module, self._units, self.device_mesh["data_parallel"])
        # Lightning insists on an override of this hook, which it has already called by now.
        module.configure_model = lambda: None  # type: ignore[method-assign]
        try:
            super().setup(trainer)
        finally:
            del module.configure_model

    @override
    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:  # torch takes an empty step before it loads a checkpoint.
            _avoid_mixed_foreach(optimizer)

    @override
    def optimizer_step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        _avoid_mixed_foreach(optimizer)  # A checkpoint brings its own settings.
        return super().optimizer_step(optimizer, *args, **kwargs)


def _avoid_mixed_foreach(optimizer: Optimizer) -> None:
    """On CUDA an optimizer takes foreach kernels by default, and they refuse a mix of split and whole tensors."""
    for group in optimizer.param_groups:
        is_mixed = len({isinstance(parameter, DTensor) for parameter in group["params"]}) > 1
        if is_mixed and group.get("foreach", False) is None:
            group["foreach"] = False


def _split_linear_layers(module: nn.Module, mesh: DeviceMesh) -> None:
    """Each plain, untied Linear computes a share of its outputs and gathers the rest, which suits any model."""
    uses = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
    for layer in list(module.modules()):
        can_split = type(layer) is nn.Linear and layer.out_features >= mesh.size()
        if can_split and all(uses[id(parameter)] == 1 for parameter in layer.parameters()):
            with of_torch.keeping_frozen(layer):
                parallelize_module(layer, mesh, ColwiseParallel(output_layouts=Replicate()))


def _shard_fully(module: LightningModule, units: tuple[type[nn.Module], ...], mesh: DeviceMesh) -> None:
    if mesh.device_type == "cpu":
        of_torch.check_fsdp2_runs_on_cpu()
    for unit in reversed([part for part in module.modules() if isinstance(part, units) and part is not module]):
        fully_shard(unit, mesh=mesh)
    if not module.automatic_optimization and units and all(isinstance(p, DTensor) for p in module.parameters()):
        return  # a root unit would make the whole step, with its backward and update, one forward
    fully_shard(module, mesh=mesh)
    # Lightning calls these directly, and they need not go through `forward`.
    for method in ("training_step", "validation_step", "test_step", "predict_step"):
        register_fsdp_forward_method(module, method)
