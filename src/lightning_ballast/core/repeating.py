"""Runs captured batches again, inside the job, and leaves no trace of that."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ballast.core.capabilities import Reruns
from lightning_ballast.core.captures import Capture, Randomness, copied, tensors_in
from lightning_ballast.core.feature import Run
from lightning_ballast.core.generators import putting_generators_back
from lightning_ballast.core.held_generators import HeldGenerators
from lightning_ballast.core.lockstep import Lockstep
from lightning_ballast.graphs import nodes_behind
from lightning_ballast.patching import set_requires_grad
from lightning_ballast.shardwise.copies import Copies
from lightning_ballast.state import Rewindable, Weights
from lightning_ballast.state.attributes import Attributes, globals_named_by
from lightning_ballast.strategy.fingerprints import Fingerprints
from lightning_ballast.strategy.patches import around_every_backward
from lightning_ballast.strategy.shard import is_plain
from lightning_ballast.strategy.versions.of_torch import without_accumulation_hooks

_MOST_BYTES = 1 << 30
"""The smallest tensors are copied to the host up to this sum, and the larger ones only if they are known to change."""


class Repeater:
    """Takes captured batches through `training_step` again. All ranks use it together, between two steps.

    with repeater.keeping_weights(), repeater.leaving_no_trace():
        losses = repeater.run(capture, 1.0)
    """

    def __init__(self, run: Run) -> None:
        adapter = self._adapter = run.adapter
        self._host, self.reruns = run.host, run.use(Reruns)
        self.randomness = Randomness(run.host.module, adapter.group.device)
        self._lockstep = Lockstep(adapter.group)
        frozen = (shard for shard in adapter.weights.values() if not shard.trainable)
        self._frozen_at_first = Fingerprints.sampling(frozen)

    def keeping_weights(self) -> AbstractContextManager[None]:
        """Puts back the weights that `training_step` itself writes to inside the block, such as a teacher's."""
        shards = self._adapter.weights
        written = {name for name in self._frozen_at_first.changed() if not shards[name].trainable}
        dense = {name for name, shard in shards.items() if is_plain(shard.read())}
        return self._keeping(Weights(self._adapter, dense), written)

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Puts back all else that the block's runs change, in the model, the generators and the engine."""
        module = self._adapter.module
        groups = [group for optimizer in self._host.optimizers for group in optimizer.param_groups]
        parameters = (*module.parameters(), *(parameter for group in groups for parameter in group["params"]))
        held = HeldGenerators({"module": module})
        with ExitStack() as blocks:
            blocks.enter_context(putting_generators_back(self._adapter.group.device))
            blocks.callback(held.restore, held.states())
            # A call that raises between `toggle_optimizer` and its undoing would leave parameters frozen.
            blocks.callback(_set_flags, [(parameter, parameter.requires_grad) for parameter in parameters])
            variables = globals_named_by(type(module))
            for namespace, name in variables:
                blocks.callback(namespace.__setitem__, name, namespace[name])
            blocks.enter_context(self._keeping(attributes := Attributes(module, groups, variables)))
            for container, key in attributes.irreversible:
                container[key] = _Held(key, container[key])
            blocks.enter_context(self._adapter.rerunning())
            blocks.enter_context(self._lockstep.kept())
            yield

    def factor_for(self, batches: int) -> float:
        """What a loss is multiplied by in a step of so many batches. It keeps 16-bit gradients in their range."""
        return (self._adapter.loss_scale() or 1) / batches

    def run(self, capture: Capture, factor: float, see_gradient: Callable[[Any], None] = lambda _: None) -> list[float]:
        """Runs one batch, and returns the loss of each backward. No gradient stays on a parameter."""

        def differentiate(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            with nullcontext(loss) if capture.weight is None else capture.weight.weighted(loss) as weighted:
                (weighted * factor).backward(*args, **kwargs)

        return self._run(capture, differentiate, see_gradient)

    def forward(self, capture: Capture) -> list[float]:
        """Gives the same losses as `run`, with no backward."""
        return self._run(capture, lambda *_, **__: None, lambda _: None)

    def _run(
        self, capture: Capture, differentiate: Callable[..., None], see_gradient: Callable[[Any], None]
    ) -> list[float]:
        losses, weight = [], capture.weight

        def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            value = loss.detach().float().sum()
            losses.append((value if weight is None else weight.counted(value)).item())
            self._lockstep.meet("backward")
            differentiate(loss, *args, **kwargs)

        self.randomness.set_state(capture.randomness)
        # Even a forward needs gradients: a penalty may take one, and compiled code would be compiled again without.
        with torch.enable_grad(), around_every_backward(partial(self._taking_gradients, see_gradient)):
            output = self.reruns.training_step(copied(capture.arguments), capture.counters, backward)
            if (loss := self.reruns.loss_of(output)) is not None:
                backward(loss)
        self._lockstep.meet("end")
        return losses

    def _taking_gradients(
        self, see: Callable[[Any], None], backward: Callable[..., None], roots: Any, *args: Any, **kwargs: Any
    ) -> None:
        drops = not self._adapter.takes_every_gradient

        def take(gradients: tuple[Tensor | None]) -> tuple[None] | None:
            see(gradients)
            return (None,) if drops else None

        with ExitStack() as hooks:
            for node in {node for root in tensors_in(roots) for node in nodes_behind(root)}:
                if isinstance(getattr(node, "variable", None), nn.Parameter):
                    hooks.enter_context(node.register_prehook(take))
                    if drops:
                        hooks.enter_context(without_accumulation_hooks(node.variable))
            backward(roots, *args, **kwargs)

    @contextmanager
    def _keeping(self, state: Rewindable, at_any_size: Collection[str] = ()) -> Iterator[None]:
        mark, chosen, size = state.mark(), {}, 0
        for name, tensor in sorted(state.large_tensors().items(), key=lambda each: each[1].nbytes):
            size += tensor.nbytes
            if name in at_any_size or size <= _MOST_BYTES:
                chosen[name] = tensor
        copies, fingerprints = Copies(chosen), Fingerprints(chosen.copy, on_host=True)
        try:
            yield
        finally:
            state.rewind(mark)
            with self._adapter.edit_weights():
                # A write to a tensor that maps a read-only file would kill the process.
                now = state.large_tensors()
                copies.put_back({name: now[name] for name in fingerprints.changed(now)})


def _set_flags(flags: list[tuple[Tensor, bool]]) -> None:
    for parameter, flag in flags:
        if parameter.requires_grad != flag:
            set_requires_grad(parameter, flag)


class _Held:
    """Stands in for an iterator or an environment, and fails before that moves on, since it could not be put back."""

    def __init__(self, name: Any, original: Any) -> None:
        self._name, self._original = name, original

    def __iter__(self) -> "_Held":
        return self

    def __next__(self) -> Any:
        raise RuntimeError(f"it draws from the iterator `{self._name}`, and the run would miss that item")

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("step", "reset")):
            raise RuntimeError(f"it acts in the environment `{self._name}`, and that cannot be undone")
        return getattr(self._original, name)
