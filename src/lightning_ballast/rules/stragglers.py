"""Which rank the others wait for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import median_low

ORDER = ("optimizer", "other", "data", "forward")
"""From the end of backward, which all ranks leave together."""


@dataclass(frozen=True)
class Delay:
    seconds: float
    section: str
    """Where most of it arises."""


def delays(ranks: Sequence[Mapping[str, float]]) -> list[Delay]:
    """How far each rank falls behind the typical one, from each rank's seconds in each section.

    All ranks take equally long for a whole step, and a fast one looks slow in the section in which it waits. But
    waiting only lets it catch up with the slow rank: that one alone is ever behind in the running sum.

    >>> fast = {"optimizer": 1, "other": 0, "data": 1, "forward": 7}
    >>> delays([fast, fast | {"data": 5, "forward": 3}])
    [Delay(seconds=0, section='optimizer'), Delay(seconds=4, section='data')]
    """
    sums = [list(accumulate(rank[section] for section in ORDER)) for rank in ranks]
    typical = [median_low(column) for column in zip(*sums, strict=True)]
    result = []
    for own in sums:
        behind = [mine - usual for mine, usual in zip(own, typical, strict=True)]
        peak = behind.index(max(behind))
        growth = [after - before for before, after in zip([0, *behind], behind[: peak + 1], strict=False)]
        result.append(Delay(behind[peak], ORDER[growth.index(max(growth))]))
    return result
