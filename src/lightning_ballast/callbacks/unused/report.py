"""What `UnusedParameters` found, and how it is told."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from lightning_ballast.names import listed

_MOST_MODULES = 20
_WHY_UNUSED = {
    None: "it was never called",
    "normally": "it ran, but the loss does not depend on them",
    "without grad": "it ran only with gradients off",
    "checkpointed": "it ran in a reentrant checkpoint, which needs an input that requires grad: "
    "pass `use_reentrant=False`",
}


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


class Tally:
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


def describe(report: UsageReport, ran: Mapping[str, str], when: str) -> str:
    """`ran` is `Usage.ran`."""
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
            (name, f"rank{'s' * (len(ranks) > 1)} {listed(map(str, ranks), 8)}")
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
    lines = [f"  {module}: {listed(own)}{remark and f' ({remark})'}" for (module, remark), own in groups.items()]
    if len(lines) > _MOST_MODULES:
        lines[_MOST_MODULES:] = [f"  and {len(lines) - _MOST_MODULES} more modules: see `.report`"]
    return lines and [title, *lines]
