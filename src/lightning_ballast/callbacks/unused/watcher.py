"""Names the parameters that backward does not reach, before the engine fails on them."""

from dataclasses import asdict
from typing import Literal

from torch import Tensor
from typing_extensions import override

from lightning_ballast import arguments, log, names
from lightning_ballast.callbacks.unused.report import Tally, UsageReport, describe
from lightning_ballast.core import Batch, Phases, Run, Step
from lightning_ballast.core.incidents import report_incident
from lightning_ballast.errors import UnusedParametersError
from lightning_ballast.loops.lightning import LightningHooks
from lightning_ballast.strategy import Deadlock, Usage

_MOST_BATCHES_A_MANUAL_STEP = 100


class UnusedParameters(LightningHooks):
    """Watches the first steps after each start, resume or thaw, reports, and removes its hooks.

    Where the engine cannot go on, all ranks raise `UnusedParametersError`, whatever the action.

    Args:
        steps: How many steps to watch. In manual optimization, a step lasts until every optimizer has stepped.
        action: "warn" logs the findings, and "raise" stops the run on any. "fill" warns, and keeps DDP going without
            `find_unused_parameters`, for which it keeps a hook on each parameter.

    Attributes:
        report: A `UsageReport`, the same on all ranks, or None until the watch is over.

    Raises:
        UnusedParametersError: During training, on a finding that the engine or the action does not allow.
    """

    does_without_steps = True

    def __init__(self, steps: arguments.Count = 1, action: Literal["warn", "raise", "fill"] = "warn") -> None:
        self.steps = arguments.whole_number("steps", steps, at_least=1)
        self.action = arguments.choice("action", action, ("warn", "raise", "fill"))
        self.report: UsageReport | None = None

    @override
    def start(self, run: Run) -> Phases | None:
        if not run.host.trains:
            return None
        self.report = None
        return _Watching(self, run)


class _Watch:
    """The first steps after a start or a thaw. It is `over` once it has been reported."""

    def __init__(self, usage: Usage, first_step: int) -> None:
        self.usage, self.first_step = usage, first_step
        self.tally = Tally()
        self.steps = 0
        self.over = False
        self.start_step()

    def start_step(self) -> None:
        self.batches = 0
        self.backward_ran = False
        self.trainable: set[str] = set()
        self.stepped: set[int] = set()

    def count_step(self) -> None:
        self.tally.add(self.trainable, self.usage.take())
        self.steps += 1
        self.start_step()


class _Watching(Phases):
    def __init__(self, owner: UnusedParameters, run: Run) -> None:
        self._owner, self._run = owner, run
        self._frozen: frozenset[str] | None = None
        """What was frozen in the last batch, or None before the first."""
        self._watch: _Watch | None = None
        """None while no hooks are on. With "fill" they stay on after the watch is over."""
        run.cleanup.callback(self._remove_hooks)

    @override
    def before_forward(self, batch: Batch) -> None:
        adapter = self._run.adapter
        before, self._frozen = self._frozen, adapter.updates.frozen
        is_due = before is None or (before is not self._frozen and before - self._frozen)
        if is_due and (self._watch is None or self._watch.over):
            self._remove_hooks()
            self._watch = _Watch(adapter.watch_usage(), self._run.host.step)
        if (watch := self._watch) is None:
            return
        if not watch.over:
            watch.batches += 1
            watch.trainable.update(name for name, shard in adapter.weights.items() if shard.trainable)
        watch.usage.start_batch()

    @override
    def before_backward(self, loss: Tensor) -> None:
        if (watch := self._watch) is not None:
            watch.backward_ran = True
            self._stop_at(watch, watch.usage.before_backward(loss))

    @override
    def after_backward(self) -> None:
        if (watch := self._watch) is not None:
            self._stop_at(watch, watch.usage.after_backward(fill=self._owner.action == "fill"))

    @override
    def after_update(self, step: Step) -> None:
        if self._watch is not None:
            self._watch.stepped.add(step.optimizer_index)

    @override
    def end_batch(self, batch: Batch) -> None:
        if (watch := self._watch) is not None and not watch.over and self._step_is_over(watch, batch):
            watch.count_step()
            if watch.steps == self._owner.steps:
                self._conclude(watch)

    @override
    def end_training(self) -> None:
        """A run may be shorter than the watch."""
        if (watch := self._watch) is not None and not watch.over:
            if not watch.steps:
                watch.count_step()
            self._conclude(watch)

    def _step_is_over(self, watch: _Watch, batch: Batch) -> bool:
        host = self._run.host
        if not host.steps_by_hand:
            return not batch.accumulates
        all_stepped = len(watch.stepped) == len(host.optimizers)
        by_itself = not (batch.accumulates or watch.stepped)
        return all_stepped or by_itself or not watch.backward_ran or watch.batches == _MOST_BATCHES_A_MANUAL_STEP

    def _stop_at(self, watch: _Watch, deadlock: Deadlock | None) -> None:
        if deadlock is None:
            return
        if (so_far := watch.usage.take()) and any(so_far):
            watch.tally.add((), so_far)
        switched_on = [name for name, shard in self._run.adapter.weights.items() if shard.trainable]
        watch.tally.add(switched_on, deadlock.used, exact=deadlock.exact)
        watch.steps += 1
        self._conclude(watch, f"The engine cannot go on without {names.listed(deadlock.names)}. {deadlock.explanation}")

    def _conclude(self, watch: _Watch, fatal: str = "") -> None:
        usage = watch.usage
        run = self._run
        optimized = run.optimized().union(*map(run.adapter.optimized, run.foreign_optimizers))
        self._owner.report = report = watch.tally.report(run.adapter.weights, optimized)
        when = f"in {watch.steps} step{'s' * (watch.steps > 1)} from step {watch.first_step}"
        summary = describe(report, usage.ran, when) if report.has_findings or not fatal else ""
        message = f"{summary}\n{fatal}".strip()
        watch.over = True
        if not (usage.stop_watching() and self._owner.action == "fill"):
            self._remove_hooks()
        if not (report.has_findings or fatal):
            log.info(message)
            return
        findings = {key: value for key, value in asdict(report).items() if key != "frozen"}
        count = len({*report.never_used, *report.rank_dependent, *report.step_dependent, *report.not_in_optimizer})
        report_incident(self._run.host, "unused_parameters", message, step=watch.first_step, count=count, **findings)
        if fatal or self._owner.action == "raise":
            raise UnusedParametersError(message)

    def _remove_hooks(self) -> None:
        if self._watch is not None:
            self._watch.usage.close()
            self._watch = None
