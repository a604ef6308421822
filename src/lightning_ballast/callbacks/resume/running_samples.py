"""The samples of the running step, for an exception, an incident or a recording to name."""

from typing import Any, NamedTuple

from lightning_ballast.callbacks.resume.feed import Place
from lightning_ballast.callbacks.resume.samples import named, plain


class Samples(NamedTuple):
    """What one loader has given to one of this rank's batches."""

    loader: int
    place: Place | None
    """It is None if the loader has given nothing."""

    @property
    def indices(self) -> list[Any] | None:
        """Those into its dataset. A stream has none."""
        if self.place is None or (indices := self.place.indices) is None:
            return None
        return plain(indices if isinstance(indices, list) else [indices])

    def __str__(self) -> str:
        loader = f"training loader {self.loader}"
        if self.place is None:
            return f"nothing from {loader}"
        if self.place.indices is None:
            return batch_of_a_stream(self.loader, self.place.position.offset - 1, self.place.position.passes)
        return f"{named(self.place.indices)} from {loader}"


def batch_of_a_stream(loader: int, number: int, passes: int) -> str:
    return f"batch {number} (counted from 0) of training loader {loader}" + f" in its pass {passes}" * (passes > 0)


def indices_of(batch: list[Samples]) -> list[Any] | None:
    """Those of a single loader, or a list with each loader's."""
    return batch[0].indices if len(batch) == 1 else [each.indices for each in batch]
