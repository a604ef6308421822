"""DDP: its reducer knows the parameters that were trainable when it was built, and waits for a gradient of each."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from typing_extensions import override

from lightning_ballast import log, names
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.patching import intercepted
from lightning_ballast.strategy.adapter import Adapter
from lightning_ballast.strategy.adapters.ddp_buckets import BucketOrder
from lightning_ballast.strategy.model import Setup
from lightning_ballast.strategy.usage import Deadlock, Usage
from lightning_ballast.strategy.versions import require


class DDPAdapter(Adapter):
    def __init__(self, setup: Setup) -> None:
        # Only `wrapper` may hold it, since its buckets take as much of the device as the gradients do.
        super().__init__(replace(setup, wrapped=setup.module))
        module, group = setup.module, setup.group
        wrapper: Any = setup.wrapped
        require(wrapper, "parameters_to_ignore", "_comm_hooks", "_remove_autograd_hooks", "_sync_buffers", "reducer")
        require(wrapper.reducer, "_get_zeros_like_grad_buckets")
        self.wrapper = wrapper
        self._reduced: list[str] | None = None
        self._bucket_order: BucketOrder | None = None
        self._has_told_of_a_thaw = False
        self._trainable_at_first = {id(parameter) for parameter in module.parameters() if parameter.requires_grad}
        ignored = wrapper.parameters_to_ignore
        if trained := [name for name, p in module.named_parameters() if name in ignored and p.requires_grad]:
            raise UnsupportedError(
                f"DDP is told to ignore {names.listed(trained)}, so each rank may hold other values, and Ballast "
                "cannot tell what the whole model is. Let DDP reduce them, or shard them as DTensors."
            )
        if self._communicates_with(PostLocalSGDState):
            raise UnsupportedError(
                "With post-local SGD each rank has its own weights and gradients, so there is no one model to "
                "average or clip. Remove `ddp_comm_state=PostLocalSGDState(...)`, or Ballast's callbacks."
            )
        if wrapper.process_group.size() != group.size:
            raise UnsupportedError(
                f"DDP reduces over {wrapper.process_group.size()} of the {group.size} ranks, and Ballast cannot "
                "tell what the others hold. Remove `process_group`, or use ModelParallelStrategy."
            )

    def reduced(self) -> list[str]:
        """The parameters that the reducer waits for."""
        if self._reduced is None:
            held = self._trainable_at_first
            if not self.sparse():  # for which the reducer cannot list its buckets
                buckets = self.wrapper.reducer._get_zeros_like_grad_buckets()
                held = {id(parameter) for bucket in buckets for parameter in bucket.parameters()}
            self._reduced = [name for name, shard in self.weights.items() if id(shard.parameter) in held]
        return self._reduced

    def sparse(self) -> set[Tensor]:
        """The parameters for which the reducer expects sparse gradients."""
        tables = (part for part in self.module.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag))
        return {table.weight for table in tables if table.sparse}

    @override
    def check_training(self) -> None:
        _ = self._left_out  # Asking the reducer takes memory for all gradients, which is free now.

    @override
    def keep_reduction_order(self, saved: Sequence[str] = ()) -> None:
        if self.group.size > 2 and not self.sparse():  # Two numbers have the same sum in either order.
            self._bucket_order = self._bucket_order or BucketOrder()
            self._bucket_order.follow(self.wrapper, {name: self.parameters[name] for name in self.reduced()}, saved)

    @override
    def reduction_order(self) -> list[str]:
        return [] if self._bucket_order is None else self._bucket_order.names

    @override
    def finish_reduction(self) -> None:
        """Reduces the gradients of parameters that were thawed by hand, which would let the replicas drift apart.

        A new reducer would overlap this with the backward, but would fail if a thawed parameter is never used.
        """
        if self._bucket_order is not None:
            self._bucket_order.after_backward()
        thawed = {name: parameter for name, parameter in self._left_out.items() if parameter.requires_grad}
        if not thawed or not self.wrapper.require_backward_grad_sync:
            return
        optimized = frozenset().union(*map(self.optimized, self.setup.optimizers()))
        thawed = {name: parameter for name, parameter in thawed.items() if name in optimized}
        somewhere = self.group.any([parameter.grad is not None for parameter in thawed.values()])
        thawed = {name: each for (name, each), flag in zip(thawed.items(), somewhere, strict=True) if flag}
        if not thawed:
            return
        if not self._has_told_of_a_thaw:
            self._has_told_of_a_thaw = True
            log.warning(
                f"{names.summarised(thawed, self.weights)} began to train after DDP had started, so DDP does not "
                "reduce those gradients. Ballast does it, after each backward. `LayerFreezer` would be faster."
            )
        sparse, pending = self.sparse(), []
        for parameter in thawed.values():
            if parameter.grad is None:
                parameter.grad = _zeros(parameter, parameter in sparse)
            pending.append(dist.all_reduce(parameter.grad.div_(self.group.size), async_op=True))
        for work in pending:
            work.wait()

    @cached_property
    def _left_out(self) -> dict[str, Any]:
        """The parameters that the reducer does not know."""
        reduced = set(self.reduced())
        return {name: parameter for name, parameter in self.parameters.items() if name not in reduced}

    @override
    def check_thawing(self) -> None:
        if self._communicates_with(PowerSGDState):
            raise UnsupportedError(
                "PowerSGD keeps state for each of DDP's buckets, and those change when a layer freezes or thaws. "
                "Freeze for the whole run, or remove `ddp_comm_state=PowerSGDState(...)`."
            )

    @override
    def set_trainable(self, flags: Mapping[str, bool]) -> None:
        super().set_trainable(flags)
        trainable = [name for name, shard in self.weights.items() if shard.trainable]
        if trainable == self.reduced():
            return
        hooks = list(self.wrapper._comm_hooks)
        self.wrapper._remove_autograd_hooks()
        # Lightning builds the wrapper on a new stream, where it broadcasts the weights. That stream does not wait
        # for the last optimizer step, and the next forward does not wait for that stream.
        self.group.wait_for_device()
        self.wrapper = (self.setup.wrap_in_ddp_again or self._rebuild_in_place)()
        self.group.wait_for_device()
        self._reduced = trainable
        vars(self).pop("_left_out", None)
        for hook, state in () if self.wrapper._comm_hooks else hooks:  # These are the user's own.
            self.wrapper.register_comm_hook(state, hook)
        if self._bucket_order is not None:
            self.keep_reduction_order()

    def _rebuild_in_place(self) -> nn.Module:
        """Gives the wrapper a new reducer, as DDP's own unpickling does. A plain loop holds on to its wrapper."""
        self.wrapper.__setstate__({"_comm_hooks": [], "_static_graph_delay_allreduce_enqueued": False})
        return self.wrapper

    @override
    @contextmanager
    def rerunning(self) -> Iterator[None]:
        """The reducer ignores a backward whose forward has passed the wrapper by."""
        if self.wrapper.will_sync_module_buffers():
            self.wrapper._sync_buffers()
        past_the_wrapper = intercepted(self.wrapper, "forward", lambda _, *args, **kw: self.module(*args, **kw))
        with super().rerunning(), past_the_wrapper:
            yield

    @override
    def watch_usage(self) -> Usage:
        return _DDPUsage(self)

    @override
    def end_run(self) -> None:
        super().end_run()
        self.wrapper = None
        if self._bucket_order is not None:
            self._bucket_order.close()

    def _communicates_with(self, kind: type) -> bool:
        configured = self.setup.ddp_comm_state
        return any(isinstance(state, kind) for state in (configured, *(s for _, s in self.wrapper._comm_hooks)))


class _DDPUsage(Usage):
    """Feeds zeros for unused parameters. They release a rank that reached every one, and blocks inside backward."""

    def __init__(self, adapter: DDPAdapter) -> None:
        super().__init__(adapter)
        self._adapter = adapter
        self._static_graphs: dict[nn.Module, list[set[str]]] = {}

    @override
    def before_backward(self, loss: Tensor) -> Deadlock | None:
        super().before_backward(loss)
        wrapper = self._adapter.wrapper
        is_static = wrapper.static_graph and wrapper.require_backward_grad_sync
        return self._change_of_graph(self._predict(loss)) if is_static else None

    @override
    def stop_watching(self) -> bool:
        super().stop_watching()
        return self._waits_for_all

    @override
    def after_backward(self, *, fill: bool) -> Deadlock | None:
        wrapper = self._adapter.wrapper
        if not wrapper.require_backward_grad_sync or not self._waits_for_all:
            return None
        reached, reduced = set(self._in_this_backward), self._adapter.reduced()
        missing = {name: self._adapter.parameters[name] for name in reduced if name not in reached}
        without_gradient = {name for name, parameter in missing.items() if parameter.grad is None}
        self._feed_zeros(missing)
        # As in a plain loop, what no rank has a gradient for gets no step, and so no weight decay.
        somewhere = self._adapter.group.any([name not in without_gradient for name in reduced])
        for name, has_gradient in zip(reduced, somewhere, strict=True):
            if not has_gradient:
                missing[name].grad = None
        if fill:
            return None
        used = self._by_rank(reached)
        everywhere = set.intersection(*used)
        if not (culprits := [name for name in reduced if name not in everywhere]):
            return None
        return Deadlock(
            culprits,
            used,
            exact=True,
            explanation="DDP waits for a gradient of each parameter on each rank, in every backward that it reduces, "
            "even if it is switched off for that one. Remove or freeze what is never used, or go on with "
            "`UnusedParameters(action='fill')` or `DDPStrategy(find_unused_parameters=True)`.",
        )

    @property
    def _waits_for_all(self) -> bool:
        return not (self._adapter.wrapper.find_unused_parameters or self._adapter.wrapper.static_graph)

    def _change_of_graph(self, local: set[str]) -> Deadlock | None:
        used = self._by_rank(local)
        first = self._static_graphs.setdefault(self._adapter.wrapper, used)
        changed = set.union(*(now ^ earlier for now, earlier in zip(used, first, strict=True)))
        explanation = "DDP was promised that each backward uses the same parameters. Remove `static_graph=True`."
        return Deadlock(sorted(changed), used, self._prediction_is_exact(), explanation) if changed else None

    def _feed_zeros(self, parameters: Mapping[str, Any]) -> None:
        if not parameters:
            return
        sparse = self._adapter.sparse()
        leaves = list(parameters.values())
        flags, reached = [leaf.requires_grad for leaf in leaves], set(self._reached)
        try:
            for leaf in leaves:
                leaf.requires_grad_(True)  # `toggle_optimizer` has switched off the other optimizers' parameters
            torch.autograd.backward(leaves, [_zeros(leaf, leaf in sparse) for leaf in leaves])
        finally:
            self._reached = reached
            for leaf, flag in zip(leaves, flags, strict=True):
                leaf.requires_grad_(flag)


def _zeros(like: Tensor, sparse: bool) -> Tensor:
    zeros = torch.zeros_like(like)
    return zeros.to_sparse(1) if sparse else zeros
