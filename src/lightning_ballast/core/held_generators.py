"""Finds the random generators that the user's objects hold."""

import random
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import accumulate, islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.utils.data import Dataset

from lightning_ballast.classes import attributes_of, slots_of
from lightning_ballast.core.generators import GENERATORS, GLOBAL_GENERATORS, is_users_code, set_state_of, state_of
from lightning_ballast.errors import UnsupportedError

_CONTAINERS = (OrderedDict, dict, list, tuple)
_VALUES = (str, bytes, int, float, set, NoneType, torch.Tensor, np.ndarray, np.generic, ModuleType, random.SystemRandom)
_MACHINERY = ("lightning_ballast.", "torch.distributed.", "torch.optim.", "deepspeed.", "logging.", "loguru.")
_MOST_OBJECTS, _OBJECTS_AN_ENTRY, _FIRST_ENTRIES = 50_000, 20, 1000
_MOST_ENTRIES = 5000
"""Of a longer container, the generators would take too long to save and to seed at each step."""
_ALGORITHMS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}
_FRAMEWORKS = ("torch.", "lightning.", "pytorch_lightning.")

_Holder = tuple[str, Any]
"""A path, and the container or the attributes there."""
Recipe = dict[str, Any] | None
"""The path of a generator's `owner`, its `keys` there, its `kind`, and the attributes `beside` it, if it has such.

Those of them that the run has made may be given, under `values`.
"""


class HeldGenerators:
    """The generators that some objects hold, other than the global ones. Each is named by the shortest path to it.

    It looks through attributes, containers and closures, and through the globals that the user's own code names.
    """

    def __init__(
        self, roots: Mapping[str, object], skipping: Iterable[object] = (), *, is_limited: bool = False
    ) -> None:
        """If it `is_limited`, it refuses a container with too many."""
        self._slots: dict[str, tuple[Any, Any]] = {}
        self._owners: WeakValueDictionary[str, Any] = WeakValueDictionary()
        """The objects with attributes that were searched, by their paths. One may hold workers or a step's outputs."""
        self._shapes: dict[str, tuple[int, list[str]]] = {}
        """For each of them, the number of its attributes, and those that were None or False."""
        self.has_met_a_loop = False
        """Whether the objects lead to a Trainer or a `Loop`, and so may read its counters."""
        # The objects are kept for the length of the search, so that no other can get the same id.
        seen = {id(each): each for each in (*GLOBAL_GENERATORS, *skipping)}
        most = _MOST_OBJECTS + _OBJECTS_AN_ENTRY * len(roots)
        cut = self._search([("", _Attributes(roots, roots))], seen, most, are_whole=False)
        # The first rows of a long container stand for all, so the others are searched if those hold generators.
        while cut := self._with_generators(cut):
            # The parts of a ConcatDataset are seeded one by one, however many it has.
            cut = [(path, each) for path, each in cut if len(each) <= _FIRST_ENTRIES or not path.endswith(".datasets")]
            for path, holder in cut:
                if is_limited and len(holder) > _MOST_ENTRIES:
                    raise UnsupportedError(
                        f"{path} has {len(holder)} entries with random generators of their own. More than "
                        f"{_MOST_ENTRIES} would take too long to save and to seed at each step, so let them share one."
                    )
            most = len(seen) + _MOST_OBJECTS + _OBJECTS_AN_ENTRY * sum(len(holder) for _, holder in cut)
            cut = self._search(cut, seen, most, are_whole=True)

    def _search(self, starts: list[_Holder], seen: dict[int, Any], most: int, *, are_whole: bool) -> list[_Holder]:
        """Returns the containers that it has cut short. Those that it starts from are not, if they `are_whole`."""
        holders, passed_over, cut = deque(starts), dict[int, bool](), []
        whole = {id(holder) for _, holder in starts if are_whole}
        while holders and len(seen) < most:
            path, holder = holders.popleft()
            entries = _entries(holder, is_whole=id(holder) in whole)
            if not isinstance(holder, _Attributes) and id(holder) not in whole and len(entries) < len(holder):
                cut.append((path, holder))
            for number, (key, value) in enumerate(entries):
                if id(kind := type(value)) not in passed_over:
                    passed_over[id(kind)] = _is_passed_over(kind)
                    self.has_met_a_loop |= _has_a_base(kind, "Trainer", "Loop")
                if passed_over[id(kind)] or (kind in _CONTAINERS and not value) or id(value) in seen:
                    continue
                seen[id(value)] = value
                name = f"{path}.{key if isinstance(key, str | int) else number}".strip(".")
                if issubclass(kind, GENERATORS):
                    self._slots[name] = holder, key
                else:
                    holders += [(name, inner) for inner in _holders_in(value) if inner]
                    if (own := attributes_of(value)) is not None and kind.__weakrefoffset__:
                        self._owners[name] = value
                        self._shapes[name] = len(own), [each for each, held in list(own.items()) if _is_unset(held)]
        return cut

    def _with_generators(self, holders: list[_Holder]) -> list[_Holder]:
        """Those in which several entries have led to one. Rows that share a generator do not."""
        ways = {way for name in self._slots for way in accumulate(name.split("."), "{}.{}".format)}
        branches = Counter(way.rpartition(".")[0] for way in ways)
        return [each for each in holders if branches[each[0]] > 1]

    def searched_objects(self) -> list[Any]:
        return list(self._owners.values())

    def may_have_grown(self) -> bool:
        """Whether an object has got another attribute since the search, or a value for one that had none."""
        for name, owner in self._owners.items():
            own, (size, empty) = attributes_of(owner) or {}, self._shapes[name]
            if len(own) > size or not all(_is_unset(own.get(key)) for key in empty):
                return True
        return False

    def recipes(self) -> dict[str, Recipe]:
        """What `make_missing` needs in another process."""
        return {name: self._recipe(name, generator) for name, generator in self.by_name().items()}

    def made_beside(self, name: str, recipe: Mapping[str, Any], earlier: "HeldGenerators") -> dict[str, Any]:
        """The other attributes that a generator's owner has gained, if an earlier search did not find that one."""
        if name in earlier._slots or (path := recipe["owner"]) not in earlier._shapes:
            return {}
        owner, (size, empty) = self._owners[path], earlier._shapes[path]
        gained = {*list(vars(owner))[size:], *empty} - _set_by_frameworks(type(owner))
        return {key: value for key, value in vars(owner).items() if key in gained}

    def make_missing(self, recipes: Mapping[str, Recipe]) -> set[str]:
        """Puts new generators where the user's code would put them on first use, and returns their names.

        That code will then pass over its own making, so none is made if its owner would still lack something else.
        """
        made = set()
        for name, recipe in recipes.items():
            if recipe is None or name in self._slots or recipe["owner"] not in self._owners:
                continue
            owner, (*outer, key), saved = self._owners[recipe["owner"]], recipe["keys"], recipe.get("values", {})
            attributes = vars(owner)
            values = {each: value for each, value in saved.items() if _is_unset(getattr(owner, each, None))}
            holder = attributes.get(outer[0]) if outer else attributes
            is_complete = _filled(attributes | values) >= set(recipe["beside"])
            if type(holder) is dict and holder.get(key) is None and is_complete:
                with suppress(LookupError, RuntimeError):  # Its algorithm or its device is not at hand.
                    generator = _new_generator(*recipe["kind"])
                    attributes.update(values)
                    holder[key] = generator
                    made.add(name)
        return made

    def _recipe(self, name: str, generator: Any) -> Recipe:
        """There is one for a generator in an attribute, or in a dict that is an attribute."""
        (holder, key), path = self._slots[name], name.rpartition(".")[0]
        keys = [key]
        if type(holder) is dict:
            path, _, attribute = path.rpartition(".")
            keys.insert(0, attribute)
        if (
            (owner := self._owners.get(path)) is None
            or type(key) not in (str, int)
            or type(generator) not in GENERATORS
        ):
            return None
        if (vars(owner).get(keys[0]) is not holder) if len(keys) > 1 else (vars(owner).get(key) is not generator):
            return None
        methods = {each for each in vars(owner) if callable(getattr(type(owner), each, None))}  # An engine wraps some.
        beside = _filled(vars(owner)) - _set_by_frameworks(type(owner)) - methods
        return {"owner": path, "keys": keys, "kind": _kind_of(generator), "beside": sorted(beside)}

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


def _entries(holder: Any, *, is_whole: bool) -> list[tuple[Any, Any]]:
    """The entries to search. A long container holds data, unless it begins with a dataset or a transform."""
    if isinstance(holder, _Attributes):
        namespace = holder.namespace
        return [(name, namespace[name]) for name in list(holder.names) if name in namespace]
    entries = dict.items(holder) if isinstance(holder, dict) else enumerate(holder)
    first = list(islice(entries, None if is_whole else _FIRST_ENTRIES))
    is_data = len(first) > 32 and not (callable(first[0][1]) or isinstance(first[0][1], (Dataset, *GENERATORS)))
    return first[:2] if is_data and not is_whole else first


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
    for slot in slots_of(kind):
        with suppress(AttributeError):
            slots[slot.__name__] = slot.__get__(owner)
    attributes = attributes_of(owner) or {}
    items = owner if issubclass(kind, dict | list | tuple) else ()
    return [_Attributes(attributes, attributes), slots, items, {"class": kind}]


def _filled(attributes: dict[str, Any]) -> set[str]:
    """The names of the attributes that hold some state other than a generator."""
    return {name for name, value in attributes.items() if not (_is_unset(value) or isinstance(value, GENERATORS))}


def _is_unset(value: object) -> bool:
    return value is None or value is False


def _set_by_frameworks(kind: type) -> set[str]:
    """The attributes that a module has from torch or Lightning, some of which are filled only during a step."""
    starts = [vars(base).get("__init__") for base in kind.__mro__ if base.__module__.startswith(_FRAMEWORKS)]
    return {name for start in starts if type(start) is FunctionType for name in start.__code__.co_names}


def _kind_of(generator: Any) -> tuple[str, str]:
    """Its class, and its device or its algorithm."""
    if isinstance(generator, torch.Generator):
        return "torch", generator.device.type
    if isinstance(generator, random.Random):
        return "python", ""
    return type(generator).__name__, state_of(generator)["bit_generator"]


def _new_generator(kind: str, detail: str) -> Any:
    if kind == "torch":
        return torch.Generator(detail)
    if kind == "python":
        return random.Random()
    algorithm = _ALGORITHMS[detail]()
    return np.random.RandomState(algorithm) if kind == "RandomState" else np.random.Generator(algorithm)


def _is_passed_over(kind: type) -> bool:
    """Whether it is a plain value, or a Trainer or an engine, from which the search would reach the whole program."""
    if issubclass(kind, torch.nn.Module):  # FSDP2 gives the user's modules a class of its own.
        return False
    is_a_trainer = _has_a_base(kind, "Trainer", "Fabric")
    return is_a_trainer or issubclass(kind, _VALUES) or f"{kind.__module__}.".startswith(_MACHINERY)


def _has_a_base(kind: type, *names: str) -> bool:
    return any(base.__name__ in names for base in kind.__mro__)


def _class_attributes(kind: type) -> _Attributes:
    """Those to search. Of a library's class only the generators count, such as that of MONAI's transforms."""
    members = vars(kind)
    is_users = any(type(each) is FunctionType and _globals_of(each.__code__) for each in members.values())
    names = [name for name, each in members.items() if is_users or issubclass(type(each), GENERATORS)]
    return _Attributes(members, [name for name in names if name != "__init__"])


@lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> list[str]:
    """The names that the user's own code looks up. A library's globals serve ends such as unique file names."""
    if not is_users_code(code):
        return []
    inner = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in inner for name in _globals_of(each))]
