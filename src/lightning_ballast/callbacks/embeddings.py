"""Keeps the outputs of named submodules, for probes and auxiliary losses."""

import copy
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_iter, tree_map, tree_map_only
from typing_extensions import override

from lightning_ballast import arguments, names
from lightning_ballast.core import Batch, Batches, Event, Phases, Run
from lightning_ballast.errors import ConfigurationError, UnsupportedError
from lightning_ballast.graphs import forget_compiled_code, inside_custom_function
from lightning_ballast.hosts import LightningHooks
from lightning_ballast.patching import ModuleHook
from lightning_ballast.strategy import Adapter, Unit, gather_batch
from lightning_ballast.strategy.patches import around_forward
from lightning_ballast.strategy.versions.of_torch import writes_to_a_dict_subclass


class EmbeddingCache(LightningHooks):
    """During a run, `pl_module.embedding_cache[name]` is what that submodule returned in this batch.

    Tensors are copied, also inside tuples, lists, dicts and dataclasses, so a later layer may work in place. Any other
    object is kept without a copy. Several of these callbacks share the one cache. Compiled code ignores a hook that is
    added later, so each call of the Trainer makes `torch.compile` trace again.

    Args:
        module_names: Names or glob patterns of submodules.
        add_to_forward_output: If the module's `forward` returns a dict, add the values of that call to it. A clash of
            keys is an error. Other outputs, and those of `training_step`, pass untouched.
        detach: Keep the values without their gradients.
        to_cpu: Keep them in host memory.
        calls: For a module that is called several times in a batch: the "last" value, the "first", or a list of "all".

    Raises:
        UnsupportedError: A loss needs the gradient of a value from inside a reentrant checkpoint.
    """

    needs = (Batches,)

    def __init__(
        self,
        module_names: str | Sequence[str],
        add_to_forward_output: bool = True,
        *,
        detach: bool = False,
        to_cpu: bool = False,
        calls: Literal["last", "first", "all"] = "last",
    ) -> None:
        self.module_names = arguments.patterns("module_names", module_names)
        if not self.module_names:
            raise ConfigurationError("`module_names` is empty. Name a submodule, or remove the callback.")
        self.add_to_forward_output = arguments.flag("add_to_forward_output", add_to_forward_output)
        self.detach, self.to_cpu = arguments.flag("detach", detach), arguments.flag("to_cpu", to_cpu)
        self.calls = arguments.choice("calls", calls, ("last", "first", "all"))

    @property
    @override
    def state_key(self) -> str:
        return f"ballast.EmbeddingCache{list(self.module_names)}"  # Lightning wants those of one class to differ

    def gather(self, name: str) -> Any:
        """Joins the ranks' values of the module `name` along their first dimension. Call it on all ranks.

        Their sizes there may differ. If each rank computes its loss from the result, the gradients are those of one
        process on the global batch.

        Returns:
            The value of the global batch, through which gradients flow back.

        Raises:
            ConfigurationError: No run is under way, or that module has not run on every rank in this batch.
        """
        if self._run is None:
            raise ConfigurationError("`gather` works only during a run. Call it in a step, or in a batch's hook.")
        host, cache = self._run.host, self._run.prepared[self].cache
        if host.group.any([name not in cache])[0]:
            raise ConfigurationError(f"{name!r} has not run on every rank in this batch. This one has {list(cache)}.")
        return tree_map_only(Tensor, partial(gather_batch, share=host.data_share[0], group=host.group), cache[name])

    @override
    def prepare(self, run: Run) -> "_Caching":
        return _Caching(self, run)

    @override
    def start(self, run: Run) -> Phases:
        run.prepared[self].add_hooks(run.adapter)
        return run.prepared[self]

    @override
    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        """Empties the cache. A step that takes `dataloader_iter` has no transfer of a batch, which would do that."""
        if self._run is not None:
            self._run.prepared[self].cache.clear()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start


class _Embeddings(dict[str, Any]):
    """The dict that the module holds as `embedding_cache`.

    A copy of it, made with a copy of the model, is empty: tensors with a graph cannot be copied.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return ChainMap, ()  # It names no class of Ballast's, and a later run can tell it from the user's own dict.


class _Caching(Phases):
    """Keeps the cache and its hooks for one run.

    It begins before the run starts, and follows the transfer of batches, since the Tuner calls no callback.
    """

    def __init__(self, owner: EmbeddingCache, run: Run) -> None:
        host = run.host
        self._owner, self._run, self._host = owner, run, host
        if isinstance(left := vars(host.module).get("embedding_cache"), ChainMap) and not left:
            del host.module.embedding_cache  # The module is a copy that was made during a run.
        if not isinstance(getattr(host.module, "embedding_cache", _Embeddings()), _Embeddings):
            raise ConfigurationError("The module has an attribute `embedding_cache` of its own. Rename that.")
        self.cache = vars(host.module).setdefault("embedding_cache", _Embeddings())  # All instances share it.
        self.keys: list[str] = []
        run.cleanup.callback(vars(host.module).pop, "embedding_cache", None)
        run.cleanup.callback(self.cache.clear)
        run.subscribe(Event.TRANSFER, self._at_new_batch)
        run.subscribe(Event.BACKWARD, self._keeping_values)
        run.subscribe(Event.TRAINING_STEP, self._at_training_step)
        self._has_run_the_step = False

    @override
    def before_forward(self, batch: Batch) -> None:
        self.cache.clear()
        self._has_run_the_step = False

    def add_hooks(self, adapter: Adapter) -> None:
        """Hooks the named modules, once the model is built and wrapped. A second call does nothing."""
        if self.keys:
            return
        modules: dict[str, nn.Module] = {}
        for path, module in names.named_modules(adapter.module):
            if path:
                modules.setdefault(path, module)  # a wrapper comes before what it wraps
        callable_ones = {
            path
            for path, module in modules.items()
            if type(module).forward is not nn.Module.forward or "forward" in vars(module)
        }
        keys: dict[str, None] = {}
        for pattern in self._owner.module_names:
            matches = names.matching(pattern, modules, argument="module_names")
            if callable_ones.isdisjoint(matches):
                raise ConfigurationError(
                    f"{pattern!r} is a container, which is never called. Name its items: '{pattern}.0'."
                )
            keys |= dict.fromkeys(path for path in matches if path in callable_ones)
        others = (other for other in self._run.prepared.values() if isinstance(other, _Caching))
        if twice := [key for other in others for key in other.keys if key in keys]:
            raise ConfigurationError(f"Two EmbeddingCache callbacks name {names.listed(twice)}. Leave it to one.")
        self.keys = list(keys)
        forget_compiled_code()
        owner, units = self._owner, adapter.units()
        for key in keys:
            gather_for_backward = partial(_gather_for_backward, _units_around(modules[key], units))
            is_training = partial(getattr, self._run.use(Batches), "are_for_training")
            lost = _LostGradientCheck(
                self.cache, key, modules[key], keeps_all=owner.calls == "all", is_training=is_training
            )
            recorder = _RecordingHook(
                self.cache, key, owner.calls, owner.detach, owner.to_cpu, gather_for_backward, lost.note_recomputation
            )
            self._run.cleanup.callback(modules[key].register_forward_hook(recorder).remove)
            if self._host.trains and not owner.detach:
                self._add_hooks_of(lost, [each for path, each in modules.items() if f"{key}.".startswith(f"{path}.")])
        if owner.add_to_forward_output:
            self._run.cleanup.enter_context(_merging_into_forward(adapter.module, self.cache, self.keys))

    def _add_hooks_of(self, lost: "_LostGradientCheck", on_the_way: list[nn.Module]) -> None:
        for module in (self._host.module, *on_the_way):
            self._run.cleanup.callback(module.register_forward_pre_hook(ModuleHook(lost.enter)).remove)
            self._run.cleanup.callback(module.register_forward_hook(ModuleHook(lost.leave)).remove)

    def _at_new_batch(self, to_device: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.keys:
            self.add_hooks(self._run.host.make_adapter())
        self.cache.clear()
        return to_device(*args, **kwargs)

    def _at_training_step(self, training_step: Callable[..., Any], *args: Any) -> Any:
        """Drops the values of an earlier call, which have lost their graph. L-BFGS and `BlackBox` call it again."""
        if self._has_run_the_step:
            self.cache.clear()
        self._has_run_the_step = True
        return training_step(*args)

    def _keeping_values(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Keeps a backward from changing the cache: a compiled hook cannot tell that a checkpoint recomputes."""
        values = dict(self.cache)
        try:
            return backward(*args, **kwargs)
        finally:
            self.cache.update(values)


class _RecordingHook:
    """The forward hook that puts a module's output into the cache.

    It is simple enough for `torch.compile` to trace. A copy of it, made with a copy of the model, does nothing.
    """

    def __init__(
        self,
        cache: _Embeddings,
        name: str,
        calls: str,
        detach: bool,
        to_cpu: bool,
        gather_for_backward: Callable[[Any], None],
        note_recomputation: Callable[[Any], None],
    ) -> None:
        self.cache, self.name, self.calls, self.detach, self.to_cpu = cache, name, calls, detach, to_cpu
        self.gather_for_backward, self.note_recomputation = gather_for_backward, note_recomputation

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        is_eager = not torch.compiler.is_compiling()
        if is_eager and torch._C._current_graph_task_id() != -1:  # a checkpoint computes it again, during a backward
            self.note_recomputation(output)
            return
        if self.calls == "first" and self.name in self.cache:
            return
        if is_eager and not self.detach and torch.is_grad_enabled():
            self.gather_for_backward(output)
        _keep_embedding(self.cache, self.name, _map_tensors(self._copy, output), self.calls)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleHook().__reduce__()

    def _copy(self, value: Tensor) -> Tensor:
        """Returns a copy, since the next layer may work in place."""
        tensor = value.detach() if self.detach else value
        return tensor.to("cpu", copy=True) if self.to_cpu else tensor.clone()


class _LostGradientCheck:
    """Refuses a backward that reaches a value which was cached inside a reentrant checkpoint.

    Such a checkpoint builds no graph in its forward, so the value can pass on no gradient. That is an error if
    something that trains would have got one. `enter` and `leave` are hooks of the module and of each one around it,
    since the inner ones may be compiled.
    """

    def __init__(
        self, cache: _Embeddings, name: str, module: nn.Module, *, keeps_all: bool, is_training: Callable[[], bool]
    ) -> None:
        self._cache, self._name, self._module = cache, name, module
        self._keeps_all, self._is_training = keeps_all, is_training
        self._is_grad_enabled_outside = True
        """Inside the checkpoint, autograd is off whether or not the user has switched it off, as for a teacher."""
        self._earlier: Any = None
        """What the cache held when a checkpointed call began."""
        self._was_reached = self._depends_on_training = False

    def enter(self) -> None:
        if inside_custom_function():
            self._earlier = self._cache.get(self._name)
        else:
            self._is_grad_enabled_outside = torch.is_grad_enabled()

    def leave(self) -> None:
        if not inside_custom_function():
            self._is_grad_enabled_outside, self._earlier = True, None
            return
        value = self._cache.get(self._name)
        if value is None or value is self._earlier or not (self._is_grad_enabled_outside and self._is_training()):
            return
        self._was_reached = False
        self._depends_on_training = any(parameter.requires_grad for parameter in self._module.parameters())
        if self._keeps_all:
            count = len(self._earlier or ())
            value = value[:count] + _map_tensors(self._guarded, value[count:])
        else:
            value = _map_tensors(self._guarded, value)
        self._cache[self._name] = self._earlier = value

    def note_recomputation(self, output: Any) -> None:
        """Sees the output again, which only now shows whether a frozen module lies behind one that trains."""
        self._depends_on_training |= any(isinstance(each, Tensor) and each.requires_grad for each in tree_iter(output))
        self._check()

    def _guarded(self, value: Tensor) -> Tensor:
        """Returns the same values, with a hook that tells when a backward reaches them."""
        if not (value.is_floating_point() or value.is_complex()):
            return value
        with torch.enable_grad():
            leaf = value.detach().requires_grad_()
            leaf.register_hook(self._note_gradient)
            return leaf.clone()  # A leaf could not be changed in place.

    def _note_gradient(self, _: Tensor) -> None:
        self._was_reached = True
        self._check()

    def _check(self) -> None:
        if self._was_reached and self._depends_on_training:
            raise UnsupportedError(
                f"The loss uses the cached value of {self._name!r}, which runs inside a reentrant checkpoint, so no "
                "gradient could flow back from it. Pass `use_reentrant=False` to the checkpoint. If none is meant to, "
                "detach the value, or pass `detach=True` to EmbeddingCache."
            )


def _map_tensors(change: Callable[[Tensor], Tensor], output: Any) -> Any:
    def change_leaf(value: Any) -> Any:
        if isinstance(value, Tensor):
            return change(value)
        if is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in fields(value):
                object.__setattr__(value, field.name, _map_tensors(change, getattr(value, field.name)))
        return value

    return tree_map(change_leaf, output)


@writes_to_a_dict_subclass
def _keep_embedding(cache: _Embeddings, name: str, value: Any, calls: str) -> None:
    cache[name] = [*cache.get(name, ()), value] if calls == "all" else value


def _merging_into_forward(module: nn.Module, cache: _Embeddings, keys: Collection[str]) -> AbstractContextManager[None]:
    """Inside the block, a dict that `forward` returns also has the values that were cached in that call."""

    def forward(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        earlier = {key: cache[key] for key in keys if key in cache}
        output = inner(*args, **kwargs)
        if not isinstance(output, dict):
            return output
        return _merged(output, {key: cache[key] for key in keys if key in cache and cache[key] is not earlier.get(key)})

    return around_forward(module, forward)


def _merged(output: dict[Any, Any], values: Mapping[str, Any]) -> dict[Any, Any]:
    merged = dict(output) if type(output) is dict else copy.copy(output)
    for key, value in values.items():
        if key in output:
            raise ConfigurationError(
                f"`forward` returns the key {key!r}, which is also the name of a cached module. "
                "Rename the key, or pass `add_to_forward_output=False`."
            )
        merged[key] = value
    return merged


def _units_around(module: nn.Module, units: list[Unit]) -> list[Unit]:
    return [unit for unit in units if unit.outer is not module and module in unit.inner.modules()]


def _gather_for_backward(units: list[Unit], value: Any) -> None:
    """Makes the units gather their weights when a backward reaches the value.

    A cached value may reach the loss by a way that never passes the outputs of the units around it.
    """
    for unit in units:
        if unit.gather_for_backward is not None:
            unit.gather_for_backward(value)
