"""Keeps the ranks of a sharded model together while the user's code runs a second time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal

from lightning_ballast.graphs import has_compiled_code
from lightning_ballast.strategy import Adapter

_Place = Literal["forward", "backward", "end", "failure"]
_PLACES: tuple[_Place, ...] = ("forward", "backward", "end", "failure")


class _PartedError(Exception):
    """The ranks have not all reached the same place."""


class Lockstep:
    """Has the ranks meet before each wait for the weights, so that none waits for one that has left.

    A rank leaves when its `training_step` raises, or gives no loss. All of them then raise.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._is_kept, self._parting = adapter, False, ""

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Enter it on all ranks."""
        units = self._adapter.units() if self._adapter.group.size > 1 else []
        self._is_kept, self._parting = bool(units), ""
        with ExitStack() as hooks:
            hooks.callback(setattr, self, "_is_kept", False)
            # A compiled graph could take the hook in, and would then run it in training too.
            for unit in () if has_compiled_code() else units:
                hooks.enter_context(unit.outer.register_forward_pre_hook(lambda *_: self.meet("forward"), prepend=True))
            try:
                yield
            except Exception as error:
                with suppress(_PartedError):
                    self.meet("failure", f"{type(error).__name__}: {error}")
                raise
            self.meet("end")

    def meet(self, place: _Place, failure: str = "") -> None:
        """Raises unless all ranks are at this place. Once they have parted, it no longer communicates."""
        group = self._adapter.group
        if self._is_kept and not self._parting and sum(group.any([each == place for each in _PLACES])) > 1:
            failures = [f"rank {rank} met {each}" for rank, each in enumerate(group.gather_objects(failure)) if each]
            self._parting = failures[0] if failures else "only some ranks have given a loss"
        if self._parting:
            raise _PartedError(self._parting)
