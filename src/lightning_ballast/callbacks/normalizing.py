"""Scales the named fields of each batch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from lightning_ballast import arguments, log, names
from lightning_ballast.callbacks.base import SavedCallback
from lightning_ballast.checkpoint.contents import PREFIX, PathLike, state_of
from lightning_ballast.checkpoint.latest import open_checkpoint
from lightning_ballast.core import Batches, Event, LastModel, Run
from lightning_ballast.errors import CheckpointError, ConfigurationError, UnsupportedError
from lightning_ballast.transforms import BatchScaler, FieldScaler
from lightning_ballast.transforms.fields import replaced
from lightning_ballast.transforms.specs import FieldSpec, Moments

_ROUNDING = 1e-5


class InputNormalizer(SavedCallback):
    """Gives the model scaled fields in training, validation, test and predict. The dataset's objects never change.

    It scales on the device, after the batch transfer hooks and before a 16-bit run rounds the field. A resume takes
    fitted statistics from its checkpoint, and refuses one that was trained with other fields or other fixed values.

    Args:
        fields: From a path in one loader's batch, such as "pos", "graph.pos" or 0, to a scale, a list with one for
            each feature, "fit", or a dict with "mean", "std" (or "scale"), "dim" and "min_std", which is the least
            that a fitted "std" may be. With a "dim" of None, all features share one fitted value. The path "" is a
            batch that is a tensor, and "*.pos" is "pos" of every item. In PyTorch Geometric's `HeteroData`,
            "atom.pos" belongs to a kind of node, and "atom__near__atom.length" to a kind of edge.
        optional: The fields that a batch may lack, such as the target in predict.
        max_samples: How many training samples "fit" reads, on all ranks together. None reads all. A `DataLoader`
            with a stock sampler gives a random sample, and any other loader is read from its start.

    Examples:
        >>> import torch
        >>> InputNormalizer({"pos": 4.0}).transform({"pos": torch.tensor([8.0])})
        {'pos': tensor([2.])}
    """

    checkpoint_key = "ballast.InputNormalizer"
    needs = (Batches,)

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
        self._model = LastModel()

    @property
    def transform(self) -> BatchScaler:
        """A plain module with an `inverse`, for use outside the Trainer.

        Raises:
            ConfigurationError: Some statistics have not been fitted yet.
        """
        if unfitted := self._unfitted():
            raise ConfigurationError(
                f"The statistics of {unfitted} are not fitted yet. Run `fit`, or pass its checkpoint as `ckpt_path`."
            )
        return BatchScaler.from_state(self._save(), self.state_key)

    @override
    def prepare(self, run: Run) -> "_Scaling":
        fitted = [path for path, spec in self._specs.items() if spec.needs_data and path in self._scalers]
        is_new_run = run.host.trains and self._model.is_other_than(run.host.module)
        self._model = LastModel(run.host.module)
        if fitted and is_new_run:
            log.warning(
                f"InputNormalizer was last used with another model. It drops the statistics of {fitted}, and takes "
                "them from this run's checkpoint or data. To keep the old ones, pass them as `mean` and `std`."
            )
            self._scalers = {path: scaler for path, scaler in self._scalers.items() if path not in fitted}
        return _Scaling(self, run)

    @override
    def start(self, run: Run) -> None:
        if run.host.trains:  # The scaling may have moved here from the dataset, which nothing can check.
            run.checkpoint_lacks(self, "If its model was trained on other values, remove the callback.")
        run.prepared[self].ready()

    @override
    def _arguments(self) -> dict[str, Any]:
        fields = {}
        for path, spec in self._specs.items():
            fields[path] = {"mean": spec.mean, "std": spec.std, "dim": spec.dim, "min_std": spec.min_std}
            if not spec.needs_data:  # The user's own list or tensor may have changed since.
                fields[path] |= {"mean": self._scalers[path].mean.tolist(), "std": self._scalers[path].std.tolist()}
        return {"fields": fields}

    @override
    def _save(self) -> dict[str, Any]:
        return BatchScaler({p: self._scalers[p] for p in self._specs if p in self._scalers}, self.optional).to_state()

    @override
    def _load(self, state: dict[str, Any]) -> None:
        saved = BatchScaler.from_state(state, self.state_key)
        fitted = {path: saved[path] for path in saved.paths if path in self._specs and self._specs[path].needs_data}
        before = {path: saved[path] for path in saved.paths if path not in fitted}
        now = {path: self._scalers[path] for path, spec in self._specs.items() if not spec.needs_data}
        if differing := [path for path in before | now if not _same(before.get(path), now.get(path))]:
            raise _another_scaling(differing)
        self._scalers |= fitted | before
        if self._run is not None:
            self._run.prepared[self].on_device = None
        else:
            self._model = LastModel()  # The state belongs to whichever model runs next.

    def _unfitted(self) -> list[str]:
        return [path for path in self._specs if path not in self._scalers]


class _Scaling:
    """Scales the batches of one run, and fits the statistics that are missing.

    It begins before the run starts, and follows the transfer of batches, since the Tuner calls no callback.
    """

    def __init__(self, owner: InputNormalizer, run: Run) -> None:
        self._owner, self._run, self._host, self._batches = owner, run, run.host, run.use(Batches)
        self.on_device: BatchScaler | None = None
        self._fitting = False
        if steps := self._batches.fetched_by_hand():
            raise UnsupportedError(
                f"`{steps[0]}` fetches its own batches from `dataloader_iter`, past InputNormalizer. "
                "Remove the callback from the Trainer, and call its `transform` on them."
            )
        run.subscribe(Event.TRANSFER, self._scale)
        run.subscribe(Event.CAST, self._convert)

    def ready(self) -> BatchScaler:
        """Returns the transform on the device, and fits it first if need be."""
        if self.on_device is None:
            if (unfitted := self._owner._unfitted()) and self._host.trains:
                if self._owner in self._run.loaded and self._host.step > 0:  # The model has trained on them unscaled.
                    raise _another_scaling(unfitted)
                self._fit()
            group = self._host.group
            self.on_device = self._owner.transform.to(group.device, group.statistics_dtype)
        return self.on_device

    def _scale(self, to_device: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._fitting:
            return to_device(*args, **kwargs)
        transform = self.ready()

        def scale_field(path: str, values: Tensor) -> Tensor:
            return self._batches.cast(transform[path](values))

        def scale(batch: Any) -> Any:
            for path in transform.paths:
                batch = replaced(batch, path, partial(scale_field, path), optional=path in self._owner.optional)
            return batch

        return self._batches.each_loaders_part(to_device(*args, **kwargs), scale)

    def _convert(self, cast: Callable[[Any], Any], batch: Any) -> Any:
        """Casts the batch, but not the fields that are still to be scaled.

        A 16-bit run casts the batch first of all, which would round away what lies beside a large mean.
        """

        def each_field(batch: Any, change: Callable[[Tensor], Tensor]) -> Any:
            for path in self._owner._specs:
                batch = self._batches.each_loaders_part(
                    batch, partial(replaced, path=path, change=change, optional=True)
                )
            return batch

        if (converted := cast(batch)) is batch:
            return batch
        originals: list[Tensor] = []

        def keep(tensor: Tensor) -> Tensor:
            originals.append(tensor)
            return tensor

        each_field(batch, keep)
        return each_field(converted, lambda _: originals.pop(0))

    def _fit(self) -> None:
        """Fits the missing statistics to the training data. Call it on all ranks."""
        group, moments = self._host.group, dict[str, Moments]()

        def add(path: str, new: Moments) -> None:
            moments[path] = moments[path].merged(new, repr(path)) if path in moments else new

        def measure(path: str, values: Tensor) -> Tensor:
            add(path, Moments.of(values, self._owner._specs[path].dim, repr(path)))
            return values

        self._fitting, sample = True, self._batches.training_sample(self._owner.max_samples)
        try:
            with group.failing_together(), torch.no_grad(), sample as batches:
                for batch in batches:
                    for path in self._owner._unfitted():
                        replaced(batch, path, partial(measure, path), optional=path in self._owner.optional)
        finally:
            self._fitting = False
        # Ranks that share their batches, as under tensor parallelism, all count equally, which changes nothing.
        ranks, moments = group.gather_objects(moments), {}
        for path, found in (item for of_rank in ranks for item in of_rank.items()):
            add(path, found)
        self._owner._scalers |= {
            path: self._owner._specs[path].scaler(moments.get(path)) for path in self._owner._unfitted()
        }
        fitted = ", ".join(f"{path!r} ({len(found.mean)} features)" for path, found in moments.items())
        log.info(f"InputNormalizer has fitted {fitted} to the training data.")


def _another_scaling(paths: list[str]) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint's model was trained with another scaling of {names.listed(map(repr, paths))} than it would "
        'now get. Give InputNormalizer the same fields, where "fit" takes the checkpoint\'s values, and list as '
        "`optional` those that the batches now lack. To change it on purpose, load the weights with "
        "`load_from_checkpoint`, and pass no `ckpt_path`."
    )


def _same(first: FieldScaler | None, second: FieldScaler | None) -> bool:
    """Whether they scale alike, up to rounding, since a script may compute its fixed values at each start."""
    if first is None or second is None:
        return False
    if (first.dim, first.mean.shape, first.std.shape) != (second.dim, second.mean.shape, second.std.shape):
        return False
    means_agree = (first.mean - second.mean).abs() <= _ROUNDING * (first.mean.abs() + first.std.abs())
    return bool(means_agree.all()) and torch.allclose(first.std, second.std, rtol=_ROUNDING, atol=0)


def load_normalizer(path: PathLike) -> BatchScaler:
    """The transform of the checkpoint's `InputNormalizer`.

    Args:
        path: The path or URL of a checkpoint, or of a run's folder for its newest.

    Returns:
        A plain module, with an `inverse`.

    Raises:
        CheckpointError: The checkpoint is damaged, or was saved without that callback.
    """
    return BatchScaler.from_state(state_of(open_checkpoint(path), "InputNormalizer"), f"{PREFIX}InputNormalizer")
