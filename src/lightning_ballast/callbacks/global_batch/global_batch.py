"""Makes each step that of the mean loss over a declared global batch."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Literal

from torch.optim import LBFGS
from typing_extensions import override

from lightning_ballast import arguments
from lightning_ballast.callbacks.base import SavedCallback
from lightning_ballast.callbacks.global_batch.counting import CountingItems, CountingSamples, Counts
from lightning_ballast.callbacks.global_batch.splitting import Split
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.core import Accumulation, Batches, Phases, Run
from lightning_ballast.errors import ConfigurationError, UnsupportedError
from lightning_ballast.rules import LabelCount

_NAMED_WEIGHTS = {"labels": 0, "causal_labels": 1}
"""Each with its shift."""


class GlobalBatch(SavedCallback):
    """Gives each step the gradient of the mean loss over `size` samples, however ranks and micro-batches share them.

    It sets the accumulation from the loader's batch size and the number of data-parallel ranks. Each loss is still the
    mean over its own micro-batch. It logs `global_batch/loss` and `global_batch/items`.

    Args:
        size: The samples in a step, over all ranks.
        weight: Tells how many items a batch's loss is the mean of. By default those are its samples. "labels" counts
            the entries of `batch["labels"]` that are not -100, and "causal_labels" leaves out the first of each row
            too. For other labels, give a `rules.LabelCount`. Any function of the batch that returns a number or a
            scalar tensor will do.
        micro_batch_size: The samples that each batch counts for, if there are several loaders, or one with no batch
            size.

    Raises:
        ConfigurationError: The numbers do not divide, or something else sets the accumulation too.
        UnsupportedError: The module optimizes manually, fetches its own batches, or uses L-BFGS.

    Examples:
        >>> GlobalBatch(512, weight="causal_labels").weight
        LabelCount(field='labels', ignore_index=-100, shift=1)
    """

    checkpoint_key = "ballast.GlobalBatch"
    needs = (Accumulation,)
    holds_back_updates = True

    def __init__(
        self,
        size: arguments.Count,
        *,
        weight: Literal["labels", "causal_labels"] | LabelCount | Callable[[Any], Any] | None = None,
        micro_batch_size: arguments.Count | None = None,
    ) -> None:
        self.size = arguments.whole_number("size", size, at_least=1)
        self.weight = _as_weight(weight)
        self.micro_batch_size = (
            None
            if micro_batch_size is None
            else arguments.whole_number("micro_batch_size", micro_batch_size, at_least=1)
        )
        self._counts = Counts()

    @override
    def prepare(self, run: Run) -> Split | None:
        if not run.host.trains:
            return None
        if run.host.steps_by_hand:
            raise UnsupportedError(
                "GlobalBatch does not support manual optimization, where the module decides which batches make a step. "
                "Use automatic optimization, or remove the callback."
            )
        if (batches := run.find(Batches)) is not None and "training_step" in batches.fetched_by_hand():
            raise UnsupportedError(
                "`training_step` fetches its own batches from `dataloader_iter`, so GlobalBatch cannot count them. "
                "Take `batch` instead, or remove the callback."
            )
        split = Split(run.host, self.size, self.micro_batch_size, lambda: self._saved_accumulation(run))
        run.cleanup.enter_context(run.use(Accumulation).planned_by(split))
        return split

    @override
    def start(self, run: Run) -> Phases | None:
        if not run.host.trains:
            return None
        if any(isinstance(optimizer, LBFGS) for optimizer in run.host.optimizers):
            raise UnsupportedError(
                "L-BFGS runs a step's last batch again and again, and goes by that batch's own loss, so GlobalBatch "
                "cannot serve it. Use another optimizer, or remove the callback."
            )
        if self not in run.loaded and run.host.step == 0:
            self._counts = Counts()
        split = run.prepared[self]
        self._counts.accumulation = split.accumulation
        if self.weight is None and self.micro_batch_size is None:
            return CountingSamples(run, split, self._counts)
        return CountingItems(run, split, self._counts, self.weight)

    @override
    def _save(self) -> dict[str, Any]:
        return asdict(self._counts)

    @override
    def _load(self, state: dict[str, Any]) -> None:
        check_fields(state, self.state_key, accumulation=int | None, items_per_sample=float | None, empty_steps=int)
        vars(self._counts).update({name: state[name] for name in vars(self._counts)})

    def _saved_accumulation(self, run: Run) -> int | None:
        is_left_to_the_host = self in run.loaded and not any(each.restores_the_loop for each in run.features)
        return self._counts.accumulation if is_left_to_the_host else None


def _as_weight(weight: Any) -> Callable[[Any], Any] | None:
    if isinstance(weight, str) and weight in _NAMED_WEIGHTS:
        return LabelCount(shift=_NAMED_WEIGHTS[weight])
    if weight is None or (callable(weight) and not isinstance(weight, type)):
        return weight
    raise ConfigurationError(
        f"`weight` must be None, one of {', '.join(map(repr, _NAMED_WEIGHTS))}, a `rules.LabelCount`, "
        f"or a function of the batch; got {weight!r}."
    )
