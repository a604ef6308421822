"""`ModelParallelStrategy` restores a one-file checkpoint by broadcasting each tensor's raw memory from rank 0.

A tensor that is not contiguous in the file then arrives scrambled on the other ranks, with no error. torch before 2.13
saves uneven tensor-parallel shards that way, and every release does so with channels_last weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils._pytree import tree_iter, tree_map_only

from lightning_ballast.checkpoint.readers import open_file
from lightning_ballast.classes import is_a
from lightning_ballast.errors import CheckpointError
from lightning_ballast.locations import Location, is_file, locate
from lightning_ballast.loops.lightning import patches
from lightning_ballast.loops.lightning.adapters import group_of, saves_folders
from lightning_ballast.loops.lightning.loads import checking_loads

_BROADCAST = ("state_dict", "optimizer_states")


def make_contiguous(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Call on a checkpoint that is about to be saved."""
    if is_a(trainer.strategy, "ModelParallelStrategy") and not saves_folders(trainer):
        for key in checkpoint.keys() & _BROADCAST:
            checkpoint[key] = tree_map_only(Tensor, _contiguous, checkpoint[key])


@contextmanager
def refusing_scrambled_loads(trainer: Trainer) -> Iterator[None]:
    """Enters `checking_loads`, and adds a check for files that were saved without Ballast or as weights only."""
    strategy = trainer.strategy

    def check_and_load(load: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        file = locate(strategy.broadcast(path))
        with group_of(trainer).failing_together():
            if is_file(file):
                _check(file, strategy.root_device)
        return load(path, *args, **kwargs)

    scrambles = is_a(strategy, "ModelParallelStrategy") and trainer.world_size > 1
    with checking_loads(trainer), patches.subscribed(trainer, {patches.READ: check_and_load} if scrambles else {}):
        yield


def _check(file: Location, device: torch.device) -> None:
    contents = open_file(file).contents
    for tensor in tree_iter([contents.get(key) for key in _BROADCAST]):
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
            # A copy to an accelerator closes the gaps in a tensor, but keeps the order of its dimensions.
            sent = tensor if device.type == "cpu" else torch.empty_like(tensor, device="meta")
            if not sent.is_contiguous():
                raise CheckpointError(
                    f"{file} holds a tensor of shape {tuple(tensor.shape)} that is not contiguous, and "
                    "ModelParallelStrategy would load wrong values from it on every rank but the first. Load the file "
                    "with `torch.load`, replace each tensor in its 'state_dict' and 'optimizer_states' with "
                    "`tensor.contiguous()`, and save it again."
                )


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.layout == torch.strided else tensor
