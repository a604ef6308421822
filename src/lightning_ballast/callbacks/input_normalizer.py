"""Scales the named fields of each batch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from typing_extensions import override

from lightning_ballast import arguments, log
from lightning_ballast.callbacks.base import StatefulCallback
from lightning_ballast.errors import ConfigurationError, UnsupportedError
from lightning_ballast.patching import intercepted
from lightning_ballast.step.training_data import each_loaders_part, sample_batches
from lightning_ballast.strategy import Adapter, group_of
from lightning_ballast.transforms import BatchScaler, FieldScaler
from lightning_ballast.transforms.fields import replaced
from lightning_ballast.transforms.moments import Moments
from lightning_ballast.transforms.specs import FieldSpec

_STEPS = {
    "fit": ("training_step", "validation_step"),
    "validate": ("validation_step",),
    "test": ("test_step",),
    "predict": ("predict_step",),
}


class InputNormalizer(StatefulCallback):
    """Gives the model scaled fields in training, validation, test and predict. The dataset's objects never change.

    Args:
        fields: From a path in one loader's batch, such as "pos", "graph.pos" or 0, to a scale, a list with one for
            each feature, "fit", or a dict with "mean", "std" and "dim". The path "" is a batch that is a tensor.
        optional: The fields that a batch may lack, such as the target in predict.
        max_samples: How many training samples "fit" reads, on all ranks together. None reads all.

    >>> InputNormalizer({"pos": 4.0}).transform({"pos": torch.tensor([8.0])})
    {'pos': tensor([2.])}
    """

    checkpoint_key = "ballast.InputNormalizer"

    def __init__(
        self,
        fields: Mapping[str | int, Any],
        *,
        optional: str | Sequence[str | int] = (),
        max_samples: arguments.Count | None = 100_000,
    ) -> None:
        if not isinstance(fields, Mapping) or not fields:
            raise ConfigurationError(f"`fields` must be a dict such as {{'pos': 4.0}}; got {fields!r}.")
        self._specs = {str(path): FieldSpec.parse(str(path), given) for path, given in fields.items()}
        self.optional = frozenset(map(str, arguments.as_list(optional)))
        if unknown := sorted(self.optional - self._specs.keys()):
            raise ConfigurationError(f"`optional` names {unknown}, which are not among the fields {list(self._specs)}.")
        self.max_samples = (
            None if max_samples is None else arguments.whole_number("max_samples", max_samples, at_least=1)
        )
        self._scalers = {path: spec.scaler() for path, spec in self._specs.items() if not spec.needs_data}
        self._on_device: BatchScaler | None = None
        self._fitting = False
        self._interceptors = ExitStack()

    @property
    def transform(self) -> BatchScaler:
        """A plain module with an `inverse`, for use outside the Trainer."""
        if unfitted := self._unfitted():
            raise ConfigurationError(
                f"The statistics of {unfitted} are not fitted yet. Run `fit`, or pass its checkpoint as `ckpt_path`."
            )
        return BatchScaler.from_state(self._save(), self.state_key)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        for step in _STEPS[stage]:
            if is_param_in_hook_signature(getattr(pl_module, step), "dataloader_iter", explicit=True):
                raise UnsupportedError(
                    f"`{step}` fetches its own batches from `dataloader_iter`, past InputNormalizer. "
                    "Remove the callback from the Trainer, and call its `transform` on them."
                )
        # A hook cannot replace the batch, and the Tuner runs with no callbacks at all.
        precision = trainer.precision_plugin
        scale = partial(self._scale, trainer, precision.convert_input)
        self._interceptors.enter_context(intercepted(trainer.strategy, "batch_to_device", scale))
        self._interceptors.enter_context(intercepted(precision, "convert_input", partial(self._convert, trainer)))

    @override
    def start_run(self, trainer: Trainer, adapter: Adapter) -> None:
        self._ready(trainer)

    @override
    def end_run(self, trainer: Trainer, *, failed: bool) -> None:
        self._interceptors.close()
        self._on_device = None

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_on_device": None, "_interceptors": ExitStack()}

    @override
    def _save(self) -> dict[str, Any]:
        return BatchScaler({p: self._scalers[p] for p in self._specs if p in self._scalers}, self.optional).to_state()

    @override
    def _load(self, state: dict[str, Any]) -> None:
        saved = BatchScaler.from_state(state, self.state_key)
        for path in saved.paths:
            if path in self._specs and self._specs[path].needs_data:
                self._scalers[path] = saved[path]
            elif path not in self._specs or not _same(saved[path], self._scalers[path]):
                log.warning(f"The checkpoint's model was trained with another scaling of {path!r} than it now gets.")
        self._on_device = None

    def _unfitted(self) -> list[str]:
        return [path for path in self._specs if path not in self._scalers]

    def _ready(self, trainer: Trainer) -> BatchScaler:
        if self._on_device is None:
            if self._unfitted() and trainer.state.fn == "fit":
                self._fit(trainer)
            device = trainer.strategy.root_device
            self._on_device = self.transform.to(device, group_of(trainer).statistics_dtype)
        return self._on_device

    def _scale(
        self, trainer: Trainer, cast: Callable[[Any], Any], to_device: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._fitting:
            return to_device(*args, **kwargs)
        transform = self._ready(trainer)

        def scale_field(path: str, values: Tensor) -> Tensor:
            return cast(transform[path](values))

        def scale(batch: Any) -> Any:
            for path in transform.paths:
                batch = replaced(batch, path, partial(scale_field, path), optional=path in self.optional)
            return batch

        return each_loaders_part(trainer, to_device(*args, **kwargs), scale)

    def _convert(self, trainer: Trainer, cast: Callable[[Any], Any], batch: Any) -> Any:
        """A 16-bit run casts the batch first of all, which would round away what lies beside a large mean."""

        def each_field(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
            for path in self._specs:
                batch = each_loaders_part(trainer, batch, partial(replaced, path=path, change=change, optional=True))
            return batch

        if (converted := cast(batch)) is batch:
            return batch
        originals: list[Tensor] = []

        def keep(tensor: Tensor) -> Tensor:
            originals.append(tensor)
            return tensor

        each_field(batch, keep)
        return each_field(converted, lambda _: originals.pop(0))

    def _fit(self, trainer: Trainer) -> None:
        """A collective."""
        group, moments = group_of(trainer), dict[str, Moments]()

        def add(path: str, new: Moments) -> None:
            moments[path] = moments[path].merged(new, repr(path)) if path in moments else new

        def measure(path: str, values: Tensor) -> Tensor:
            add(path, Moments.of(values, self._specs[path].dim, repr(path)))
            return values

        # The first batch may be the sanity check's, and the transfer hooks ask the Trainer what it is doing.
        stage, trainer.training, self._fitting = trainer.state.stage, True, True
        try:
            with group.failing_together(), isolate_rng(), torch.no_grad():
                for batch in sample_batches(trainer, self.max_samples):
                    batch = trainer.strategy.batch_to_device(trainer.lightning_module._on_before_batch_transfer(batch))
                    for path in self._unfitted():
                        replaced(batch, path, partial(measure, path), optional=path in self.optional)
        finally:
            trainer.state.stage, self._fitting = stage, False
        # Ranks that share their batches, as under tensor parallelism, all count equally, which changes nothing.
        ranks, moments = group.gather_objects(moments), {}
        for path, found in (item for of_rank in ranks for item in of_rank.items()):
            add(path, found)
        self._scalers |= {path: self._specs[path].scaler(moments.get(path)) for path in self._unfitted()}
        fitted = ", ".join(f"{path!r} ({len(found.mean)} features)" for path, found in moments.items())
        log.info(f"InputNormalizer has fitted {fitted} to the training data.")


def _same(first: FieldScaler, second: FieldScaler) -> bool:
    return first.dim == second.dim and torch.equal(first.mean, second.mean) and torch.equal(first.std, second.std)
