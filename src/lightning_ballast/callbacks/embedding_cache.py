"""Keeps the outputs of named submodules, for probes and auxiliary losses."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from typing_extensions import override

from lightning_ballast import arguments, names
from lightning_ballast.callbacks.base import BallastCallback
from lightning_ballast.callbacks.recording import Embeddings, Recorder, merging_into_forward
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.graphs import forget_compiled_code
from lightning_ballast.patching import intercepted
from lightning_ballast.strategy import Adapter, adapter_for, data_share, gather_batch, group_of


class EmbeddingCache(BallastCallback):
    """During a run, `pl_module.embedding_cache[name]` is what that submodule returned in this batch.

    Args:
        module_names: Names or glob patterns of submodules.
        add_to_forward_output: If the module's `forward` returns a dict, add the values to it.
        detach: Keep the values without their gradients.
        to_cpu: Keep them in host memory.
        calls: For a module that is called several times in a batch: the "last" value, the "first", or a list of "all".
    """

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
        self._cache = Embeddings()
        self._keys: list[str] = []
        self._hooks = ExitStack()

    @property
    @override
    def state_key(self) -> str:
        return f"ballast.EmbeddingCache{list(self.module_names)}"  # Lightning wants those of one class to differ

    def gather(self, name: str) -> Any:
        """The value of the global batch, joined along the first dimension, with its gradients. Call it on all ranks."""
        if self._coordinator is None:
            raise ConfigurationError("`gather` works only during a run. Call it in a step, or in a batch's hook.")
        group, (share, _) = group_of(self._trainer), data_share(self._trainer)
        if group.any([name not in self._cache])[0]:
            raise ConfigurationError(
                f"{name!r} has not run on every rank in this batch. This one has {list(self._cache)}."
            )
        return tree_map_only(Tensor, partial(gather_batch, share=share, group=group), self._cache[name])

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if not isinstance(getattr(pl_module, "embedding_cache", Embeddings()), Embeddings):
            raise ConfigurationError("The module has an attribute `embedding_cache` of its own. Rename that.")
        self._cache = vars(pl_module).setdefault("embedding_cache", Embeddings())  # all instances share it
        self._hooks.callback(vars(pl_module).pop, "embedding_cache", None)
        self._hooks.callback(self._cache.clear)
        # Beside the callback's hooks, since the Tuner runs with no callbacks.
        self._hooks.enter_context(intercepted(trainer.strategy, "batch_to_device", self._at_new_batch))
        self._hooks.enter_context(intercepted(trainer.strategy, "backward", self._keeping_values))

    @override
    def start_run(self, trainer: Trainer, adapter: Adapter) -> None:
        self._add_hooks(adapter)

    @override
    def start_batch(self) -> None:
        self._cache.clear()

    @override
    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self._cache.clear()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    @override
    def end_run(self, trainer: Trainer, *, failed: bool) -> None:
        self._hooks.close()
        self._keys = []

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_keys": [], "_hooks": ExitStack()}

    def _add_hooks(self, adapter: Adapter) -> None:
        """Once the model is built and wrapped."""
        if self._keys:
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
        for pattern in self.module_names:
            matches = names.matching(pattern, modules, argument="module_names")
            if callable_ones.isdisjoint(matches):
                raise ConfigurationError(
                    f"{pattern!r} is a container, which is never called. Name its items: '{pattern}.0'."
                )
            keys |= dict.fromkeys(path for path in matches if path in callable_ones)
        others = (other for other in self._running.participants if isinstance(other, EmbeddingCache))
        if twice := [key for other in others for key in other._keys if key in keys]:
            raise ConfigurationError(f"Two EmbeddingCache callbacks name {names.listed(twice)}. Leave it to one.")
        self._keys = list(keys)
        forget_compiled_code()
        for key in keys:
            recorder = Recorder(self._cache, key, self.calls, self.detach, self.to_cpu, adapter.side_exit(modules[key]))
            self._hooks.callback(modules[key].register_forward_hook(recorder).remove)
        if self.add_to_forward_output:
            self._hooks.enter_context(merging_into_forward(adapter.module, self._cache, self._keys))

    def _at_new_batch(self, to_device: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._keys:
            self._add_hooks(adapter_for(self._trainer))
        self._cache.clear()
        return to_device(*args, **kwargs)

    def _keeping_values(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A compiled hook cannot tell that a checkpoint is computing its module again."""
        values = dict(self._cache)
        try:
            return backward(*args, **kwargs)
        finally:
            self._cache.update(values)
