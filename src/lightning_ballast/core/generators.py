"""Random generators: the run's seed, and their states as tensors and plain containers."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from lightning_ballast.core.host import Host

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Seeds:
    """The run's seed. Once a feature has set it, the global generators follow from the place in the run."""

    def __init__(self, host: Host, cleanup: ExitStack) -> None:
        self._host, self._cleanup = host, cleanup
        self.root: int | None = None
        self._place: tuple[object, ...] | None = None

    def set(self, root: int) -> None:
        """The generators are put back when the run ends, or the next models would all start with the same weights."""
        if self.root is None:
            self._cleanup.enter_context(putting_generators_back(self._host.group.device))
        self.root, self._place = root, None

    def enter(self, *place: object) -> None:
        """Seeds the generators, unless the run is at that place already: its numbers would then come twice."""
        if self.root is None or place == self._place:
            return
        self._place, seed, device = place, derive(self.root, *place), self._host.group.device
        seed_host(seed)
        if device.type != "cpu":
            torch.get_device_module(device.type).manual_seed(seed)


def derive(*place: object) -> int:
    """A seed for a place in the run, which is named by numbers and words."""
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=7).digest(), "little")


def seed_host(seed: int) -> None:
    """Seeds the global generators. torch and numpy use one algorithm, so one seed would give both the same numbers."""
    torch.default_generator.manual_seed(seed)
    np.random.seed((seed ^ 0x9E3779B9) & 0xFFFFFFFF)
    random.seed(seed)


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
