"""What differs between Lightning's releases. Each branch goes when the range starts at the release that it names.

`lightning` and `pytorch_lightning` may be installed in different releases, so the Trainer's own package counts.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_ballast.classes import is_a
from lightning_ballast.hosts.lightning import patches
from lightning_ballast.hosts.lightning.packages import package_of
from lightning_ballast.strategy.versions import is_before


def deepspeed_takes_a_timeout() -> bool:
    return not is_before("lightning", "2.5")


def mending_checkpoints(trainer: Trainer, callbacks: Sequence[Any]) -> AbstractContextManager[None]:
    """Makes an older Trainer save and load as the later ones do. Enter it in the `setup` hook."""
    package = package_of(trainer)
    subscribers: patches.Subscribers = {patches.RATE_SEARCH: partial(_then_reload_the_data, trainer)}
    if is_before(package, "2.5.4") and is_a(trainer.strategy.checkpoint_io, "AsyncCheckpointIO"):
        subscribers[patches.UPLOAD] = _save_a_copy
    if trainer.state.fn != "fit":
        subscribers[patches.RESTORE_FOR_EVALUATION] = partial(_restore_callbacks_too, trainer, callbacks)
    elif is_before(package, "2.5"):
        subscribers[patches.RESTORE_LOOPS] = partial(_count_last_batch, trainer)
        subscribers[patches.EPOCH_END] = partial(_without_a_second_step, trainer)
        subscribers[patches.BATCH] = partial(_unless_the_epoch_is_over, trainer.fit_loop.epoch_loop)
    return patches.subscribed(trainer, subscribers)


def _save_a_copy(save: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """Saves a copy, since before 2.5.4 `AsyncCheckpointIO` hands its thread the model's own tensors.

    An average that is swapped in while that thread writes would be saved as the live weights.
    """
    save(tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), checkpoint), *args, **kwargs)


def _restore_callbacks_too(trainer: Trainer, callbacks: Sequence[Any], restore: Callable[..., None], path: Any) -> None:
    """Gives the callbacks their state outside `fit`. Before 2.5, `test(ckpt_path=...)` scores the live weights."""
    restore(path)
    checkpoint = trainer._checkpoint_connector._loaded_checkpoint
    if "callbacks" not in checkpoint:
        return
    for callback in callbacks:
        callback.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)
    for callback in callbacks:
        if state := checkpoint["callbacks"].get(callback.state_key):
            callback.load_state_dict(deepcopy(state))


def _count_last_batch(trainer: Trainer, restore_loops: Callable[[], None]) -> None:
    """Counts the saved batch as completed, which Lightning does only after `ModelCheckpoint` has saved.

    Before 2.5, a resume runs that batch's index again. The epoch gets one step more, and the accumulation and the
    validation interval are off by one batch for the rest of it.
    """
    restore_loops()
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress
    if progress.current.completed < progress.current.processed:
        progress.increment_completed()


def _without_a_second_step(trainer: Trainer, end_epoch: Callable[[], None]) -> None:
    """Ends an epoch. Before 2.5, a resumed one steps the schedulers that its last batch has stepped already."""
    idle: patches.Subscribers = {patches.EPOCH_SCHEDULERS: lambda *_, **__: None}
    with patches.subscribed(trainer, idle if trainer.fit_loop.restarting else {}):
        end_epoch()


def _then_reload_the_data(trainer: Trainer, find: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Makes the loaders anew. Before 2.5.3, a run goes on with the iterator that `LearningRateFinder` has begun."""
    find(*args, **kwargs)
    trainer.fit_loop._combined_loader = None
    trainer.fit_loop.setup_data()


def _unless_the_epoch_is_over(loop: Any, advance: Callable[[Any], None], fetcher: Any) -> None:
    """Ends an epoch that was resumed after its last batch. Before 2.5 it trains one more, if no validation is due."""
    if loop.restarting and loop._num_ready_batches_reached() and not loop._should_check_val_fx(fetcher):
        raise StopIteration
    advance(fetcher)
