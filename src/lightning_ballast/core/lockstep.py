"""Keeps the ranks together while the user's code runs a second time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Literal, get_args

from lightning_ballast.strategy import Group
from lightning_ballast.strategy.collective_hooks import before_each_collective

_Place = Literal["collective", "backward", "end", "failure"]


class _PartedError(Exception):
    """The ranks have not all reached the same place."""


class Lockstep:
    """Has the ranks meet before each collective, so that none enters one that another will never reach.

    A rank leaves when its forward or its backward raises, or when it gives no loss. All of them then raise.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._is_meeting, self._parting = group, False, ""

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Enter it on all ranks."""
        self._parting = ""
        if self._group.size == 1:
            yield
            return
        try:
            with before_each_collective(partial(self.meet, "collective")):
                yield
        except Exception as error:
            with suppress(_PartedError):
                self.meet("failure", f"{type(error).__name__}: {error}")
            raise
        self.meet("end")

    def meet(self, place: _Place, failure: str = "") -> None:
        """Raises unless all ranks are at this place. Once they have parted, it no longer communicates."""
        if self._is_meeting:  # This is the meeting's own collective.
            return
        if not self._parting:
            self._is_meeting = True
            try:
                self._parting = self._disagreement(place, failure)
            finally:
                self._is_meeting = False
        if self._parting:
            raise _PartedError(self._parting)

    def _disagreement(self, place: _Place, failure: str) -> str:
        if sum(self._group.any([each == place for each in get_args(_Place)])) == 1:
            return ""
        failures = self._group.gather_objects(failure)
        told = (f"rank {rank} met {each}" for rank, each in enumerate(failures) if each)
        return next(told, "only some ranks have given a loss, or have reached a collective")
