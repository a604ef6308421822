"""Runs this rank's batches of a bad step again, inside the job, and leaves no trace of that."""

import io
import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ballast.callbacks.blackbox.capture import Capture, Randomness, copied
from lightning_ballast.callbacks.blackbox.tracing import Origin, Trace, is_bad
from lightning_ballast.core import Reruns, Run, generators
from lightning_ballast.graphs import has_compiled_code
from lightning_ballast.patching import set_requires_grad
from lightning_ballast.shardwise.copies import Copies
from lightning_ballast.strategy import Adapter
from lightning_ballast.strategy.fingerprints import Fingerprints
from lightning_ballast.strategy.shard import is_plain, local_values

_MOST_BYTES = 1 << 30
"""The smallest tensors are copied to the host up to this sum, and the larger ones only if they are known to change."""
_DEPTH, _MOST_MEMBERS = 4, 10_000
_CONTAINERS = (dict, list, set, deque)
_VALUES = (int, float, str, bytes, tuple, type(None), np.generic, torch.device, torch.dtype)
_SIMPLE = (*_CONTAINERS, *_VALUES, *generators.GENERATORS, Tensor, np.ndarray)
_MODULES_OWN = vars(nn.Module()).keys() - {"_buffers"}
_TOLERANCE = 0.02
"""Kernels that add in any order, and 16-bit rounding, move a loss by less than this share. A fault moves it by more."""


@dataclass(frozen=True)
class BatchResult:
    """What the second run of one batch gave on one rank."""

    has_the_same_loss: bool
    norm: float
    """Of the gradients of this batch alone."""
    origin: Origin | None


@dataclass(frozen=True)
class RankResult:
    """What the second run of a step gave on one rank."""

    batches: Sequence[BatchResult] = ()
    writes_weights: bool = False
    """Whether `training_step` changes some weights itself, so that the second call met others than the first."""
    error: str = ""


class StepRepeater:
    """Runs captured batches through the forward and the backward, and puts back all that this changes."""

    def __init__(self, run: Run, randomness: Randomness) -> None:
        adapter = self._adapter = run.adapter
        self._host, self._reruns, self._randomness = run.host, run.use(Reruns), randomness
        frozen = (shard for shard in adapter.weights.values() if not shard.trainable)
        self._frozen_at_first = Fingerprints.sampling(frozen)

    def repeat(self, captures: Sequence[Capture]) -> RankResult:
        """Runs the batches again. Call it on all ranks.

        Compiled code draws other random numbers than eager code, and hides its modules, so it takes a pass of each
        kind.
        """
        try:
            if not has_compiled_code():
                return self._pass_over(captures, with_hooks=True)
            compiled = self._pass_over(captures, with_hooks=False)
            with torch.compiler.set_stance("force_eager"):
                eager = self._pass_over(captures, with_hooks=True)
        except Exception as error:  # The user's code may not bear a second call, and the run must go on.
            return RankResult(error=f"{type(error).__name__}: {error}".splitlines()[0].rstrip("."))
        pairs = zip(compiled.batches, eager.batches, strict=True)
        return replace(compiled, batches=[replace(first, origin=second.origin) for first, second in pairs])

    def _pass_over(self, captures: Sequence[Capture], *, with_hooks: bool) -> RankResult:
        adapter = self._adapter
        written = {name for name in self._frozen_at_first.changed() if not adapter.weights[name].trainable}
        with ExitStack() as blocks:
            blocks.callback(self._randomness.set_state, self._randomness.state())
            blocks.enter_context(_preserving(adapter, self._host.optimizers, written))
            weights = Fingerprints.sampling(adapter.weights.values())
            with adapter.rerunning():
                # The divisor keeps 16-bit gradients within the range that they had.
                factor = (adapter.loss_scale() or 1) / len(captures)
                batches = [self._run(capture, factor, with_hooks=with_hooks) for capture in captures]
            return RankResult(batches, writes_weights=bool(weights.changed()))

    def _run(self, capture: Capture, factor: float, *, with_hooks: bool) -> BatchResult:
        adapter, reruns, losses = self._adapter, self._reruns, []

        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            losses.append(loss.detach().float().sum().item())
            (loss * factor).backward(*args, **kwargs)

        self._randomness.set_state(capture.randomness)
        trace = Trace(adapter.module if with_hooks else None, drops_gradients=not adapter.takes_every_gradient)
        with trace.hooked():
            output = reruns.training_step(copied(capture.arguments), capture.counters, backward)
            if (loss := reruns.loss_of(output)) is not None:
                backward(loss)
        earlier = [loss.item() for loss in capture.losses]
        is_same = len(earlier) == len(losses) and all(map(_is_same, earlier, losses))
        origin = trace.origin(batch_is_bad=is_bad(capture.arguments), loss_is_bad=not math.isfinite(sum(losses)))
        return BatchResult(is_same, math.sqrt(trace.squared_norm) / factor, origin)


def _is_same(first: float, second: float) -> bool:
    if math.isfinite(first) and math.isfinite(second):
        return math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=1e-6)
    return math.isfinite(first) == math.isfinite(second)


@contextmanager
def _preserving(adapter: Adapter, optimizers: Sequence[Optimizer], written_by_hand: Collection[str]) -> Iterator[None]:
    """Puts back what a second call of `training_step` writes: metrics, counters, buffers, and weights set by hand.

    Enter it on all ranks. Everything is restored in place, so that compiled code stays valid.
    """
    found = _ModelContents(adapter.module)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    found.containers += [(group, _members(group)) for group in groups]
    # A call that raises between `toggle_optimizer` and its undoing would leave parameters frozen.
    parameters = (*adapter.module.parameters(), *(parameter for group in groups for parameter in group["params"]))
    flags = [(parameter, parameter.requires_grad) for parameter in parameters]
    weights = {name: shard for name, shard in adapter.weights.items() if is_plain(shard.read())}

    def tensors() -> dict[str, Tensor]:
        others = {f"/{index}": tensor for index, tensor in enumerate(found.tensors)}
        return others | {name: shard.read() for name, shard in weights.items()}

    chosen, size = {}, 0
    for name, tensor in sorted(tensors().items(), key=lambda each: each[1].nbytes):
        size += tensor.nbytes
        if name in written_by_hand or size <= _MOST_BYTES:
            chosen[name] = tensor
    copies, fingerprints = Copies(chosen), Fingerprints(chosen.copy, on_host=True)
    try:
        _hold_iterators(adapter.module)
        yield
    finally:
        for container, members in found.containers:
            _refill(container, members)
        for generator, state in found.generators:
            generators.set_state_of(generator, state)
        with adapter.edit_weights():
            for parameter, flag in flags:
                if parameter.requires_grad != flag:
                    set_requires_grad(parameter, flag)
            # A write to a tensor that maps a read-only file would kill the process.
            now = tensors()
            copies.put_back({name: now[name] for name in fingerprints.changed(now)})


class _ModelContents:
    """The containers, the tensors and the generators that a model's attributes lead to."""

    def __init__(self, model: nn.Module) -> None:
        self.containers: list[tuple[Any, list[Any]]] = []
        self.tensors: list[Tensor] = []
        self.generators: list[tuple[Any, Any]] = []
        """Each with its state."""
        self._model, self._seen = model, {id(module) for module in model.modules()}
        for part in model.modules():
            self._visit_attributes(part)

    def _visit_attributes(self, part: nn.Module) -> None:
        self.containers.append((vars(part), _members(vars(part))))
        for name in vars(part).keys() - _MODULES_OWN:
            self._visit(vars(part)[name], _DEPTH)

    def _visit(self, value: Any, depth: int) -> None:
        if not depth or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            if _holds_values(local := local_values(value)):
                self.tensors.append(local)
        elif isinstance(value, np.ndarray):
            with suppress(TypeError, ValueError):  # torch has no view of objects or strings, or of a reversed array.
                self.tensors += [torch.from_numpy(value)] if value.flags.writeable else []
        elif isinstance(value, generators.GENERATORS):
            self.generators.append((value, generators.state_of(value)))
        elif isinstance(value, nn.Module):
            self._visit_hidden(value)
        elif isinstance(value, _CONTAINERS):
            self.containers.append((value, members := _members(value)))
            for member in members if len(members) <= _MOST_MEMBERS else ():
                self._visit(member, depth - 1)
        elif isinstance(value, tuple):
            for member in value[:_MOST_MEMBERS]:
                self._visit(member, depth - 1)
        elif _is_a_record(value):
            self._visit(vars(value), depth)

    def _visit_hidden(self, module: nn.Module) -> None:
        """Visits a metric or a teacher in a plain dict or list. A module around the model is the engine's."""
        if not any(part is self._model for part in module.modules()):
            self._visit_attributes(module)
            self.tensors += [each for each in module.parameters(recurse=False) if _holds_values(each.data)]
            for child in module.children():
                self._visit(child, _DEPTH)


class _HeldIterator:
    """Stands in for a module's iterator, and fails before an item is drawn, since that could not be put back."""

    def __init__(self, name: str, iterator: Iterator[Any]) -> None:
        self._name, self._iterator = name, iterator

    def __iter__(self) -> "_HeldIterator":
        return self

    def __next__(self) -> Any:
        raise RuntimeError(f"it draws from the iterator `{self._name}`, and the run would miss that item")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


def _hold_iterators(model: nn.Module) -> None:
    for part in model.modules():
        for name, value in vars(part).items():
            if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
                vars(part)[name] = _HeldIterator(name, value)


def _holds_values(tensor: Tensor) -> bool:
    """Whether it can be copied and written back. FSDP leaves views of weights behind whose memory it has freed."""
    is_ordinary = type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.is_inference() or tensor.is_meta)
    return is_ordinary and not tensor.is_nested and is_plain(tensor) and tensor.untyped_storage().size() > 0


def _is_a_record(value: Any) -> bool:
    """Whether it holds only plain values, as a running mean does. Any other may be an engine's or another thread's."""
    attributes = getattr(value, "__dict__", None)
    return type(attributes) is dict and not callable(value) and all(isinstance(v, _SIMPLE) for v in attributes.values())


def _members(container: Any) -> list[Any]:
    return [*container.keys(), *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, members: list[Any]) -> None:
    now = _members(container)
    if len(now) == len(members) and all(new is old for new, old in zip(now, members, strict=True)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(members, members[len(members) // 2 :], strict=False):
            container[key] = value
    elif isinstance(container, set):
        container.update(members)
    else:
        container.extend(members)
