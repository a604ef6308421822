"""Keeps a checkpoint's `state_dict` on the live weights while an average is swapped in."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from lightning_ballast.shardwise.swap import Swap


@contextmanager
def saving_live_weights(swap: Swap) -> Iterator[None]:
    """Wraps the Trainer's `save_checkpoint` for the length of the block.

    No hook would do: Lightning reads the weights before it calls any, a weights-only save calls none, and
    DeepSpeed reads them after all hooks are over.
    """
    trainer = getattr(swap.adapter.module, "_trainer", None)
    if trainer is None:
        yield
        return
    own, save = vars(trainer).get("save_checkpoint"), trainer.save_checkpoint

    @wraps(save)
    def save_live(*args: Any, **kwargs: Any) -> None:
        with swap.suspended():
            save(*args, **kwargs)

    trainer.save_checkpoint = save_live
    try:
        yield
    finally:
        del trainer.save_checkpoint
        if own is not None:
            trainer.save_checkpoint = own
