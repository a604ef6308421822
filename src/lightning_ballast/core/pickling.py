"""Pickles and copies a callback as its public class, its arguments and its state.

`save_hyperparameters` puts such pickles into checkpoints, so they are a stored format, and hold no private name.
"""

import copyreg
import inspect
import sys
from collections.abc import Callable
from functools import wraps
from itertools import combinations
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_any, tree_map

from lightning_ballast.checkpoint import old_pickles
from lightning_ballast.checkpoint.state import check_version, seal
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.locations import Url

_KEY = "ballast"
_LENT = ("log", "log_dict")
"""Lightning lends each callback these methods of the module, which would drag the model along."""


def publish(module_name: str) -> None:
    """Makes pickle name the classes of a module's `__all__` by that module, and not by the file that defines them."""
    module = sys.modules[module_name]
    for name in module.__all__:
        if isinstance(public := getattr(module, name), type):
            public.__module__ = module_name


class Pickled:
    """The base of what is pickled that way.

    A copy is built by the constructor of Ballast's class, and never by that of a user's subclass. It then gets the
    attributes that the user has added or changed, and last its state. A private attribute of Ballast's is left out
    if the constructor sets it or the class declares it.
    """

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments that no attribute of the same name holds as they are given."""
        return {}

    def _pickled_state(self) -> dict[str, Any]:
        """The state, as tensors and plain containers.

        One rank may pickle alone, so it neither communicates nor changes anything.
        """
        return {}

    def _restore(self, state: dict[str, Any]) -> None:
        """Takes what `_pickled_state` returned, in this release or in an earlier one."""

    def __getstate__(self) -> dict[str, Any]:
        """The attributes, from which a subclass may take what cannot be pickled."""
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_rebuild(self, state))

    def __reduce__(self) -> tuple[Any, ...]:
        public, given = ballasts_class(type(self)), self.__getstate__()
        attributes = given if isinstance(given, dict) else vars(self)
        arguments = _arguments_among(attributes, public) | self._arguments()
        arguments = {name: _plain(value) for name, value in arguments.items()}
        _construct(fresh := object.__new__(public), arguments)
        record = {
            "arguments": arguments,
            "attributes": {name: value for name, value in attributes.items() if _is_the_users(name, value, fresh)},
            "state": self._pickled_state(),
        }
        if not isinstance(given, dict):
            record |= {"attributes": {}, "subclass_state": given}
        # Unlike the arguments of a call, a state may refer back to its owner.
        return copyreg.__newobj__, (type(self),), {_KEY: seal(record)}  # type: ignore[attr-defined]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__setstate__ is not Pickled.__setstate__:
            cls.__setstate__ = _after_rebuilding(cls.__setstate__)  # type: ignore[method-assign, assignment]


def _after_rebuilding(setstate: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """Wraps a user's `__setstate__`, which expects the attributes, and often does not call `super()`."""
    return wraps(setstate)(lambda self, state: setstate(self, _rebuild(self, state)))


def _rebuild(blank: Pickled, pickled: Any) -> Any:
    """Fills a blank object from a pickle's state, and returns what `__getstate__` had given."""
    if vars(blank) or not isinstance(pickled, dict):
        return pickled
    public = ballasts_class(type(blank))
    if pickled.keys() == {_KEY}:
        record = pickled[_KEY]
    else:
        from lightning_ballast.checkpoint.old_pickles.conversions import convert  # Only an old pickle pays for it.

        record = convert(public.__name__, pickled)
        record["arguments"] = _arguments_among(record["attributes"], public) | record["arguments"]
    check_version(record, f"the pickled {public.__name__}")
    vars(blank).update(record["attributes"])  # The constructor may reach a subclass's property that needs them.
    _construct(blank, tree_map(old_pickles.fetched, record["arguments"]))
    vars(blank).update(record["attributes"])
    # Under `map_location="meta"`, a reader wants no values.
    if not tree_any(lambda value: isinstance(value, Tensor) and value.is_meta, record["state"]):
        blank._restore(tree_map(old_pickles.fetched, record["state"]))
    return record.get("subclass_state", dict(vars(blank)))


def _construct(blank: Pickled, arguments: dict[str, Any]) -> None:
    """Runs Ballast's constructor. What that refuses is only set as an attribute, so that a checkpoint still opens.

    A user may have assigned such a value, or it names a device or a signal that this machine lacks.
    """
    constructor = ballasts_class(type(blank)).__init__
    parameters = inspect.signature(constructor).parameters
    optional = [name for name in arguments if parameters[name].default is not inspect.Parameter.empty]
    errors = []
    for count in range(len(optional) + 1):
        for refused in combinations(optional, count):
            try:
                constructor(blank, **{name: value for name, value in arguments.items() if name not in refused})
            except ConfigurationError as error:
                errors.append(error)
            else:
                vars(blank).update({name: arguments[name] for name in refused})
                return
    raise errors[0]


def ballasts_class(cls: type) -> Any:
    """The class itself, or for a user's subclass the nearest base that Ballast defines."""
    return next(base for base in cls.__mro__ if base.__module__.partition(".")[0] == "lightning_ballast")


def _arguments_among(attributes: dict[str, Any], public: Any) -> dict[str, Any]:
    parameters = list(inspect.signature(public.__init__).parameters.values())[1:]
    names = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {name: attributes[name] for name in names if name in attributes}


def _plain(argument: Any) -> Any:
    """The form of an argument that `weights_only=True` loads, on any system."""
    if isinstance(argument, Path | Url):
        return str(argument)
    return sorted(argument) if isinstance(argument, frozenset) else argument


def _is_the_users(name: str, value: Any, fresh: Pickled) -> bool:
    """Whether an attribute was added or changed after Ballast's constructor, which has made `fresh`."""
    if name.startswith("_"):
        return not hasattr(fresh, name)
    if name not in vars(fresh):
        return not (name in _LENT and inspect.ismethod(value))
    made = vars(fresh)[name]
    return not (value is made or (type(value) is type(made) and value == made))
