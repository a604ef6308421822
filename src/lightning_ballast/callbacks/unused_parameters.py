"""Names the parameters that backward does not reach, before the engine fails on them."""

from dataclasses import asdict
from typing import Any, Literal

from lightning.pytorch import Trainer
from torch import Tensor
from typing_extensions import override

from lightning_ballast import arguments, log, names
from lightning_ballast.callbacks.base import BallastCallback
from lightning_ballast.callbacks.usage_report import Tally, UsageReport, describe
from lightning_ballast.errors import UnusedParametersError
from lightning_ballast.step import Step
from lightning_ballast.strategy import Adapter, Impasse, Usage

_MOST_BATCHES_A_MANUAL_STEP = 100


class UnusedParameters(BallastCallback):
    """Watches the first steps after each start, resume or thaw, reports, and removes its hooks.

    Where the engine cannot go on, all ranks raise `UnusedParametersError`, whatever the action.

    Args:
        steps: How many steps to watch. In manual optimization, a step lasts until every optimizer has stepped.
        action: "warn" logs the findings, and "raise" stops the run on any. "fill" warns, and keeps DDP going without
            `find_unused_parameters`, for which it keeps a hook on each parameter.

    Attributes:
        report: A `UsageReport`, the same on all ranks, or None until the watch is over.
    """

    def __init__(self, steps: arguments.Count = 1, action: Literal["warn", "raise", "fill"] = "warn") -> None:
        self.steps = arguments.whole_number("steps", steps, at_least=1)
        self.action = arguments.choice("action", action, ("warn", "raise", "fill"))
        self.report: UsageReport | None = None
        self._frozen: frozenset[str] = frozenset()
        self._usage: Usage | None = None
        self._watch: _Watch | None = None

    @override
    def start_run(self, trainer: Trainer, adapter: Adapter) -> None:
        if trainer.state.fn == "fit":
            self.report, self._watch = None, _Watch(trainer.global_step)

    @override
    def start_batch(self) -> None:
        adapter = self._adapter
        before, self._frozen = self._frozen, adapter.updates.frozen
        if self._watch is None and before is not self._frozen and before - self._frozen:  # a thaw
            self._remove_hooks()
            self._watch = _Watch(self._trainer.global_step)
        if self._watch is not None:
            self._usage = self._usage or adapter.watch_usage()
            self._watch.batches += 1
            self._watch.trainable.update(name for name, shard in adapter.weights.items() if shard.trainable)
        if self._usage is not None:
            self._usage.start_batch()

    @override
    def before_backward(self, loss: Tensor) -> None:
        if self._watch is not None:
            self._watch.backward_ran = True
        if self._usage is not None:
            self._stop_at(self._usage.before_backward(loss))

    @override
    def after_backward(self) -> None:
        if self._usage is not None:
            self._stop_at(self._usage.after_backward(fill=self.action == "fill"))

    @override
    def after_update(self, step: Step) -> None:
        if self._watch is not None:
            self._watch.stepped.add(step.optimizer_index)

    @override
    def settle(self, applied: list[Step]) -> None:
        if self._watch is not None and self._step_is_over(self._watch):
            self._count_step(self._watch)
            if self._watch.steps == self.steps:
                self._conclude(self._watch)

    @override
    def end_training(self) -> None:
        """A run may be shorter than the watch."""
        if (watch := self._watch) is not None and self._usage is not None:
            if not watch.steps:
                self._count_step(watch)
            self._conclude(watch)

    @override
    def end_run(self, trainer: Trainer, *, failed: bool) -> None:
        self._watch = None
        self._remove_hooks()

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_usage": None, "_watch": None}

    def _step_is_over(self, watch: "_Watch") -> bool:
        if self._running.automatic:
            return not self._running.step_is_open
        all_stepped = len(watch.stepped) == len(self._trainer.optimizers)
        return all_stepped or not watch.backward_ran or watch.batches == _MOST_BATCHES_A_MANUAL_STEP

    def _count_step(self, watch: "_Watch") -> None:
        assert self._usage is not None
        watch.tally.add(watch.trainable, self._usage.take())
        watch.steps += 1
        watch.start_step()

    def _stop_at(self, impasse: Impasse | None) -> None:
        if impasse is None:
            return
        watch, usage = self._watch, self._usage
        assert watch is not None and usage is not None
        if (so_far := usage.take()) and any(so_far):
            watch.tally.add((), so_far)
        switched_on = [name for name, shard in self._adapter.weights.items() if shard.trainable]
        watch.tally.add(switched_on, impasse.used, exact=impasse.exact)
        watch.steps += 1
        self._conclude(watch, f"The engine cannot go on without {names.listed(impasse.names)}. {impasse.explanation}")

    def _conclude(self, watch: "_Watch", fatal: str = "") -> None:
        usage = self._usage
        assert usage is not None
        self.report = report = watch.tally.report(self._adapter.weights, self._optimized())
        when = f"in {watch.steps} step{'s' * (watch.steps > 1)} from step {watch.first_step}"
        summary = describe(report, usage.ran, when) if report.has_findings or not fatal else ""
        message = f"{summary}\n{fatal}".strip()
        self._watch = None
        if not (usage.stop_watching() and self.action == "fill"):
            self._remove_hooks()
        if not (report.has_findings or fatal):
            log.info(message)
            return
        findings = {key: value for key, value in asdict(report).items() if key != "frozen"}
        count = len({*report.never_used, *report.rank_dependent, *report.step_dependent, *report.not_in_optimizer})
        self._report("unused_parameters", message, step=watch.first_step, count=count, **findings)
        if fatal or self.action == "raise":
            raise UnusedParametersError(message)

    def _remove_hooks(self) -> None:
        if self._usage is not None:
            self._usage.close()
            self._usage = None


class _Watch:
    def __init__(self, first_step: int) -> None:
        self.first_step = first_step
        self.tally = Tally()
        self.steps = 0
        self.start_step()

    def start_step(self) -> None:
        self.batches = 0
        self.backward_ran = False
        self.trainable: set[str] = set()
        self.stepped: set[int] = set()
