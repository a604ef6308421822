"""How much of the old average an update keeps."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from typing_extensions import override

from lightning_ballast.arguments import number


class DecayRule(ABC):
    """Subclass this for a schedule of your own. A rule keeps no state, so it resumes by itself."""

    @abstractmethod
    def per_step(self, steps_before: int) -> float:
        """The decay of one applied step, when `steps_before` others have passed since the average began."""

    def over(self, stride: int, steps: int) -> float:
        """The decay of an update that stands for the last `stride` of `steps` steps, with the horizon unchanged."""
        return self.per_step(steps - 1) ** stride


@dataclass
class ConstantDecay(DecayRule):
    """The same decay at every step."""

    decay: float = 0.999

    def __post_init__(self) -> None:
        self.decay = number("decay", self.decay, at_least=0, below=1)

    @override
    def per_step(self, steps_before: int) -> float:
        return self.decay


@dataclass
class WarmupDecay(ConstantDecay):
    """Rises from 0.1 to `decay`, so that the initial weights are soon forgotten.

    >>> WarmupDecay(0.999).per_step(0), WarmupDecay(0.999).per_step(10**6)
    (0.1, 0.999)
    """

    @override
    def per_step(self, steps_before: int) -> float:
        return min(self.decay, (1 + steps_before) / (10 + steps_before))


@dataclass
class HalfLife(DecayRule):
    """The share of a set of weights in the average halves every `steps` applied steps.

    >>> HalfLife(1).per_step(0)
    0.5
    """

    steps: float

    def __post_init__(self) -> None:
        self.steps = number("steps", self.steps, above=0)

    @override
    def per_step(self, steps_before: int) -> float:
        return 2 ** (-1 / self.steps)
