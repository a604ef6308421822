"""Keeps a checkpoint's `state_dict` on the live weights while an average is swapped in."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from lightning_ballast.frameworks import trainer_of
from lightning_ballast.patching import intercepted
from lightning_ballast.shardwise.swap import Swap


def saving_live_weights(swap: Swap) -> AbstractContextManager[None]:
    """Wraps the Trainer's `save_checkpoint` for the length of the block.

    No hook would do: Lightning reads the weights before it calls any, a weights-only save calls none, and
    DeepSpeed reads them after all hooks are over.
    """

    def save_live(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with swap.suspended():
            save(*args, **kwargs)

    trainer = trainer_of(swap.adapter.module)
    return nullcontext() if trainer is None else intercepted(trainer, "save_checkpoint", save_live)
