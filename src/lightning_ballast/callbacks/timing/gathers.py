"""Times the part of the forward in which the engine waits for other ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from lightning_ballast.callbacks.timing.stopwatch import Stopwatch
from lightning_ballast.patching import ModuleHook
from lightning_ballast.strategy import Unit

GATHER = "gather"


@contextmanager
def timing_gathers(units: list[Unit], stopwatch: Stopwatch, sampling: Callable[[], bool]) -> Iterator[None]:
    """The hooks stay on and mostly do nothing, since adding and removing them would recompile a compiled model."""

    def switch(old: str, new: str) -> None:
        if stopwatch.section == old and sampling():
            stopwatch.switch(new)

    start, end = ModuleHook(partial(switch, "forward", GATHER)), ModuleHook(partial(switch, GATHER, "forward"))
    with ExitStack() as hooks:
        for unit in units:
            hooks.callback(unit.outer.register_forward_pre_hook(start, prepend=True).remove)
            register = unit.inner.register_forward_hook if unit.waits_in_call else unit.inner.register_forward_pre_hook
            hooks.callback(register(end).remove)
        yield
