"""Tells whether a dataset may keep something that it draws while it loads, such as a split.

The answer decides how the first sample is loaded. A trial load could use up a sample, so the code has to tell. A wrong
yes only ties that sample's augmentation to its process, while a wrong no gives each worker another split. So any
doubt is a yes.
"""

import dis
import inspect
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch.utils.data import Dataset

from lightning_ballast.core.generators import is_users_code
from lightning_ballast.core.held_generators import HeldGenerators

_LOADING_METHODS = frozenset({"__getitem__", "__getitems__", "__call__", "forward"})
_FIRST_ENTRIES = 32


def may_set_itself_up(source: Any, held: HeldGenerators) -> bool:
    """Follows the names in the loading code through all that a source holds, until one leads to a place to keep things.

    Of a library's code only what its datasets assign or cache counts. Its transforms set attributes for each sample.
    """
    parts = [source, *held.searched_objects()]
    kinds, attributes = set(map(type, parts)), [getattr(part, "__dict__", {}) for part in parts]
    of_datasets = [
        vars(base) for kind in kinds if kind is type(source) or Dataset in kind.__mro__ for base in kind.__mro__
    ]
    namespaces = [*attributes, *(vars(base) for kind in kinds for base in kind.__mro__)]
    # A library's `Compose` calls the user's functions by no name.
    reached = [source, *(each for own in attributes for each in _functions_in(own.values()))]
    names, new_names, followed = set[str](), set(_LOADING_METHODS), set[FunctionType]()
    while new_names or reached:
        reached += _named(new_names, namespaces)
        users = {each for each in _functions_in(reached) if is_users_code(each.__code__)} - followed
        functions = users.union(_functions_in(_named(new_names, of_datasets))) - followed
        if any(map(_is_a_cache, reached)) or any(_assigns(each.__code__) for each in functions):
            return True
        reached = [value for each in users for value in _outer_values(each)]
        if any(map(_has_room, reached + _named(_names_in(users), namespaces))):
            return True
        names, followed = names | new_names, followed | functions
        new_names = _names_in(functions) - names
    return not names.isdisjoint({"setattr", "vars", "__dict__"})


def _named(names: set[str], namespaces: list[Any]) -> list[Any]:
    return [namespace[name] for namespace in namespaces for name in namespace.keys() & names]


def _is_a_cache(value: Any) -> bool:
    return issubclass(type(value), cached_property) or hasattr(type(value), "cache_info")


def _has_room(value: Any) -> bool:
    """Whether it is an empty container, or a dict in which a value is still missing."""
    kind: type = type(value)
    if issubclass(kind, dict) and any(each is None for each in islice(dict.values(value), _FIRST_ENTRIES)):
        return True
    return issubclass(kind, dict | list | set | deque) and not value


def _functions_in(values: Iterable[Any]) -> Iterator[FunctionType]:
    for value in values:
        for each in value[:_FIRST_ENTRIES] if type(value) in (list, tuple) else [value]:
            if type(each) is FunctionType:
                yield from (function for function in (each, inspect.unwrap(each)) if type(function) is FunctionType)
            elif type(each) in (MethodType, staticmethod, classmethod):
                yield from _functions_in([each.__func__])
            elif type(each) in (property, partial):
                yield from _functions_in([each.fget if type(each) is property else each.func])


def _outer_values(function: FunctionType) -> Iterator[Any]:
    """The globals that it names, and its closure."""
    yield from _named(_names_in([function]), [function.__globals__])
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents


@lru_cache(maxsize=1024)
def _assigns(code: CodeType) -> bool:
    """Whether it sets an attribute, or a variable that outlives the call."""
    return any(
        each.opname in ("STORE_ATTR", "STORE_GLOBAL")
        or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        for inner in _with_inner_code(code)
        for each in dis.get_instructions(inner)
    )


def _names_in(functions: Iterable[FunctionType]) -> set[str]:
    return {name for each in functions for code in _with_inner_code(each.__code__) for name in code.co_names}


def _with_inner_code(code: CodeType) -> list[CodeType]:
    return [code, *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in _with_inner_code(each))]
