"""What differs between devices."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """float64, or float32 on a device that has none, such as Apple's."""
    if device.type not in ("cpu", "cuda"):
        try:
            torch.empty(1, dtype=torch.float64, device=device)
        except (TypeError, RuntimeError):
            return torch.float32
    return torch.float64


def moved_to(device: torch.device | str, tensor: Tensor, *, copy: bool = False) -> Tensor:
    """`Tensor.to`, for values that may have been saved on a device with a wider float."""
    if tensor.dtype is torch.float64:
        tensor = tensor.to(widest_float(torch.device(device)))
    return tensor.to(device, copy=copy)


def read_later(tensor: Tensor) -> Callable[[], Any]:
    """Starts `tolist`. On a GPU, a call of the result waits for none of the work that is queued after this."""
    if not tensor.is_cuda:
        return tensor.cpu().tolist
    on_the_host = tensor.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(tensor.device).record_event()
    return lambda: arrived.synchronize() or on_the_host.tolist()


def as_current(device: torch.device) -> AbstractContextManager[Any]:
    """Makes it the current device inside the block, for calls that take none. A script need never have set one."""
    module = torch.get_device_module(device.type)
    return module.device(device) if device.index is not None and hasattr(module, "device") else nullcontext()
