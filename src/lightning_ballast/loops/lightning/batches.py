"""A Trainer's batches on their way to the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from typing_extensions import override

from lightning_ballast.core import Batches
from lightning_ballast.loops.lightning.training_data import sample_batches
from lightning_ballast.patching import unpatched

_STEP_METHODS = {
    "fit": ("training_step", "validation_step"),
    "validate": ("validation_step",),
    "test": ("test_step",),
    "predict": ("predict_step",),
}


class TrainerBatches(Batches):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @property
    @override
    def are_for_training(self) -> bool:
        return self._trainer.training

    @override
    def cast(self, batch: Any) -> Any:
        return unpatched(self._trainer.precision_plugin.convert_input)(batch)

    @override
    def fetched_by_hand(self) -> list[str]:
        module, steps = self._trainer.lightning_module, _STEP_METHODS[self._trainer.state.fn or "fit"]
        return [s for s in steps if is_param_in_hook_signature(getattr(module, s), "dataloader_iter", explicit=True)]

    @override
    def each_loaders_part(self, batch: Any, change: Callable[[Any], Any]) -> Any:
        """Unless it takes them in turn, Lightning packs the batches of several loaders into one, shaped like them."""
        loop = self._trainer._active_loop
        if loop is None or (combined := loop._combined_loader) is None:
            return change(batch)
        if combined._mode == "sequential":
            return change(batch)
        try:
            parts = combined._spec.flatten_up_to(batch)
        except ValueError:  # a transfer hook has merged them
            return change(batch)
        return combined._spec.unflatten([None if part is None else change(part) for part in parts])

    @override
    @contextmanager
    def training_sample(self, max_samples: int | None) -> Iterator[Iterator[Any]]:
        trainer, module = self._trainer, self._trainer.lightning_module
        # The first batch may be the sanity check's, and the transfer hooks ask the Trainer what it is doing.
        stage, trainer.training = trainer.state.stage, True
        try:
            with isolate_rng():
                batches = map(module._on_before_batch_transfer, sample_batches(trainer, max_samples))
                yield map(trainer.strategy.batch_to_device, batches)
        finally:
            trainer.state.stage = stage
