"""Evaluates inside the features' `evaluating` blocks, which lie between the start hooks and the end hooks.

Both kinds of hook then see the live weights, so that edits which undo each other, as those of a schedule-free optimizer
do, land on the same weights. A callback cannot arrange that, since the module's hooks come after the callbacks' at both
ends.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch.jit import ScriptModule

from lightning_ballast.core import Run
from lightning_ballast.patching import ModuleHook, intercepted

_LIBRARIES = ("lightning.", "pytorch_lightning.", "lightning_ballast.")


class Evaluations:
    def __init__(self, trainer: Trainer, run: Run, start_run: Callable[[], None]) -> None:
        self._trainer: Any = trainer
        self._run, self._start_run = run, start_run
        self._open = ExitStack()
        for loop, kind, hook in (
            (trainer.fit_loop.epoch_loop.val_loop, "evaluation", "on_validation_start"),
            (trainer.validate_loop, "evaluation", "on_validation_start"),
            (trainer.test_loop, "evaluation", "on_test_start"),
            (trainer.predict_loop, "predict", "on_predict_start"),
        ):
            run.cleanup.enter_context(intercepted(loop, f"_on_{kind}_start", partial(self._start, hook)))
            run.cleanup.enter_context(intercepted(loop, f"_on_{kind}_end", self._end))

    def close(self) -> None:
        self._open.close()

    def _start(self, hook: str, call_hooks: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        callbacks = self._trainer.callbacks
        if self._run.features[0] not in callbacks:  # The Tuner takes the callbacks out while it runs.
            call_hooks(*args, **kwargs)
            return
        self._start_run()
        if not any(_is_users(getattr(owner, hook)) for owner in (self._run.host.module, *callbacks)):
            call_hooks(*args, **kwargs)
            self._enter()
            return
        self._enter()
        # A hook that runs the model, as for the class embeddings of a zero-shot test, needs what will be evaluated.
        with ExitStack() as until_a_forward:
            for feature in self._run.features:
                if feature.evaluates_other_weights:
                    until_a_forward.enter_context(feature.showing_live_weights())
                    self._close_at_first_forward(until_a_forward)
            call_hooks(*args, **kwargs)

    def _close_at_first_forward(self, stack: ExitStack) -> None:
        for module in self._run.host.module.modules():
            if not isinstance(module, ScriptModule):  # It takes no hooks.
                stack.callback(module.register_forward_pre_hook(ModuleHook(stack.close), prepend=True).remove)

    def _enter(self) -> None:
        for feature in self._run.features:
            self._open.enter_context(feature.evaluating(self._run))

    def _end(self, call_hooks: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.close()
        call_hooks(*args, **kwargs)


def _is_users(hook: Any) -> bool:
    return not str(getattr(hook, "__module__", "")).startswith(_LIBRARIES)
