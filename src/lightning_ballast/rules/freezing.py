"""When a name is frozen."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_ballast import arguments
from lightning_ballast.errors import ConfigurationError

_FORMS = "Use -1 for the whole run, N for steps 0 to N-1, [a, b] for a to b, [a, -1] from a on, or a list of these."


@dataclass(frozen=True, order=True)
class Window:
    start: int
    stop: float
    """The first step after it, or infinity."""

    def __contains__(self, step: int) -> bool:
        return self.start <= step < self.stop


WHOLE_RUN = Window(0, math.inf)


def parse_schedule(schedule: Any) -> dict[str, tuple[Window, ...]]:
    """
    >>> parse_schedule({"stem": [[4, 7], 2]})
    {'stem': (Window(start=0, stop=2), Window(start=4, stop=8))}
    """
    if not isinstance(schedule, Mapping):
        schedule = dict.fromkeys(arguments.patterns("schedule", schedule), -1)
    if not schedule:
        raise ConfigurationError("`schedule` is empty. Name something to freeze, or remove the callback.")
    # YAML reads the name of a Sequential's layer as a number.
    named = {str(name) if type(name) is int else name: spec for name, spec in schedule.items()}
    return {name: merged(_windows(name, named[name])) for name in arguments.patterns("schedule", list(named))}


def merged(windows: Iterable[Window]) -> tuple[Window, ...]:
    """The same steps, as windows that neither touch nor overlap."""
    result: list[Window] = []
    for window in sorted(windows):
        if result and window.start <= result[-1].stop:
            earlier = result.pop()
            window = Window(earlier.start, max(earlier.stop, window.stop))
        result.append(window)
    return tuple(result)


def _windows(name: str, spec: Any) -> list[Window]:
    if arguments.is_list(spec) and any(map(arguments.is_list, spec)):
        return [_window(name, item) for item in spec]
    return [_window(name, spec)]


def _window(name: str, spec: Any) -> Window:
    def refuse(fault: str) -> ConfigurationError:
        return ConfigurationError(f"The window {spec!r} of {name!r} {fault}. {_FORMS}")

    try:
        bounds = [arguments.whole_number(name, bound, at_least=-1) for bound in arguments.as_list(spec)]
    except ConfigurationError:
        raise refuse("is not made of step numbers") from None
    if not arguments.is_list(spec):
        if bounds == [0]:
            raise refuse("holds no step")
        return WHOLE_RUN if bounds == [-1] else Window(0, bounds[0])
    if len(bounds) != 2 or bounds[0] < 0:
        raise refuse("is no pair of a first and a last step")
    first, last = bounds
    if 0 <= last < first:
        raise refuse("ends before it starts")
    return Window(first, math.inf if last == -1 else last + 1)
