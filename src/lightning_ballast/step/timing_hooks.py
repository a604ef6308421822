"""The moments in a step for which Lightning has no callback hook."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_ballast.patching import ModuleHook, intercepted
from lightning_ballast.step.stopwatch import Stopwatch
from lightning_ballast.strategy import Wait

GATHER = "gather"
"""The part of the forward in which the engine waits for other ranks."""


@contextmanager
def timing_fetches(trainer: Trainer, stopwatch: Stopwatch) -> Iterator[None]:
    """Data time starts at the fetch itself. The gap between two batches also holds logging and checkpoints."""
    interrupted = None

    def before(go_on: Callable[..., None], *args: Any) -> None:
        nonlocal interrupted
        interrupted = stopwatch.section
        stopwatch.switch("data")
        go_on(*args)

    def after(stop_profiler: Callable[[], None]) -> None:
        stop_profiler()
        if interrupted == "forward":  # `training_step` takes `dataloader_iter`; otherwise the transfer counts too
            stopwatch.switch(interrupted)

    loop = trainer.fit_loop.epoch_loop
    with (
        intercepted(loop, "on_run_start", before),  # the loader's workers start there
        intercepted(loop, "_on_before_fetch", before),
        intercepted(loop, "_on_after_fetch", after),
    ):
        yield


def pausing_for_validation(trainer: Trainer, stopwatch: Stopwatch) -> AbstractContextManager[None]:
    """Around the whole loop, so that the order of the callbacks does not matter."""

    def paused(validate: Callable[[], Any]) -> Any:
        section = stopwatch.section
        stopwatch.switch(None)
        result = validate()
        stopwatch.switch(section)
        return result

    return intercepted(trainer.fit_loop.epoch_loop.val_loop, "run", paused)


@contextmanager
def timing_gathers(waits: list[Wait], stopwatch: Stopwatch, sampling: Callable[[], bool]) -> Iterator[None]:
    """The hooks stay on and mostly do nothing, since adding and removing them would recompile a compiled model."""

    def switch(old: str, new: str) -> None:
        if stopwatch.section == old and sampling():
            stopwatch.switch(new)

    start, end = ModuleHook(partial(switch, "forward", GATHER)), ModuleHook(partial(switch, GATHER, "forward"))
    with ExitStack() as hooks:
        for wait in waits:
            hooks.callback(wait.first.register_forward_pre_hook(start, prepend=True).remove)
            register = wait.last.register_forward_hook if wait.includes_call else wait.last.register_forward_pre_hook
            hooks.callback(register(end).remove)
        yield
