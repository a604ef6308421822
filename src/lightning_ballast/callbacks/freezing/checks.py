"""Refuses a plan that does not fit the run, before its first step."""

from lightning_ballast import log, names
from lightning_ballast.callbacks.freezing.clock import Clock
from lightning_ballast.callbacks.freezing.plan import FreezePlan
from lightning_ballast.core import Run
from lightning_ballast.errors import ConfigurationError


def check_plan(plan: FreezePlan, run: Run, clock: Clock, unit: str) -> None:
    first, end = clock.span()
    trainable = {name for name, shard in run.adapter.weights.items() if shard.trainable}
    optimized, thawing = run.optimized(), plan.thaws_from(first)
    if missing := [name for name in thawing if name in trainable and name not in optimized]:
        raise ConfigurationError(
            f"The schedule thaws {names.listed(missing)}, which no optimizer holds, so they would never train. "
            "Give them to the optimizer in `configure_optimizers`, or freeze them for the whole run."
        )
    for pattern, selected in plan.selected.items():
        if (due := {name for name in selected if name in thawing}) and due.isdisjoint(trainable):
            log.warning(
                f"LayerFreezer will not thaw {pattern!r}: its parameters already have `requires_grad=False`, "
                "and what you froze stays frozen. Leave them trainable, and let the schedule freeze them."
            )
    if (moment := plan.first_moment_without(trainable, first, end)) is not None:
        raise ConfigurationError(
            f"From {unit} {moment:.12g} on, the schedule leaves no parameter to train, and backward would fail. "
            "Freeze less, or end the run before then."
        )
    if late := [part.label for part, window in plan.gradual.items() if window.stop >= end]:
        log.warning(
            f"This run ends at {unit} {end:.12g}, before the turn of {names.listed(late)} to thaw. To train them in "
            "it, lower `every` or `first`, or join parts in an inner list."
        )
    if plan.changes:
        run.adapter.check_thawing()
