"""A freezer's settings, applied to the names of one model."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_ballast import arguments, log, names
from lightning_ballast.core import Host, Run
from lightning_ballast.errors import ConfigurationError, UnsupportedError
from lightning_ballast.hosts import users_model
from lightning_ballast.rules.freezing import WHOLE_RUN, ThawGradually, ThawOnPlateau, Window, merged
from lightning_ballast.strategy import Group, ShardedModel

# MERGED: The parts of one model, by the names that users give them.


@dataclass(frozen=True)
class Part:
    label: str
    contents: frozenset[str]
    """Its parameters, buffers and modules."""


class ModelParts:
    def __init__(self, model: ShardedModel) -> None:
        self.weights, self._buffers = model.weights, model.buffers.keys()
        self.modules: dict[str, list[nn.Module]] = {}
        for path, module in names.named_modules(model.module):
            if path:
                self.modules.setdefault(path, []).append(module)
        tensors = model.tensors
        self._index = names.NameMap([*tensors, *self.modules], model.name_map)
        self._module_order = {path: place for place, path in enumerate(self.modules)}
        self._tensor_order = {name: place for place, name in enumerate(tensors)}

    def select(self, pattern: str, *, argument: str) -> frozenset[str]:
        """Returns the parameters, buffers and modules that a name or a glob stands for."""
        return self._with_owners(self._index.inside(self._index.matching(pattern, argument=argument)))

    def in_order(self, items: Iterable[str | list[str]], *, argument: str, top_down: bool = False) -> list[Part]:
        """A pattern gives a part for each of its outermost matches, in the model's order. A list is one part."""
        parts = []
        for item in items:
            if isinstance(item, str):
                paths = sorted(self._outermost(item, argument), key=self._place, reverse=top_down)
                parts += [Part(path, self._with_owners(self._index.inside([path]))) for path in paths]
            else:
                contents = frozenset().union(*(self.select(pattern, argument=argument) for pattern in item))
                parts.append(Part("+".join(item), contents))
        return parts

    def _outermost(self, pattern: str, argument: str) -> list[str]:
        matches = set(self._index.matching(pattern, argument=argument))
        return [path for path in matches if matches.isdisjoint(names.paths_to(path)[:-1])]

    def _place(self, path: str) -> tuple[int, int, str]:
        """A module's tensors come directly after it, in the order of their registration."""
        module = path if path in self.modules else path.rpartition(".")[0]
        return self._module_order.get(module, -1), self._tensor_order.get(path, -1), path

    def _with_owners(self, selected: set[str]) -> frozenset[str]:
        """Only evaluation mode stops BatchNorm from writing to its statistics."""
        owners = {name.rpartition(".")[0] for name in selected if name in self._buffers}
        return frozenset(selected | (owners - {""}))


class FreezePlan:
    """A moment is a step, an epoch or a fraction of the run, whichever the schedule counts in."""

    def __init__(
        self,
        model: ShardedModel,
        schedule: Mapping[str, tuple[Window, ...]],
        manual: Iterable[str] = (),
        thawing: ThawGradually | ThawOnPlateau | None = None,
    ) -> None:
        self.parts, self._weights = ModelParts(model), model.weights
        self.manual = {pattern: self.parts.select(pattern, argument="schedule") for pattern in manual}
        self.selected = {pattern: self.parts.select(pattern, argument="schedule") for pattern in schedule}
        timed = [(self.selected[pattern], windows) for pattern, windows in schedule.items()]
        self.selected |= self.manual
        self.sequence = [] if thawing is None else self._sequence_of(thawing)
        """The parts that thaw one after another."""
        self._on_plateaus = self.sequence if isinstance(thawing, ThawOnPlateau) else []
        self.gradual: dict[Part, Window] = {}
        """The parts that thaw after fixed intervals."""
        if isinstance(thawing, ThawGradually):
            self.gradual = {part: thawing.window(place) for place, part in enumerate(self.sequence)}
        timed += [(part.contents, (window,)) for part, window in self.gradual.items()]
        found: dict[str, list[Window]] = {}
        for selected, windows in timed:
            for name in selected:
                found.setdefault(name, []).extend(window for window in windows if window.stop > 0)
        self._windows = {name: merged(windows) for name, windows in found.items() if windows}
        edges = {edge for _, windows in timed for window in windows for edge in (window.start, window.stop)}
        self._changes = sorted(edges - {0, math.inf})

    @property
    def constant(self) -> frozenset[str]:
        """The parameters that are frozen for the whole run."""
        return frozenset(name for name in self._weights if self._windows.get(name) == (WHOLE_RUN,))

    @property
    def changes(self) -> bool:
        timed = (windows for name, windows in self._windows.items() if name in self._weights)
        return bool(self.manual or self._on_plateaus) or any(windows != (WHOLE_RUN,) for windows in timed)

    def period(self, moment: float) -> int:
        """The moments of one period have the same things frozen."""
        return bisect_right(self._changes, moment)

    def frozen_at(self, moment: float, plateaus: int) -> frozenset[str]:
        """Returns parameters, buffers and modules, but not those that are frozen by hand."""
        timed = (name for name, windows in self._windows.items() if any(moment in window for window in windows))
        return frozenset(timed).union(*(part.contents for part in self._on_plateaus[plateaus:]))

    def thaws_from(self, moment: float) -> dict[str, list[Hashable]]:
        """Returns the parameters that may still thaw, each with the occasions on which it would."""
        found: dict[str, list[Hashable]] = {
            name: [window.stop for window in windows if moment <= window.stop < math.inf]
            for name, windows in self._windows.items()
        }
        for occasion, selected in (*self.manual.items(), *((part, part.contents) for part in self._on_plateaus)):
            for name in selected:
                found.setdefault(name, []).append(occasion)
        constant = self.constant
        return {name: found[name] for name in self._weights if found.get(name) and name not in constant}

    def first_moment_without(self, trainable: Collection[str], first: float, end: float) -> float | None:
        """Returns when the windows alone first freeze all these parameters, if they do before the end."""
        changes: Counter[float] = Counter({first: 0})
        for window in (window for name in trainable for window in self._windows.get(name, ())):
            changes[max(window.start, first)] += 1
            changes[max(window.stop, first)] -= 1
        frozen = 0
        for moment in sorted(changes):
            frozen += changes[moment]
            if frozen == len(trainable) and (moment == first or moment < end):
                return moment
        return None

    def _sequence_of(self, thawing: ThawGradually | ThawOnPlateau) -> list[Part]:
        """A part with nothing to train, such as a dropout layer, would only use up a turn."""
        trainable = {name for name, shard in self._weights.items() if shard.trainable}
        parts = self.parts.in_order(thawing.parts, argument="parts", top_down=True)
        if sequence := [part for part in parts if not trainable.isdisjoint(part.contents)]:
            return sequence
        raise ConfigurationError(
            f"`parts` is {thawing.parts!r}, where nothing can train: what you froze stays frozen, as does what the "
            "schedule freezes for the whole run. Leave those parts trainable, and let the freezer freeze them."
        )


# MERGED: Tells the moment that a run has reached, in a schedule's unit.

_ROUNDING = 1e-12
"""Three intervals of 0.1 add up to a little more than the fraction 0.3, and are over by then all the same."""


class Clock:
    def __init__(self, host: Host, unit: str) -> None:
        self._host, self._unit = host, unit
        if unit == "epoch" and host.epoch is None:
            raise UnsupportedError(
                "`lb.Loop` does not see epochs, so it cannot follow `unit='epoch'`. Use `unit='fraction'` with the "
                "loop's `max_steps`, or the window 'manual' with `freezer.thaw(name)`."
            )

    def now(self) -> float:
        """Call it in a batch: before the first, the length of an epoch may not be known."""
        if self._unit != "fraction":
            return self.span()[0]
        if (fraction := self._host.fraction_done) is None:
            raise ConfigurationError(
                "`unit='fraction'` needs the planned length of the run, which is not known. Set `max_steps`, or set "
                "`max_epochs` and use a loader that has a length."
            )
        return fraction + _ROUNDING

    def span(self) -> tuple[float, float]:
        """Returns two moments between which the rest of the run lies."""
        if self._unit == "step":
            return self._host.step, self._host.max_steps
        return (self._host.epoch or 0, self._host.max_epochs) if self._unit == "epoch" else (0, 1)


# MERGED: Refuses a plan that does not fit the run, before its first step.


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


# MERGED: Parameter groups whose learning rate falls from layer to layer, as in ULMFiT, ELECTRA and BEiT.


def layerwise_groups(
    model: nn.Module,
    layers: arguments.Parts,
    *,
    lr: float,
    decay: float = 1.0,
    no_weight_decay: str | list[str] | tuple[str, ...] = (),
) -> list[dict[str, Any]]:
    """Makes an optimizer's groups. Call it in `configure_optimizers`, where the engine has wrapped the model.

    What is in no layer, such as the head, gets `lr`. The top layer gets `lr * decay`, the next `lr * decay**2`, and
    so on. A weight that is in two layers goes with the lower one. What has `requires_grad=False` is left out.

    Args:
        model: The model, wrapped or not. Names are those of the unwrapped one.
        layers: A name, or a list from the bottom up. A pattern such as "blocks.*" stands for its matches, in the
            model's order. An inner list is one layer.
        lr: The rate at the top.
        decay: The factor from one layer to the one below it.
        no_weight_decay: Names or patterns of parameters that get `weight_decay=0`, in groups of their own.

    Returns:
        The groups from the bottom up. Each has a `name`, which `LearningRateMonitor` shows.

    Raises:
        ConfigurationError: An argument is wrong, a name matches nothing, or no layer has anything to train.

    Examples:
        >>> model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
        >>> [(group["name"], group["lr"]) for group in layerwise_groups(model, "[01]", lr=1.0, decay=0.5)]
        [('0', 0.25), ('1', 0.5), ('rest', 1.0)]
    """
    lr, decay = arguments.number("lr", lr, above=0), arguments.number("decay", decay, above=0, at_most=1)
    if not isinstance(model, nn.Module):
        raise ConfigurationError(f"`model` must be the module itself, whose parameters have names; got {model!r}.")
    sharded = ShardedModel(users_model(model), Group.alone())
    parts, parameters = ModelParts(sharded), sharded.parameters
    patterns = arguments.patterns("no_weight_decay", no_weight_decay)
    undecayed = frozenset().union(*(parts.select(pattern, argument="no_weight_decay") for pattern in patterns))

    left = {name: place for place, (name, parameter) in enumerate(parameters.items()) if parameter.requires_grad}
    stack: list[tuple[str, list[str]]] = []
    for layer in parts.in_order(arguments.parts("layers", layers), argument="layers"):
        if any(name in parameters for name in layer.contents):  # A frozen layer keeps its place, and a ReLU has none.
            stack.append((layer.label, sorted((name for name in layer.contents if name in left), key=left.__getitem__)))
            for name in stack[-1][1]:
                del left[name]
    if not any(held for _, held in stack):
        raise ConfigurationError(f"`layers` is {layers!r}, where nothing trains. Name layers with parameters that do.")

    groups = []
    for place, (label, held) in enumerate([*stack, ("rest", list(left))]):
        rate = lr * decay ** (len(stack) - place)
        if usual := [parameters[name] for name in held if name not in undecayed]:
            groups.append({"params": usual, "lr": rate, "name": label})
        if exempt := [parameters[name] for name in held if name in undecayed]:
            groups.append({"params": exempt, "lr": rate, "name": f"{label}/no_weight_decay", "weight_decay": 0.0})
    if decay < 1:
        rest = f" The rest gets {lr:.3g}: {names.summarised(left, parameters)}." if left else ""
        log.info(f"The rate rises from {groups[0]['lr']:.3g} to {lr * decay:.3g} over {len(stack)} layers.{rest}")
    return groups
