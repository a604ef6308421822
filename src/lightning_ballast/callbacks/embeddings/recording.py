"""The hooks of `EmbeddingCache`. They are simple enough for `torch.compile` to trace."""

import copy
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from lightning_ballast.errors import ConfigurationError
from lightning_ballast.patching import ModuleHook
from lightning_ballast.strategy.hooks import around_forward
from lightning_ballast.strategy.versions.of_torch import writes_to_a_dict_subclass


class Embeddings(dict[str, Any]):
    """A copy of it, made with a copy of the model, is empty: tensors with a graph cannot be copied."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ChainMap, ()  # It names no class of Ballast's, and a later run can tell it from the user's own dict.


class RecordingHook:
    """A forward hook. A copy of it, made with a copy of the model, does nothing."""

    def __init__(
        self,
        cache: Embeddings,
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
        _keep_embedding(self.cache, self.name, map_tensors(self._copy, output), self.calls)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleHook().__reduce__()

    def _copy(self, value: Tensor) -> Tensor:
        """A copy, since the next layer may work in place."""
        tensor = value.detach() if self.detach else value
        return tensor.to("cpu", copy=True) if self.to_cpu else tensor.clone()


def map_tensors(change: Callable[[Tensor], Tensor], output: Any) -> Any:
    def change_leaf(value: Any) -> Any:
        if isinstance(value, Tensor):
            return change(value)
        if is_dataclass(value) and not isinstance(value, type):
            value = copy.copy(value)
            for field in fields(value):
                object.__setattr__(value, field.name, map_tensors(change, getattr(value, field.name)))
        return value

    return tree_map(change_leaf, output)


@writes_to_a_dict_subclass
def _keep_embedding(cache: Embeddings, name: str, value: Any, calls: str) -> None:
    cache[name] = [*cache.get(name, ()), value] if calls == "all" else value


def merging_into_forward(module: nn.Module, cache: Embeddings, keys: Collection[str]) -> AbstractContextManager[None]:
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
