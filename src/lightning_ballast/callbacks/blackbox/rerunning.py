"""Runs this rank's batches of a bad step again, inside the job, and leaves no trace of that."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_ballast.callbacks.blackbox.capture import Capture, Randomness, copied
from lightning_ballast.callbacks.blackbox.preserving import preserving
from lightning_ballast.callbacks.blackbox.tracing import Origin, Trace, is_bad
from lightning_ballast.core import Reruns, Run
from lightning_ballast.graphs import has_compiled_code
from lightning_ballast.strategy.changes import Fingerprints

_TOLERANCE = 0.02
"""Kernels that add in any order, and 16-bit rounding, move a loss by less than this share. A fault moves it by more."""


@dataclass(frozen=True)
class Outcome:
    """Of one batch on one rank."""

    has_the_same_loss: bool
    norm: float
    """Of the gradients of this batch alone."""
    origin: Origin | None


@dataclass(frozen=True)
class Rerun:
    """Of one rank."""

    outcomes: Sequence[Outcome] = ()
    writes_weights: bool = False
    """Whether `training_step` changes some weights itself, so that the second call met others than the first."""
    error: str = ""


class Rerunner:
    def __init__(self, run: Run, randomness: Randomness) -> None:
        adapter = self._adapter = run.adapter
        self._host, self._reruns, self._randomness = run.host, run.use(Reruns), randomness
        frozen = (shard for shard in adapter.weights.values() if not shard.trainable)
        self._frozen_at_first = Fingerprints.sampling(frozen)

    def rerun(self, captures: Sequence[Capture]) -> Rerun:
        """Call it on all ranks. Compiled code draws other random numbers than eager code, and hides its modules."""
        try:
            if not has_compiled_code():
                return self._pass_over(captures, with_hooks=True)
            compiled = self._pass_over(captures, with_hooks=False)
            with torch.compiler.set_stance("force_eager"):
                eager = self._pass_over(captures, with_hooks=True)
        except Exception as error:  # The user's code may not bear a second call, and the run must go on.
            return Rerun(error=f"{type(error).__name__}: {error}".splitlines()[0].rstrip("."))
        pairs = zip(compiled.outcomes, eager.outcomes, strict=True)
        return replace(compiled, outcomes=[replace(first, origin=second.origin) for first, second in pairs])

    def _pass_over(self, captures: Sequence[Capture], *, with_hooks: bool) -> Rerun:
        adapter = self._adapter
        written = {name for name in self._frozen_at_first.changed() if not adapter.weights[name].trainable}
        with ExitStack() as blocks:
            blocks.callback(self._randomness.set_state, self._randomness.state())
            blocks.enter_context(preserving(adapter, self._host.optimizers, written))
            weights = Fingerprints.sampling(adapter.weights.values())
            with adapter.rerunning():
                # The divisor keeps 16-bit gradients within the range that they had.
                factor = (adapter.loss_scale() or 1) / len(captures)
                outcomes = [self._run(capture, factor, with_hooks=with_hooks) for capture in captures]
            return Rerun(outcomes, writes_weights=bool(weights.changed()))

    def _run(self, capture: Capture, factor: float, *, with_hooks: bool) -> Outcome:
        adapter, reruns, losses = self._adapter, self._reruns, []

        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            losses.append(loss.detach().float().sum().item())
            (loss * factor).backward(*args, **kwargs)

        self._randomness.set_state(capture.randomness)
        trace = Trace(adapter.module if with_hooks else None, drops_gradients=not adapter.takes_every_gradient)
        with trace.following():
            output = reruns.training_step(copied(capture.arguments), capture.counters, backward)
            if (loss := reruns.loss_of(output)) is not None:
                backward(loss)
        earlier = [loss.item() for loss in capture.losses]
        is_same = len(earlier) == len(losses) and all(map(_is_same, earlier, losses))
        origin = trace.origin(batch_is_bad=is_bad(capture.arguments), loss_is_bad=not math.isfinite(sum(losses)))
        return Outcome(is_same, math.sqrt(trace.squared_norm) / factor, origin)


def _is_same(first: float, second: float) -> bool:
    if math.isfinite(first) and math.isfinite(second):
        return math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=1e-6)
    return math.isfinite(first) == math.isfinite(second)
