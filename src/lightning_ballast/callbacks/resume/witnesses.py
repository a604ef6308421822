"""A few samples from all over a pass. If they come again after a resume, the data has not gone on where it was."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from lightning_ballast.callbacks.resume.checksums import Excerpt

Hashes = tuple[int, int]
"""Those of a sample's ids, and of all its values."""

_SAMPLES_OF_A_BATCH, _MOST_BATCHES = 4, 32
_CONTROL_SAMPLES = 4096


class Witnesses:
    """Takes them from evenly spread batches, and ever less often as the pass goes on."""

    def __init__(self, saved: dict[str, Any] | None = None) -> None:
        self._stride: int = saved["stride"] if saved else 1
        self._kept: list[tuple[float, list[Excerpt | Hashes]]] = list(saved["kept"]) if saved else []
        """The offset after each of those batches, and its witnesses."""
        self._batches = 0

    def note(self, offset: int, samples: Iterator[Any]) -> None:
        self._batches += 1
        if self._batches % self._stride == 0:
            self._kept.append((offset, [Excerpt(each) for each in islice(samples, _SAMPLES_OF_A_BATCH)]))
        if len(self._kept) >= _MOST_BATCHES:
            self._kept, self._stride = self._kept[1::2], 2 * self._stride

    def rescale(self, scale: float) -> None:
        self._kept = [(offset * scale, samples) for offset, samples in self._kept]

    def export(self, offset: int) -> dict[str, Any]:
        """Those up to an offset."""
        kept = [
            (at, [each.hashes() if isinstance(each, Excerpt) else each for each in samples])
            for at, samples in self._kept
            if at <= offset
        ]
        return {"stride": self._stride, "kept": kept}

    def up_to(self, offset: int) -> list[Hashes]:
        return [each for _, samples in self.export(offset)["kept"] for each in samples]


class Repeats:
    """Counts the witnesses that come again, by their ids and by all their values."""

    def __init__(self, witnesses: list[Hashes], before: int = 0) -> None:
        self._before = before
        self._counts = [_Count(each[kind] for each in witnesses) for kind in range(2)]

    def see(self, samples: Iterable[Any]) -> None:
        for sample in samples if any(count.tells_samples_apart for count in self._counts) else ():
            for count, value in zip(self._counts, Excerpt(sample).hashes(), strict=True):
                count.see(value)

    def __int__(self) -> int:
        return self._before + max(len(count.met) * count.tells_samples_apart for count in self._counts)


class _Count:
    """A hash proves nothing if it recurs in any stretch of the data, as a label does. The first samples show that."""

    def __init__(self, witnesses: Iterable[int]) -> None:
        self._witnesses, self._control = set(witnesses), set[int]()
        self.met: set[int] = set()
        self.tells_samples_apart = bool(self._witnesses)

    def see(self, value: int) -> None:
        if value in self._witnesses:
            self.met.add(value)
        if len(self._control) < _CONTROL_SAMPLES:
            self.tells_samples_apart &= value not in self._control
            self._control.add(value)
