"""A reentrant checkpoint builds no graph in its forward, so a value that is cached there can pass on no gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_iter

from lightning_ballast.callbacks.embeddings.recording import Embeddings, map_tensors
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.graphs import inside_custom_function


class LostGradient:
    """Refuses a backward that reaches such a value, if something that trains would have got a gradient from it.

    `enter` and `leave` are hooks of the module and of each one around it, since the inner ones may be compiled.
    """

    def __init__(
        self, cache: Embeddings, name: str, module: nn.Module, *, keeps_all: bool, is_training: Callable[[], bool]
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
            value = value[:count] + map_tensors(self._guarded, value[count:])
        else:
            value = map_tensors(self._guarded, value)
        self._cache[self._name] = self._earlier = value

    def note_recomputation(self, output: Any) -> None:
        """Only now does it show whether a module with nothing to train lies behind one that trains."""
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
