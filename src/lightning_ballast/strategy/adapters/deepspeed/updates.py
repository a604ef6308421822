"""DeepSpeed hands its inner optimizer a gradient for everything, so steps are withheld through that one's hooks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_ballast.patching import intercepted
from lightning_ballast.strategy.adapters.deepspeed.partial_step import Piece, partial_step
from lightning_ballast.strategy.optimizer_state import StateEntry
from lightning_ballast.strategy.updates import Updates

if TYPE_CHECKING:
    from lightning_ballast.strategy.interface import Adapter

Windows = dict[Tensor, list[tuple[str, slice]]]
"""For each tensor that the inner optimizer steps: the parameters in it, in order, with their elements."""


class DeepSpeedUpdates(Updates):
    """Stage 0, where the inner optimizer has one tensor for each parameter."""

    _replicated = True

    def __init__(self, adapter: "Adapter", engine: Any, windows: Callable[[], Windows]) -> None:
        super().__init__(adapter)
        self._engine, self._find_windows = engine, windows
        self._withheld = False
        self._hooks: ExitStack | None = None
        self._until_stepped = ExitStack()

    @override
    def load_notes(self, notes: Mapping[str, Any]) -> None:
        super().load_notes(notes)
        self._relink()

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
        if self._unstepped and self._hooks is not None:
            self._relink()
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
        if wrapper is self._engine.basic_optimizer:
            return [wrapper]
        # With partial offload, ZeRO-3 steps what stays on the GPU with a second optimizer.
        return [inner for inner in (wrapper.optimizer, getattr(wrapper, "backup_optimizer", None)) if inner is not None]

    @override
    def _state_entries(self) -> Iterator[StateEntry]:
        for inner in self._optimizers():
            for owner in self._windows:
                yield StateEntry(inner, owner, self._replicated)

    def _add_hooks(self) -> None:
        if self._hooks is not None:
            return
        self._hooks, wrapper = ExitStack(), self._engine.optimizer
        for inner in self._optimizers():
            self._hooks.callback(inner.register_step_pre_hook(self._before_inner_step).remove)
            self._hooks.callback(inner.register_step_post_hook(lambda *_: self._until_stepped.close()).remove)
        # This shortcut writes the 16-bit weights inside the step, before frozen values can be put back.
        if hasattr(wrapper, "_can_copy_back_from_cpu_adam"):
            self._hooks.enter_context(intercepted(wrapper, "_can_copy_back_from_cpu_adam", self._unless_frozen))

    def _unless_frozen(self, can_copy_back: Callable[[int], bool], sub_group: int) -> bool:
        return not self.frozen and not self._withheld and can_copy_back(sub_group)

    def _before_inner_step(self, inner: Optimizer, *_: Any) -> None:
        for group in inner.param_groups:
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

    def _relink(self) -> None:
        """`safe_get_full_optimizer_state` reads through links that DeepSpeed makes once, at its first step."""
        if hasattr(self._engine.optimizer, "_hp_optimizer_states_linked"):
            self._engine.optimizer._hp_optimizer_states_linked = False


class FlatUpdates(DeepSpeedUpdates):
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
