"""Tells the moment that a run has reached, in a schedule's unit."""

from lightning_ballast.core import Host
from lightning_ballast.errors import ConfigurationError, UnsupportedError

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
