"""The few plain lines with which a protected run begins."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack

from typing_extensions import override

from lightning_ballast import log
from lightning_ballast.core import Batch, Feature, Phases, Run
from lightning_ballast.locations import Location


class Summary(Phases):
    """Tells what is on. What the parts say while the run starts, such as where it goes on from, joins those lines."""

    def __init__(self, run: Run, folder: Location, parts: Sequence[Feature]) -> None:
        """`parts` are those that `Protection` has brought, and the user's own in their place."""
        self._run, self._folder, self._parts = run, folder, parts
        self._holding = run.cleanup.enter_context(ExitStack())
        self._said = self._holding.enter_context(log.holding_information())
        self._has_told_the_memory = False

    def tell(self) -> None:
        run, said = self._run, list(self._said)
        self._said.clear()
        self._holding.close()
        lines = [f"On: {_names(each for each in self._parts if each in run.features) or 'no callback'}."]
        for reason in dict.fromkeys(run.left_out.values()):
            lines.append(f"Left out: {_names(each for each in run.left_out if run.left_out[each] == reason)}. {reason}")
        lines += said
        log.plain("\n  ".join([f"Ballast protects the run in {self._folder}", *lines]))

    @override
    def end_batch(self, batch: Batch) -> None:
        """The sizes are known only once the optimizer has made its state."""
        if self._has_told_the_memory or not batch.applied:
            return
        self._has_told_the_memory, run = True, self._run
        parts = [each for each in self._parts if each in run.features]
        ranks = run.host.group.gather_objects([each.host_memory(run) for each in parts])
        sizes = {each: sum(own) for each, own in zip(parts, zip(*ranks, strict=True), strict=True) if sum(own)}
        shares = " and ".join(f"{_size(size)} for {type(each).__name__}" for each, size in sizes.items())
        where = f", over all {len(ranks)} ranks" if len(ranks) > 1 else ""
        log.plain(f"  Host memory: {f'about {shares}{where}' if sizes else 'next to none'}.")


def _names(parts: Iterable[Feature]) -> str:
    return ", ".join(type(each).__name__ for each in parts)


def _size(size: int) -> str:
    """
    >>> _size(300), _size(5 << 20), _size(1234 << 30)
    ('0.3 KiB', '5.0 MiB', '1,234.0 GiB')
    """
    shift, unit = (30, "GiB") if size >> 30 else (20, "MiB") if size >> 20 else (10, "KiB")
    return f"{max(size / 2**shift, 0.1):,.1f} {unit}"
