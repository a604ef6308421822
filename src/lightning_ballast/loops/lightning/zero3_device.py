"""Lets ZeRO-3 run a module a second time on a GPU."""

from lightning.pytorch import Trainer


def bring_partitioned_module_back(trainer: Trainer) -> None:
    """Lightning moves a module to the host when a run ends, and DeepSpeed moves none back that ZeRO-3 has partitioned.

    The partitions stay where they are. What moves is the buffers, and each weight's placeholder, whose device is where
    DeepSpeed gathers that weight.
    """
    module, device = trainer.lightning_module, trainer.strategy.root_device
    if any(hasattr(weight, "ds_id") and weight.device.type != device.type for weight in module.parameters()):
        module.to(device)
