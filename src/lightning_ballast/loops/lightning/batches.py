"""A Trainer's batches on their way to the model. A callback's hook can neither replace one nor follow the Tuner's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lightning_ballast.loops.lightning.training_data import sample_batches
from lightning_ballast.patching import intercepted
from lightning_ballast.strategy.versions import require

_STEP_METHODS = {
    "fit": ("training_step", "validation_step"),
    "validate": ("validation_step",),
    "test": ("test_step",),
    "predict": ("predict_step",),
}


class Batches:
    """Each `around_*` method takes a function that gets Lightning's own method, and then that method's arguments."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def around_cast(self, around: Callable[..., Any]) -> AbstractContextManager[None]:
        """The cast to the run's precision is the first thing that happens to a batch."""
        return intercepted(self._trainer.precision_plugin, "convert_input", around)

    def around_transfer(self, around: Callable[..., Any]) -> AbstractContextManager[None]:
        return intercepted(self._trainer.strategy, "batch_to_device", around)

    def around_training_step(self, around: Callable[..., Any]) -> AbstractContextManager[None]:
        return intercepted(self._trainer.strategy, "training_step", around)

    def around_backward(self, around: Callable[..., Any]) -> AbstractContextManager[None]:
        return intercepted(self._trainer.strategy, "backward", around)

    def cast(self) -> Callable[[Any], Any]:
        """Returns the cast as it is at this moment."""
        return self._trainer.precision_plugin.convert_input

    def fetched_by_hand(self) -> list[str]:
        """Returns the step methods of this run that take `dataloader_iter`, whose batches are never transferred."""
        module, steps = self._trainer.lightning_module, _STEP_METHODS[self._trainer.state.fn or "fit"]
        return [s for s in steps if is_param_in_hook_signature(getattr(module, s), "dataloader_iter", explicit=True)]

    def each_loaders_part(self, batch: Any, change: Callable[[Any], Any]) -> Any:
        """Unless it takes them in turn, Lightning packs the batches of several loaders into one, shaped like them."""
        loop = self._trainer._active_loop
        if loop is None or (combined := loop._combined_loader) is None:
            return change(batch)
        require(combined, "_mode", "_spec")
        if combined._mode == "sequential":
            return change(batch)
        try:
            parts = combined._spec.flatten_up_to(batch)
        except ValueError:  # a transfer hook has merged them
            return change(batch)
        return combined._spec.unflatten([None if part is None else change(part) for part in parts])

    @contextmanager
    def training_sample(self, max_samples: int | None) -> Iterator[Iterator[Any]]:
        """Gives this rank's share of the training data on the device, and leaves the run's randomness alone."""
        trainer, module = self._trainer, self._trainer.lightning_module
        # The first batch may be the sanity check's, and the transfer hooks ask the Trainer what it is doing.
        stage, trainer.training = trainer.state.stage, True
        try:
            with isolate_rng():
                batches = map(module._on_before_batch_transfer, sample_batches(trainer, max_samples))
                yield map(trainer.strategy.batch_to_device, batches)
        finally:
            trainer.state.stage = stage
