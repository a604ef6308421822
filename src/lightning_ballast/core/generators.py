"""Random generators: the run's seed, and how each kind is seeded, saved and put back."""

import hashlib
import inspect
import random
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from types import CodeType
from typing import Any

import numpy as np
import torch

from lightning_ballast.core.host import Host
from lightning_ballast.patching import intercepted

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

_NUMPYS: Any = np.random.mtrand._rand
_PYTHONS: Any = random._inst
GLOBAL_GENERATORS = (torch.default_generator, _NUMPYS, _PYTHONS)
_INSTALLED = tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib"))


class Seeds:
    """The run's seed. Once a feature has set it, the global generators follow from the place in the run."""

    def __init__(self, host: Host, cleanup: ExitStack) -> None:
        self._host, self._cleanup = host, cleanup
        self.root: int | None = None
        self._place: tuple[object, ...] | None = None

    def set(self, root: int) -> None:
        """Sets the seed. The generators are put back when the run ends, or later models would all start alike."""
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


_seed_torch, _seed_numpy = torch.default_generator.manual_seed, _NUMPYS.seed
_seed_python = super(random.Random, _PYTHONS).seed


def seed_host(seed: int) -> None:
    """Seeds the global generators. It runs for each sample, so it goes past the libraries' slower wrappers."""
    _seed_torch(seed)
    _seed_python(seed)
    _PYTHONS.gauss_next = None
    other = (seed ^ 0x9E3779B9) & 0xFFFFFFFF  # numpy has torch's algorithm, so one seed would give the same numbers.
    try:
        _seed_numpy(other)
    except TypeError:  # The user has called `set_bit_generator`.
        np.random.seed(other)


@contextmanager
def seeding_new_generators(seed: int) -> Iterator[None]:
    """A generator that the user's own code makes with no seed gets one that follows from this, and not the system's."""
    seeds = map(partial(derive, seed, "new generator"), count())

    def is_for_the_user() -> bool:
        """A library may make one for ends such as unique file names."""
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__") in (__name__, intercepted.__module__, "random"):
            frame = frame.f_back
        return frame is not None and is_users_code(frame.f_code)

    def entropy(stock: Callable[[int], int], bits: int) -> int:
        return next(seeds) if is_for_the_user() else stock(bits)

    def seed_pythons(stock: Callable[..., None], generator: Any, a: Any = None, version: int = 2) -> None:
        stock(generator, next(seeds) if a is None and is_for_the_user() else a, version)

    with intercepted(np.random.bit_generator, "randbits", entropy), intercepted(random.Random, "seed", seed_pythons):
        yield


def is_users_code(code: CodeType) -> bool:
    return not code.co_filename.startswith((*_INSTALLED, "<frozen")) and "-packages" not in code.co_filename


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
    """The global generators' states. The device's is a seed and an offset, so the host does not wait for it."""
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
    """The state of one of the `GENERATORS`, as tensors and plain containers. One of the operating system's has none."""
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    is_legacy = isinstance(generator, np.random.RandomState)
    return _with_lists(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)


def set_state_of(generator: Any, state: Any) -> None:
    if state is None:
        return
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state.cpu() if isinstance(state, torch.Tensor) else state)


def set_seed_of(generator: Any, seed: int) -> None:
    """Seeds one of the `GENERATORS` in place. It runs for each sample, so numpy's usual kinds take a short way."""
    if isinstance(generator, np.random.RandomState):
        try:
            generator.seed(seed & 0xFFFFFFFF)
        except TypeError:  # It was made with another algorithm than its default.
            algorithm = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
            generator.set_state(np.random.RandomState(algorithm(seed)).get_state(legacy=False))
    elif isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        if type(bits) is np.random.PCG64:
            digest = int.from_bytes(hashlib.blake2b(b"%d" % seed, digest_size=32).digest(), "little")
            state: Any = {"state": digest >> 128, "inc": digest & (2**128 - 1) | 1}
            bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
        else:
            bits.state = type(bits)(seed).state
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        generator.manual_seed(seed)


def is_on_the_host(generator: Any) -> bool:
    """A dataset may refer to the model, whose generators on a device a forked worker must not touch."""
    return not isinstance(generator, torch.Generator) or generator.device.type == "cpu"


def fingerprint(state: Any) -> int:
    """A number that is the same for equal states."""
    return derive(state.tolist() if isinstance(state, torch.Tensor) else state)


def _with_lists(state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _with_lists(value) if isinstance(value, dict) else value.tolist() if hasattr(value, "tolist") else value
        for key, value in state.items()
    }
