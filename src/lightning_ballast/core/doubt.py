"""Whether the training state can be trusted. A feature says when it cannot, and every save asks."""

from collections.abc import Callable
from typing import NamedTuple

from typing_extensions import override

from lightning_ballast.core.phases import Phases, Step


class Mark(NamedTuple):
    """The moment of a save, by the run's counts."""

    applied_steps: int
    setbacks: int


class Doubt(Phases):
    """What speaks against saving the state as it is now."""

    def __init__(self) -> None:
        self.is_half_changed = False
        """Whether this rank is inside an update or a rollback. It stays set if an exception cuts that short."""
        self.applied_steps = 0
        """Those of this run. A step that is applied vouches for the weights that it began with."""
        self._setbacks = 0
        """It grows with each step that is withheld, and each doubt."""
        self.start_is_rejected = False
        self._reasons: dict[object, tuple[str, Callable[[], None] | None]] = {}

    @property
    def reason(self) -> str | None:
        """Why the weights are in doubt, if they are. It is the same on all ranks."""
        return next((reason for reason, _ in self._reasons.values()), None)

    def raise_(self, source: object, reason: str, resolve: Callable[[], None] | None = None) -> None:
        """Puts the weights in doubt until `source` settles it. Call it on all ranks.

        `resolve` goes back to weights that are known to be good. It is called between two steps, on all ranks, for a
        save that cannot wait.
        """
        self._reasons[source] = reason, resolve
        self._setbacks += 1

    def settle(self, source: object) -> None:
        self._reasons.pop(source, None)

    def resolve(self) -> None:
        """Ends the doubt now, if a feature has a way to. Call it between two steps, on all ranks."""
        if (go_back := next((resolve for _, resolve in self._reasons.values() if resolve), None)) is not None:
            self.is_half_changed = True
            go_back()
            self.is_half_changed = False
            self._reasons.clear()

    def reject_start(self) -> None:
        """Says that the checkpoint which the run began from is bad. If the run fails, a restart takes an older one."""
        self.start_is_rejected = True

    def mark_a_save(self) -> Mark | None:
        """The answer is None if the weights are in doubt, since no later step can vouch for those."""
        return None if self.reason else Mark(self.applied_steps, self._setbacks)

    def is_unchallenged_since(self, save: Mark | None) -> bool:
        return save is not None and save.setbacks == self._setbacks

    def has_vouched_since(self, save: Mark | None) -> bool:
        """Whether a good step has begun with that save's weights."""
        return save is not None and save.applied_steps < self.applied_steps and self.is_unchallenged_since(save)

    @override
    def after_update(self, step: Step) -> None:
        self.applied_steps += step.applied
        self._setbacks += not step.applied

    def end(self) -> None:
        """Lets go of the run's objects. The reasons stay, since a save may follow."""
        self._reasons = {None: (self.reason, None)} if self.reason else {}
