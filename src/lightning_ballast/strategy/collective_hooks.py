"""Calls a function before each collective, whichever code starts it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lightning_ballast.strategy.versions import require

_BETWEEN_TWO_RANKS = ("c10d::send", "c10d::recv")


class _Kernels:
    """Steps in at the dispatcher, which the collectives of every engine pass, in compiled code and in a backward too.

    Every call has the key `BackendSelect`, and no collective has a kernel of its own there.
    """

    def __init__(self) -> None:
        self._library: torch.library.Library | None = None
        self._action: Callable[[], None] | None = None
        self._thread = 0
        self._passers_by: set[int] = set()

    def apply(self, action: Callable[[], None]) -> None:
        require(torch._C, "_dispatch_get_all_op_names", "_dispatch_keyset_full_after", "_current_graph_task_id")
        self._action, self._thread = action, threading.get_ident()
        if self._library is not None:
            return
        self._library = torch.library.Library("c10d", "IMPL")
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("c10d::") and not name.startswith(_BETWEEN_TWO_RANKS):
                packet, _, overload = name.removeprefix("c10d::").partition(".")
                operator = getattr(getattr(torch.ops.c10d, packet), overload or "default")
                if "c10d.ProcessGroup" in str(operator._schema):
                    self._library.impl(operator, self._kernel_of(operator), "BackendSelect", with_keyset=True)

    def remove(self) -> None:
        """To remove a kernel that another thread is inside would crash the process. So it may have to stay, idle."""
        self._action = None
        if self._library is not None and self._passers_by.isdisjoint(each.ident for each in threading.enumerate()):
            self._library._destroy()
            self._library = None
            self._passers_by.clear()

    def _kernel_of(self, operator: Any) -> Callable[..., Any]:
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

        @torch.compiler.disable
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            # On a GPU, the backward has a thread of its own.
            if threading.get_ident() != self._thread and torch._C._current_graph_task_id() == -1:
                self._passers_by.add(threading.get_ident())
            elif self._action is not None:
                self._action()
            return operator.redispatch(keys & below, *args, **kwargs)

        return kernel


_kernels = _Kernels()


@contextmanager
def before_each_collective(action: Callable[[], None]) -> Iterator[None]:
    """Inside the block, this thread calls `action()` before each collective, even one that `action` starts."""
    _kernels.apply(action)
    try:
        yield
    finally:
        _kernels.remove()
