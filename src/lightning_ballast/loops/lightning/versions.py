"""What differs between Lightning's releases. Each branch goes when the range starts at the release that it names.

`lightning` and `pytorch_lightning` may be installed in different releases, so the Trainer's own package counts.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lightning_ballast.classes import is_a
from lightning_ballast.loops.lightning.packages import package_of
from lightning_ballast.patching import intercepted
from lightning_ballast.strategy.versions.checks import check_release, is_before, require

_STRATEGY_SETTINGS = {
    "DDPStrategy": ("_ddp_comm_state", "_setup_model"),
    "DeepSpeedStrategy": ("_setup_model_and_optimizer", "zero_stage_3"),
    "FSDPStrategy": ("_state_dict_type",),
    "ModelParallelStrategy": ("_save_distributed_checkpoint",),
}


def check_lightning(trainer: Trainer) -> None:
    """Covers every private name that Ballast reads on the Trainer and its parts."""
    check_release(package_of(trainer))
    require(trainer, "_accelerator_connector", "_active_loop", "_checkpoint_connector", "_logger_connector")
    require(trainer.lightning_module, "_current_fx_name", "_on_before_batch_transfer", "_trainer")
    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        require(loop, "_on_evaluation_start", "_on_evaluation_end")
    require(trainer.strategy, "_lightning_optimizers")
    require(trainer.predict_loop, "_on_predict_start", "_on_predict_end")
    require(trainer._logger_connector, "_callback_metrics", "_logged_metrics")
    require(trainer.fit_loop, "_combined_loader", "_data_source")
    require(trainer.fit_loop.epoch_loop, "_batches_that_stepped", "_on_before_fetch", "_on_after_fetch")
    for kind, attributes in _STRATEGY_SETTINGS.items():
        if is_a(trainer.strategy, kind):
            require(trainer.strategy, *attributes)


def deepspeed_takes_a_timeout() -> bool:
    return not is_before("lightning", "2.5")


@contextmanager
def mending_checkpoints(trainer: Trainer, callbacks: Sequence[Any]) -> Iterator[None]:
    """Inside the block, an older Trainer saves and loads as the later ones do. Enter it in the `setup` hook."""
    package, plugin = package_of(trainer), trainer.strategy.checkpoint_io
    with ExitStack() as patches:
        if is_before(package, "2.5.4") and is_a(plugin, "AsyncCheckpointIO"):
            patches.enter_context(intercepted(plugin, "save_checkpoint", _save_a_copy))
        if is_before(package, "2.5.3"):
            for finder in (each for each in trainer.callbacks if is_a(each, "LearningRateFinder")):  # type: ignore[attr-defined]
                patches.enter_context(intercepted(finder, "lr_find", partial(_then_reload_the_data, trainer)))
        if is_before(package, "2.5"):
            connector = trainer._checkpoint_connector
            if trainer.state.fn == "fit":
                fit, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
                patches.enter_context(intercepted(connector, "restore_loops", partial(_count_last_batch, trainer)))
                patches.enter_context(intercepted(fit, "on_advance_end", partial(_without_a_second_step, fit)))
                patches.enter_context(intercepted(loop, "advance", partial(_unless_the_epoch_is_over, loop)))
            else:
                restore = partial(_restore_callbacks_too, trainer, callbacks)
                patches.enter_context(intercepted(connector, "_restore_modules_and_callbacks", restore))
        yield


def _save_a_copy(save: Callable[..., None], checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """Before 2.5.4, `AsyncCheckpointIO` hands its thread the model's own tensors.

    An average that is swapped in while that thread writes would be saved as the live weights.
    """
    save(tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), checkpoint), *args, **kwargs)


def _restore_callbacks_too(trainer: Trainer, callbacks: Sequence[Any], restore: Callable[..., None], path: Any) -> None:
    """Before 2.5, only `fit` gives callbacks their state, so `test(ckpt_path=...)` would score the live weights."""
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
    """`ModelCheckpoint` saves before Lightning has counted the batch as completed (Lightning issue 18060).

    Before 2.5, a resume then runs that batch's index again. The epoch gets one step more, and the accumulation and
    the validation interval are off by one batch for the rest of it.
    """
    restore_loops()
    progress: Any = trainer.fit_loop.epoch_loop.batch_progress
    if progress.current.completed < progress.current.processed:
        progress.increment_completed()


def _without_a_second_step(fit: Any, end_epoch: Callable[[], None]) -> None:
    """Before 2.5, the end of a resumed epoch steps the schedulers that its last batch has stepped already."""
    with (
        intercepted(fit.epoch_loop, "update_lr_schedulers", lambda *_, **__: None) if fit.restarting else nullcontext()
    ):
        end_epoch()


def _then_reload_the_data(trainer: Trainer, find: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Before 2.5.3, the run after `LearningRateFinder` goes on with the iterator that the search has begun."""
    find(*args, **kwargs)
    trainer.fit_loop._combined_loader = None
    trainer.fit_loop.setup_data()


def _unless_the_epoch_is_over(loop: Any, advance: Callable[[Any], None], fetcher: Any) -> None:
    """Before 2.5, a resume after an epoch's last batch trains one more, unless a validation is due there."""
    if loop.restarting and loop._num_ready_batches_reached() and not loop._should_check_val_fx(fetcher):
        raise StopIteration
    advance(fetcher)
