"""The windows in which a name is frozen, and the rules that thaw parts in turn."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from lightning_ballast import arguments
from lightning_ballast.errors import ConfigurationError

UNITS = ("step", "epoch", "fraction")
MANUAL = "manual"


@dataclass(frozen=True, order=True)
class Window:
    """A stretch of the run in which something is frozen."""

    start: float
    stop: float
    """The first step, epoch or fraction after it, or infinity."""

    def __contains__(self, moment: float) -> bool:
        return self.start <= moment < self.stop


WHOLE_RUN = Window(0, math.inf)


@dataclass
class ThawGradually:
    """Freezes some parts, and thaws one of them after each interval.

    Args:
        parts: A name, or a list in the order of thawing. A pattern such as "blocks.*" stands for its matches, from the
            model's last to its first. An inner list is one part.
        every: The interval, in the freezer's `unit`.
        first: When the first part thaws. By default that is after one interval.
    """

    parts: arguments.Parts
    every: float
    first: float | None = None

    def __post_init__(self) -> None:
        self.parts = arguments.parts("parts", self.parts)
        self.every = arguments.number("every", self.every, above=0)
        if self.first is not None:
            self.first = arguments.number("first", self.first, at_least=0)

    def check_unit(self, unit: str) -> None:
        for name, value in (("every", self.every), ("first", self.first or 0)):
            if value > 1 if unit == "fraction" else value % 1:
                wanted = "at most 1" if unit == "fraction" else "a whole number"
                raise ConfigurationError(
                    f"With `unit={unit!r}`, `{name}` must be {wanted}; got {value:g}. Change it, or the unit."
                )

    def window(self, place: int) -> Window:
        """That of the part which thaws after `place` others."""
        return Window(0, (self.every if self.first is None else self.first) + place * self.every)


@dataclass(frozen=True)
class Plateaus:
    """What a monitored value has done so far."""

    count: int = 0
    best: float | None = None
    checks_since_best: int = 0


@dataclass
class ThawOnPlateau:
    """Freezes some parts, and thaws the next one whenever a metric has stopped improving.

    Args:
        parts: As for `ThawGradually`.
        monitor: A logged metric, which is read after each validation. With None, call `LayerFreezer.observe`.
        patience: How many checks in a row must bring no improvement, as in `EarlyStopping`.
        min_delta: An improvement is a change by more than this.
        mode: "min" if less is better, or "max".

    Examples:
        >>> from lightning_ballast.rules.freezing import Plateaus
        >>> rule = ThawOnPlateau("blocks.*", "loss", patience=1)
        >>> rule.after(rule.after(Plateaus(), 2.0), 2.5)
        Plateaus(count=1, best=2.0, checks_since_best=0)
    """

    parts: arguments.Parts
    monitor: str | None
    patience: arguments.Count = 3
    min_delta: float = 0.0
    mode: str = "min"

    def __post_init__(self) -> None:
        self.parts = arguments.parts("parts", self.parts)
        if self.monitor is not None and not (isinstance(self.monitor, str) and self.monitor):
            raise ConfigurationError(f"`monitor` must be the name of a logged metric, or None; got {self.monitor!r}.")
        self.patience = arguments.whole_number("patience", self.patience, at_least=1)
        self.min_delta = arguments.number("min_delta", self.min_delta, at_least=0)
        self.mode = arguments.choice("mode", self.mode, ("min", "max"))

    def after(self, before: Plateaus, value: float) -> Plateaus:
        """A value that is not finite is no improvement."""
        sign = 1 if self.mode == "max" else -1
        if math.isfinite(value) and (before.best is None or sign * (value - before.best) > self.min_delta):
            return Plateaus(before.count, value, 0)
        if before.checks_since_best + 1 < self.patience:
            return replace(before, checks_since_best=before.checks_since_best + 1)
        return Plateaus(before.count + 1, before.best, 0)


def parse_schedule(schedule: Any, unit: str = "step") -> tuple[dict[str, tuple[Window, ...]], tuple[str, ...]]:
    """Returns the names that have windows, and those that are thawed by hand.

    >>> parse_schedule({"stem": [[4, 7], 2], "body": "manual"})
    ({'stem': (Window(start=0, stop=2), Window(start=4, stop=8))}, ('body',))
    """
    if not isinstance(schedule, Mapping):
        schedule = dict.fromkeys(arguments.patterns("schedule", schedule), -1)
    # YAML reads the name of a Sequential's layer as a number.
    named = {str(name) if type(name) is int else name: spec for name, spec in schedule.items()}
    arguments.patterns("schedule", list(named))
    manual = tuple(name for name, spec in named.items() if isinstance(spec, str) and spec == MANUAL)
    for name in manual:
        del named[name]
    return {name: merged(_windows(name, spec, unit)) for name, spec in named.items()}, manual


def schedule_as_given(schedule: Mapping[str, Iterable[Window]], manual: Iterable[str], unit: str) -> dict[str, Any]:
    """The inverse of `parse_schedule`.

    >>> schedule_as_given(*parse_schedule({"stem": [[4, -1], 2], "body": "manual"}), "step")
    {'stem': [[0, 1], [4, -1]], 'body': 'manual'}
    """

    def bounds(window: Window) -> list[float]:
        return [window.start, -1 if window.stop == math.inf else window.stop - (unit != "fraction")]

    windows = {name: [bounds(window) for window in own] for name, own in schedule.items()}
    return windows | dict.fromkeys(manual, MANUAL)


def merged(windows: Iterable[Window]) -> tuple[Window, ...]:
    """The same moments, as windows that neither touch nor overlap."""
    result: list[Window] = []
    for window in sorted(windows):
        if result and window.start <= result[-1].stop:
            earlier = result.pop()
            window = Window(earlier.start, max(earlier.stop, window.stop))
        result.append(window)
    return tuple(result)


def _windows(name: str, spec: Any, unit: str) -> list[Window]:
    if arguments.is_list(spec) and any(map(arguments.is_list, spec)):
        return [_window(name, item, unit) for item in spec]
    return [_window(name, spec, unit)]


def _window(name: str, spec: Any, unit: str) -> Window:
    is_fraction = unit == "fraction"

    def refuse(fault: str) -> ConfigurationError:
        first_part = "F for the run's first part" if is_fraction else f"N for {unit}s 0 to N-1"
        return ConfigurationError(
            f"The window {spec!r} of {name!r} {fault}. Use -1 for the whole run, {first_part}, [a, b] for a to b, "
            f"[a, -1] from a on, a list of these, or {MANUAL!r}."
        )

    try:
        bounds = [_bound(each, is_fraction) for each in arguments.as_list(spec)]
    except ConfigurationError:
        numbers = "fractions from 0 to 1" if is_fraction else f"{unit} numbers, as `unit={unit!r}` asks"
        raise refuse(f"is not made of {numbers}") from None
    if not arguments.is_list(spec):
        window = Window(0, math.inf if bounds == [-1] else bounds[0])
    elif len(bounds) != 2 or bounds[0] < 0:
        raise refuse(f"is no pair of a first and a last {unit}")
    elif 0 <= bounds[1] < bounds[0]:
        raise refuse("ends before it starts")
    else:  # A last step or epoch belongs to the window, and a fraction is the point at which it ends.
        window = Window(bounds[0], math.inf if bounds[1] == -1 else bounds[1] + (not is_fraction))
    if window.start == window.stop:
        raise refuse("holds no step")
    return window


def _bound(value: Any, is_fraction: bool) -> float:
    if is_fraction and arguments.number("bound", value) != -1:
        return arguments.number("bound", value, at_least=0, at_most=1)
    return arguments.whole_number("bound", value, at_least=-1)
