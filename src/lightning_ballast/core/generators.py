"""The states of random generators, as tensors and plain containers."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def host_state() -> dict[str, Any]:
    numpy: Any = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:]),
        "python": random.getstate(),
    }


def set_host_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


def global_state(device: torch.device) -> dict[str, Any]:
    """That of the host and of the device. The latter is a seed and an offset, so the host does not wait for it."""
    if device.type == "cpu":
        return host_state()
    return host_state() | {device.type: torch.get_device_module(device.type).get_rng_state(device)}


def set_global_state(state: dict[str, Any], device: torch.device) -> None:
    set_host_state(state)
    if device.type in state:
        torch.get_device_module(device.type).set_rng_state(state[device.type], device)


@contextmanager
def putting_generators_back(device: torch.device) -> Iterator[None]:
    state = global_state(device)
    try:
        yield
    finally:
        set_global_state(state, device)


def state_of(generator: Any) -> Any:
    """For one of the `GENERATORS`. One that draws from the operating system has no state."""
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    is_legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    return tree_map_only(np.ndarray, np.ndarray.tolist, state)


def set_state_of(generator: Any, state: Any) -> None:
    if state is None:
        return
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
