"""DeepSpeed hands its inner optimizer a gradient for everything, so steps are withheld through that one's hooks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast.patching import intercepted
from lightning_ballast.strategy.adapters.deepspeed.partial_step import Piece, partial_step
from lightning_ballast.strategy.model import ShardedModel
from lightning_ballast.strategy.optimizer_state import StateEntry
from lightning_ballast.strategy.updates import Updates
from lightning_ballast.strategy.versions import of_deepspeed, require

Windows = dict[Tensor, list[tuple[str, slice]]]
"""For each tensor that the inner optimizer steps: the parameters in it, in order, with their elements."""


class DeepSpeedUpdates(Updates):
    """Stage 0, where the inner optimizer has one tensor for each parameter."""

    _replicated = True

    def __init__(self, model: ShardedModel, engine: Any, windows: Callable[[], Windows]) -> None:
        super().__init__(model, tuple, lambda _: None)  # DeepSpeed has optimizers and a loss scaler of its own.
        self._engine, self._find_windows = engine, windows
        self._withheld = False
        self._hooks: ExitStack | None = None
        self._until_stepped = ExitStack()

    @override
    def begin(self, optimizer: Optimizer) -> None:
        super().begin(optimizer)
        if self.frozen or self._missed_steps:
            self._add_hooks()

    @override
    def withhold(self, optimizer: Optimizer) -> None:
        self._withheld = True  # until `finish`: the hooks fire once for each group
        self._add_hooks()

    @override
    def finish(self, optimizer: Optimizer, *, applied: bool) -> None:
        self._withheld = False
        super().finish(optimizer, applied=applied)

    @override
    def close(self) -> None:
        self._until_stepped.close()
        if self._hooks is not None:
            self._hooks.close()

    @cached_property
    def _windows(self) -> Windows:
        return self._find_windows()

    @override
    def _optimizers(self) -> list[Optimizer]:
        wrapper = self._engine.optimizer
        return [wrapper if wrapper is self._engine.basic_optimizer else wrapper.optimizer]

    @override
    def _state_entries(self) -> Iterator[StateEntry]:
        for inner in self._optimizers():
            for owner in self._windows:
                yield StateEntry(inner, owner, self._replicated)

    def _add_hooks(self) -> None:
        if self._hooks is None:
            self._hooks = ExitStack()
            self._hook_into_step(self._hooks)

    def _hook_into_step(self, hooks: ExitStack) -> None:
        for inner in self._optimizers():
            hooks.callback(inner.register_step_pre_hook(self._before_inner_step).remove)
            hooks.callback(inner.register_step_post_hook(lambda *_: self._until_stepped.close()).remove)

    def _before_inner_step(self, inner: Optimizer, *_: Any) -> None:
        for group in list(inner.param_groups):  # A partial step adds groups.
            for tensor in list(group["params"]):
                if self._withheld:
                    self._hide_gradient(tensor)
                elif tensor.grad is not None:
                    self._spare_frozen(inner, group, tensor)

    def _spare_frozen(self, inner: Optimizer, group: dict[str, Any], tensor: Tensor) -> None:
        if any(name in self.frozen for name, _ in self._windows.get(tensor, ())):
            self._hide_gradient(tensor)

    def _hide_gradient(self, tensor: Tensor) -> None:
        self._until_stepped.callback(setattr, tensor, "grad", tensor.grad)  # offload uses the buffer again
        tensor.grad = None


class _FlatUpdates(DeepSpeedUpdates):
    """ZeRO-1, 2 and 3, where frozen and trained parameters share a flat partition and its step count."""

    _replicated = False

    @override
    def _spare_frozen(self, inner: Optimizer, group: dict[str, Any], tensor: Tensor) -> None:
        pieces = [
            Piece(window, name in self.frozen, self._missed_steps[name], name in self._unstepped)
            for name, window in self._windows[tensor]
        ]
        if any(piece.frozen or piece.missed_steps for piece in pieces):
            self._until_stepped.enter_context(partial_step(inner, group, tensor, pieces))


class Zero12Updates(_FlatUpdates):
    @override
    def load_step_history(self, history: Mapping[str, Any]) -> None:
        super().load_step_history(history)
        self._relink()

    @override
    def finish(self, optimizer: Optimizer, *, applied: bool) -> None:
        if self._unstepped and self._hooks is not None:
            self._relink()
        super().finish(optimizer, applied=applied)

    def _relink(self) -> None:
        """`safe_get_full_optimizer_state` reads through links that DeepSpeed makes once, at its first step."""
        self._engine.optimizer._hp_optimizer_states_linked = False


class BF16Updates(Zero12Updates):
    @override
    def withhold(self, optimizer: Optimizer) -> None:
        super().withhold(optimizer)
        of_deepspeed.prepare_for_a_withheld_step(self._engine.optimizer)


class Zero3Updates(_FlatUpdates):
    def __init__(self, model: ShardedModel, engine: Any, windows: Callable[[], Windows]) -> None:
        super().__init__(model, engine, windows)
        wrapper = engine.optimizer
        self._shortcut = of_deepspeed.copy_back_shortcut(wrapper)
        self._offloads_partly = wrapper.offload_optimizer and wrapper.partial_offload != 1
        if self._offloads_partly:
            require(wrapper, "backup_optimizer")

    @override
    def _optimizers(self) -> list[Optimizer]:
        """With partial offload, a second optimizer steps what stays on the GPU."""
        wrapper = self._engine.optimizer
        return [wrapper.optimizer, wrapper.backup_optimizer] if self._offloads_partly else [wrapper.optimizer]

    @override
    def _hook_into_step(self, hooks: ExitStack) -> None:
        super()._hook_into_step(hooks)
        if self._shortcut is not None:
            hooks.enter_context(intercepted(self._engine.optimizer, self._shortcut, self._in_a_whole_step))

    def _in_a_whole_step(self, can_copy_back: Callable[[int], bool], sub_group: int) -> bool:
        """The shortcut writes the 16-bit weights by their offsets in the one tensor that it expects to be stepped."""
        return not (self.frozen or self._missed_steps or self._withheld) and can_copy_back(sub_group)
