"""Names the parameters that backward does not reach, before the engine fails on them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

from torch import Tensor
from typing_extensions import override

from lightning_ballast import arguments, log, names
from lightning_ballast.core import Batch, Phases, Run, Step
from lightning_ballast.core.incidents import report_incident
from lightning_ballast.errors import UnusedParametersError
from lightning_ballast.hosts import LightningHooks
from lightning_ballast.strategy import Deadlock, Usage

_MOST_MODULES = 20
_WHY_UNUSED = {
    None: "it was never called",
    "normally": "it ran, but the loss does not depend on them",
    "without grad": "it ran only with gradients off",
    "checkpointed": "it ran in a reentrant checkpoint, which needs an input that requires grad: "
    "pass `use_reentrant=False`",
}
_MOST_BATCHES_A_MANUAL_STEP = 100


class UnusedParameters(LightningHooks):
    """Watches the first steps after each start, resume or thaw, reports, and removes its hooks.

    Where the engine cannot go on, all ranks raise `UnusedParametersError`, whatever the action. By default, that is
    if some rank leaves out a parameter under DDP, and if the ranks differ in the units that they use under FSDP1, or
    in the parameters under FSDP2 and ZeRO.

    The engine fails or hangs first if only some ranks call an FSDP unit or a ZeRO-3 module, or return None from
    `training_step`. FSDP2 and ZeRO also do if the ranks use different parameters inside a reentrant checkpoint or
    compiled code, since neither shows its graph before the backward.

    Args:
        steps: How many steps to watch. In manual optimization, a step lasts until every optimizer has stepped.
        action: "warn" logs the findings, and "raise" stops the run on any. "fill" warns, and keeps DDP going without
            `find_unused_parameters`, for which it keeps a hook on each parameter. On other engines it only warns.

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


@dataclass(frozen=True)
class UsageReport:
    """What `UnusedParameters` has found. It is the same on all ranks, and names are in the model's order."""

    never_used: list[str] = field(default_factory=list)
    """Trainable, but no rank's backward reached them."""
    rank_dependent: dict[str, list[int]] = field(default_factory=dict)
    """In some step only some ranks used them: those ranks."""
    step_dependent: list[str] = field(default_factory=list)
    """Used in some of the watched steps only."""
    not_in_optimizer: list[str] = field(default_factory=list)
    """Trainable, but in no optimizer."""
    frozen: list[str] = field(default_factory=list)
    """Not trainable in any watched step. They are no finding."""
    backward_ran: bool = True
    """False if no backward ran at all."""

    @property
    def has_findings(self) -> bool:
        """Whether anything is amiss."""
        unused = self.never_used or self.rank_dependent or self.step_dependent
        return bool(unused or self.not_in_optimizer or not self.backward_ran)


class _Tally:
    """Adds up what each rank used in each step."""

    def __init__(self) -> None:
        self._trainable: set[str] = set()
        self._used: set[str] = set()
        self._left_out: set[str] = set()
        self._ranks: dict[str, set[int]] = {}
        self._backward_ran = False

    def add(self, trainable: Collection[str], used: Sequence[set[str]] | None, *, exact: bool = True) -> None:
        self._trainable.update(trainable)
        if used is None:
            return
        self._backward_ran = True
        somewhere = set.union(*used)
        self._used |= somewhere
        if exact:
            self._left_out |= set(trainable) - somewhere
        for name in somewhere - set.intersection(*used):
            self._ranks.setdefault(name, set()).update(rank for rank, reached in enumerate(used) if name in reached)

    def report(self, order: Collection[str], optimized: Collection[str]) -> UsageReport:
        trainable = [name for name in order if name in self._trainable]
        return UsageReport(
            never_used=[name for name in trainable if name in self._left_out and name not in self._used],
            rank_dependent={name: sorted(self._ranks[name]) for name in trainable if name in self._ranks},
            step_dependent=[name for name in trainable if name in self._left_out and name in self._used],
            not_in_optimizer=[name for name in trainable if name not in optimized],
            frozen=[name for name in order if name not in self._trainable],
            backward_ran=self._backward_ran,
        )


class _WatchedSteps:
    """The first steps after a start or a thaw. It is `over` once it has been reported."""

    def __init__(self, usage: Usage, first_step: int) -> None:
        self.usage, self.first_step = usage, first_step
        self.tally = _Tally()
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
    """Begins a watch at the start of a run and after each thaw, and reports what it has found."""

    def __init__(self, owner: UnusedParameters, run: Run) -> None:
        self._owner, self._run = owner, run
        self._frozen: frozenset[str] | None = None
        """What was frozen in the last batch, or None before the first."""
        self._watch: _WatchedSteps | None = None
        """None while no hooks are on. With "fill" they stay on after the watch is over."""
        run.cleanup.callback(self._remove_hooks)

    @override
    def before_forward(self, batch: Batch) -> None:
        adapter = self._run.adapter
        before, self._frozen = self._frozen, adapter.updates.frozen
        is_due = before is None or (before is not self._frozen and before - self._frozen)
        if is_due and (self._watch is None or self._watch.over):
            self._remove_hooks()
            self._watch = _WatchedSteps(adapter.watch_usage(), self._run.host.step)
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
        """Concludes a watch that is longer than the run."""
        if (watch := self._watch) is not None and not watch.over:
            if not watch.steps:
                watch.count_step()
            self._conclude(watch)

    def _step_is_over(self, watch: _WatchedSteps, batch: Batch) -> bool:
        host = self._run.host
        if not host.steps_by_hand:
            return not batch.accumulates
        all_stepped = len(watch.stepped) == len(host.optimizers)
        by_itself = not (batch.accumulates or watch.stepped)
        return all_stepped or by_itself or not watch.backward_ran or watch.batches == _MOST_BATCHES_A_MANUAL_STEP

    def _stop_at(self, watch: _WatchedSteps, deadlock: Deadlock | None) -> None:
        if deadlock is None:
            return
        if (so_far := watch.usage.take()) and any(so_far):
            watch.tally.add((), so_far)
        switched_on = [name for name, shard in self._run.adapter.weights.items() if shard.trainable]
        watch.tally.add(switched_on, deadlock.used, exact=deadlock.exact)
        watch.steps += 1
        self._conclude(watch, f"The engine cannot go on without {names.listed(deadlock.names)}. {deadlock.explanation}")

    def _conclude(self, watch: _WatchedSteps, fatal: str = "") -> None:
        usage = watch.usage
        run = self._run
        optimized = run.optimized().union(*map(run.adapter.optimized, run.foreign_optimizers))
        self._owner.report = report = watch.tally.report(run.adapter.weights, optimized)
        when = f"in {watch.steps} step{'s' * (watch.steps > 1)} from step {watch.first_step}"
        summary = _describe(report, usage.ran, when) if report.has_findings or not fatal else ""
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


def _describe(report: UsageReport, ran: Mapping[str, str], when: str) -> str:
    """Puts the report into words. `ran` is `Usage.ran`."""
    frozen = f" {len(report.frozen)} frozen ones were left aside." if report.frozen else ""
    if not report.has_findings:
        return f"UnusedParameters: all is well. Every rank used every trainable parameter {when}.{frozen}"
    lines = [f"UnusedParameters has findings {when}.{frozen}"]
    if not report.backward_ran:
        lines.append(
            "Backward never ran, so nothing trains. Return the loss from `training_step`, "
            "or in manual optimization call `self.manual_backward(loss)`."
        )
    lines += _section(
        "Never used. Remove or freeze them, or connect them to the loss:",
        (
            (name, _WHY_UNUSED[ran.get(module)] if (module := name.rpartition(".")[0]) else "")
            for name in report.never_used
        ),
    )
    lines += _section(
        "Used by some ranks only. Use them on every rank, if need be multiplied by 0:",
        (
            (name, f"rank{'s' * (len(ranks) > 1)} {names.listed(map(str, ranks), 8)}")
            for name, ranks in report.rank_dependent.items()
        ),
    )
    lines += _section(
        "Used in some steps or micro-batches only. DDP then needs `action='fill'` or `find_unused_parameters=True`:",
        ((name, "") for name in report.step_dependent),
    )
    lines += _section(
        "Trainable, but in no optimizer. Add them in `configure_optimizers`, or freeze them:",
        ((name, "") for name in report.not_in_optimizer),
    )
    return "\n".join(lines)


def _section(title: str, remarks: Iterable[tuple[str, str]]) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for name, remark in remarks:
        module, _, own = name.rpartition(".")
        groups.setdefault((module or "(the model itself)", remark), []).append(own)
    lines = [f"  {module}: {names.listed(own)}{remark and f' ({remark})'}" for (module, remark), own in groups.items()]
    if len(lines) > _MOST_MODULES:
        lines[_MOST_MODULES:] = [f"  and {len(lines) - _MOST_MODULES} more modules: see `.report`"]
    return lines and [title, *lines]
