"""Checks of constructor arguments. Numbers may come as strings, since YAML reads `1e3` as one."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from lightning_ballast.errors import ConfigurationError
from lightning_ballast.locations import Location, Url, locate

Count = int | float
"""A whole number. LightningCLI goes by the annotation, and reads `1e3` as a float."""
Parts = str | list[str | list[str]]
"""A name, or a list in which an inner list holds the names of one part."""


def number(
    name: str,
    value: Any,
    *,
    above: float = -math.inf,
    at_least: float = -math.inf,
    below: float = math.inf,
    at_most: float = math.inf,
) -> float:
    """`value` as a finite float within the bounds."""
    parsed = _as_float(value)
    if above < parsed < below and at_least <= parsed <= at_most:
        return parsed
    bounds = {"above": above, "at least": at_least, "below": below, "at most": at_most}
    wanted = " and ".join(f"{word} {bound:g}" for word, bound in bounds.items() if math.isfinite(bound))
    raise ConfigurationError(f"`{name}` must be a finite number{wanted and ', '}{wanted}; got {value!r}.")


def whole_number(name: str, value: Any, *, at_least: int) -> int:
    parsed = _as_float(value)
    if parsed.is_integer() and parsed >= at_least:
        return int(parsed)
    raise ConfigurationError(f"`{name}` must be a whole number, at least {at_least}; got {value!r}.")


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if isinstance(value, str) and value in options:
        return value
    raise ConfigurationError(f"`{name}` must be one of {', '.join(map(repr, options))}; got {value!r}.")


def flag(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    raise ConfigurationError(f"`{name}` must be True or False; got {value!r}.")


def text(name: str, value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"[\w.-]+", value):
        return value
    raise ConfigurationError(f"`{name}` must be a name made of letters, digits, '_', '-' and '.'; got {value!r}.")


def patterns(name: str, value: Any) -> tuple[str, ...]:
    """One name, or any collection of names, as a tuple."""
    if value is None:
        return ()
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    items = tuple(value) if is_collection else (value,)
    if all(isinstance(item, str) and item for item in items):
        return items
    raise ConfigurationError(f"`{name}` must be a name or a list of names, such as ['head', '*.bias']; got {value!r}.")


def parts(name: str, value: Any) -> list[str | list[str]]:
    """One name, or a list of names and of lists of names. A set is refused, since the order matters."""
    items = [list(item) if is_list(item) else item for item in as_list(value)]
    are_names = all(isinstance(each, str) and each for item in items for each in as_list(item))
    if are_names and items and all(items) and not isinstance(value, set | frozenset):
        return items
    raise ConfigurationError(
        f"`{name}` must be a name or a list of names, such as ['blocks.*', ['stem', 'embed']]; got {value!r}."
    )


def device(name: str, value: Any) -> torch.device:
    """A device that this machine has."""
    try:
        parsed = torch.device(value)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or not (parsed.type == "cpu" or _is_this_machines_accelerator(parsed)):
        raise ConfigurationError(f"`{name}` must be None, 'cpu' or this machine's accelerator; got {value!r}.")
    return parsed


def function(name: str, value: Any) -> Callable[..., Any] | None:
    if value is None or callable(value):
        return value
    raise ConfigurationError(f"`{name}` must be a function or None; got {value!r}.")


def local_path(name: str, value: Any) -> Path:
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value and "://" not in value):
        return Path(value).expanduser()
    raise ConfigurationError(f"`{name}` must be a path on this machine; got {value!r}.")


def location(name: str, value: Any) -> Location:
    if not isinstance(value, str | os.PathLike) or not value:
        raise ConfigurationError(f"`{name}` must be a path or a URL; got {value!r}.")
    if isinstance(found := locate(value if "://" in str(value) else os.fspath(value)), Url):
        return found
    if re.match(r"[a-z][a-z0-9]+:/", str(found)):
        meant = str(found).replace(":/", "://", 1)  # Only in this form are its secrets recognised.
        raise ConfigurationError(f"`{name}` is a `Path`, which spoils the URL {meant}. Give the URL as a string.")
    return found.expanduser()


def is_list(value: Any) -> bool:
    """Whether it is a list of any kind, which includes a tuple and OmegaConf's list."""
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping | range)


def as_list(value: Any) -> list[Any]:
    return list(value) if is_list(value) else [value]


def as_objects(value: Any) -> list[Any]:
    """Returns a list of objects. Hydra turns a rule in a list back into a config, and this undoes that."""
    if type(value).__name__ == "ListConfig":
        return import_module("omegaconf").OmegaConf.to_object(value)
    return as_list(value)


def is_number(value: Any) -> bool:
    return not math.isnan(_as_float(value))


def _is_this_machines_accelerator(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return accelerator is not None and accelerator.type == device.type


def _as_float(value: Any) -> float:
    """Returns NaN, which fails every bound, for what is not a number."""
    if isinstance(value, bool):
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # The last is torch's, for several numbers.
        return math.nan
