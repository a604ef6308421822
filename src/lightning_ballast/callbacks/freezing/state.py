"""What a freezer remembers. A checkpoint holds all of it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.rules.freezing import Plateaus

Call = tuple[str, bool]
"""A name that was given to `freeze` or `thaw`, and whether it is to be frozen."""


@dataclass
class Memory:
    frozen: list[str] = field(default_factory=list)
    thaws: int = 0
    calls: dict[str, bool] = field(default_factory=dict)
    """The latest call for each name, oldest first."""
    new_calls: list[Call] = field(default_factory=list)
    """Those that wait for the next step."""
    plateaus: Plateaus = field(default_factory=Plateaus)
    checked_at: int = 0
    """The step at which the monitored value was last read."""
    warming: dict[str, int] = field(default_factory=dict)
    """The steps that each parameter has taken since it was last frozen, until its warm-up is over."""

    def take_new_calls(self) -> None:
        self.calls, self.new_calls = self._all_calls(), []

    def save(self) -> dict[str, Any]:
        return {
            "frozen": list(self.frozen),
            "thaws": self.thaws,
            "calls": self._all_calls(),
            "plateaus": asdict(self.plateaus),
            "checked_at": self.checked_at,
            "warming": dict(self.warming),
        }

    @classmethod
    def load(cls, state: dict[str, Any], owner: str) -> "Memory":
        check_fields(state, owner, frozen=list, thaws=int)
        state = cls().save() | state  # Earlier releases saved only those two.
        check_fields(state, owner, calls=dict, plateaus=dict, checked_at=int, warming=dict)
        check_fields(saved := state["plateaus"], owner, count=int, best=float | None, checks_since_best=int)
        return cls(
            list(state["frozen"]),
            state["thaws"],
            dict(state["calls"]),
            plateaus=Plateaus(saved["count"], saved["best"], saved["checks_since_best"]),
            checked_at=state["checked_at"],
            warming=dict(state["warming"]),
        )

    def _all_calls(self) -> dict[str, bool]:
        calls = dict(self.calls)
        for name, frozen in self.new_calls:
            calls.pop(name, None)
            calls[name] = frozen
        return calls
