"""Random generators: the run's seed, the generators that the user's objects hold, and their states."""

import hashlib
import random
import sysconfig
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from itertools import islice
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from lightning_ballast.core.host import Host

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

_NUMPYS: Any = np.random.mtrand._rand
_PYTHONS: Any = random._inst
_GLOBAL = (torch.default_generator, _NUMPYS, _PYTHONS)
_CONTAINERS = (OrderedDict, dict, list, tuple)
_VALUES = (str, bytes, int, float, set, NoneType, torch.Tensor, np.ndarray, np.generic, ModuleType, random.SystemRandom)
_MACHINERY = ("lightning_ballast.", "torch.distributed.", "torch.optim.", "deepspeed.", "logging.", "loguru.")
_INSTALLED = tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib"))
_MOST_OBJECTS = 50_000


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


def fingerprint(state: Any) -> int:
    """A number that is the same for equal states."""
    return derive(state.tolist() if isinstance(state, torch.Tensor) else state)


def _with_lists(state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _with_lists(value) if isinstance(value, dict) else value.tolist() if hasattr(value, "tolist") else value
        for key, value in state.items()
    }


class HeldGenerators:
    """The generators that some objects hold, other than the global ones. Each is named by the shortest path to it.

    It looks through attributes, containers and closures, and through the globals that the user's own code names.
    """

    def __init__(self, roots: Mapping[str, object], skipping: Iterable[object] = ()) -> None:
        self._slots: dict[str, tuple[Any, Any]] = {}
        # The objects are kept for the length of the search, so that no other can get the same id.
        seen = {id(each): each for each in (*_GLOBAL, *skipping)}
        holders = deque[tuple[str, Any]]([("", _Attributes(roots, roots))])
        most, passed_over = _MOST_OBJECTS + 20 * len(roots), dict[int, bool]()
        while holders and len(seen) < most:
            path, holder = holders.popleft()
            for number, (key, value) in enumerate(_entries(holder)):
                if id(kind := type(value)) not in passed_over:
                    passed_over[id(kind)] = _is_passed_over(kind)
                if passed_over[id(kind)] or (kind in _CONTAINERS and not value) or id(value) in seen:
                    continue
                seen[id(value)] = value
                name = f"{path}.{key if isinstance(key, str | int) else number}".strip(".")
                if issubclass(kind, GENERATORS):
                    self._slots[name] = holder, key
                else:
                    holders += [(name, inner) for inner in _holders_in(value) if inner]

    def by_name(self) -> dict[str, Any]:
        """Returns the generators. It looks each up where it was found, since its owner may have replaced it."""
        found = {}
        for name, (holder, key) in self._slots.items():
            try:
                generator = holder[key]
            except LookupError:
                continue
            if isinstance(generator, GENERATORS):
                found[name] = generator
        return found

    def states(self) -> dict[str, Any]:
        return {name: state_of(generator) for name, generator in self.by_name().items()}

    def restore(self, states: Mapping[str, Any]) -> set[str]:
        """Returns the names that it has restored. A state of another kind of generator or device is left out."""
        restored = set()
        for name, generator in self.by_name().items():
            if name in states:
                with suppress(LookupError, RuntimeError, TypeError, ValueError):
                    set_state_of(generator, states[name])
                    restored.add(name)
        return restored


class _Attributes:
    """Some entries of a namespace. Unlike a container, it is searched whole however long it is."""

    def __init__(self, namespace: Mapping[str, Any], names: Iterable[str]) -> None:
        self.namespace, self.names = namespace, names

    def __getitem__(self, name: str) -> Any:
        return self.namespace[name]


def _entries(holder: Any) -> list[tuple[Any, Any]]:
    """The entries to search. A long container holds data, unless it begins with a dataset or a transform.

    The first rows of data stand for all.
    """
    if isinstance(holder, _Attributes):
        namespace = holder.namespace
        return [(name, namespace[name]) for name in list(holder.names) if name in namespace]
    first = list(islice(dict.items(holder) if isinstance(holder, dict) else enumerate(holder), 1000))
    is_data = len(first) > 32 and not (callable(first[0][1]) or isinstance(first[0][1], (Dataset, *GENERATORS)))
    return first[:2] if is_data else first


def _holders_in(owner: Any) -> list[Any]:
    kind = type(owner)
    if kind in _CONTAINERS:
        return [owner]
    if kind is FunctionType:
        code, cells = owner.__code__, {}
        for name, cell in zip(code.co_freevars, owner.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                cells[name] = cell.cell_contents
        return [cells, owner.__defaults__, owner.__kwdefaults__, _Attributes(owner.__globals__, _globals_of(code))]
    if kind is MethodType or kind is BuiltinMethodType:
        return [{"self": owner.__self__, "function": getattr(owner, "__func__", None)}]
    if kind is partial:
        return [{"function": owner.func}, owner.args, owner.keywords]
    if issubclass(kind, type):
        return [_class_attributes(owner), *({"": base} for base in owner.__bases__)]
    slots = {}
    for slot in _slots_of(kind):
        with suppress(AttributeError):
            slots[slot.__name__] = slot.__get__(owner)
    attributes = object.__getattribute__(owner, "__dict__") if kind.__dictoffset__ else {}
    items = owner if issubclass(kind, dict | list | tuple) else ()
    return [_Attributes(attributes, attributes), slots, items, {"class": kind}]


def _is_passed_over(kind: type) -> bool:
    """Whether it is a plain value, or a Trainer or an engine, from which the search would reach the whole program."""
    if issubclass(kind, torch.nn.Module):  # FSDP2 gives the user's modules a class of its own.
        return False
    is_a_trainer = any(base.__name__ in ("Trainer", "Fabric") for base in kind.__mro__)
    return is_a_trainer or issubclass(kind, _VALUES) or f"{kind.__module__}.".startswith(_MACHINERY)


def _slots_of(kind: type) -> list[MemberDescriptorType]:
    declaring = [vars(base) for base in kind.__mro__ if vars(base).get("__slots__")]
    return [each for members in declaring for each in members.values() if type(each) is MemberDescriptorType]


def _class_attributes(kind: type) -> _Attributes:
    """Those to search. Of a library's class only the generators count, such as that of MONAI's transforms."""
    members = vars(kind)
    is_users = any(type(each) is FunctionType and _globals_of(each.__code__) for each in members.values())
    names = [name for name, each in members.items() if is_users or issubclass(type(each), GENERATORS)]
    return _Attributes(members, [name for name in names if name != "__init__"])


@lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> list[str]:
    """The names that the user's own code looks up. A library's globals serve ends such as unique file names."""
    if code.co_filename.startswith((*_INSTALLED, "<frozen")) or "-packages" in code.co_filename:
        return []
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _globals_of(each))]
