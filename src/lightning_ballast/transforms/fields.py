"""Makes a batch in which the field at a dotted path is replaced. Nothing is changed in place."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from lightning_ballast import names
from lightning_ballast.errors import ConfigurationError

_DEEPEST_HINT = 4


class _Absent(Exception):
    pass


def replaced(batch: Any, path: str, change: Callable[[Tensor], Tensor], *, optional: bool = False) -> Any:
    """Returns the batch with `change` applied to each tensor of the field at `path`.

    The path "" is the batch itself, and a part "*" is every item.

    >>> import torch
    >>> replaced(({"pos": torch.ones(1)}, "label"), "0.pos", torch.neg)
    ({'pos': tensor([-1.])}, 'label')
    """
    try:
        return _replaced(batch, path, path, change)
    except _Absent:
        if optional:
            return batch
        found = list(_tensor_paths(batch, "", _DEEPEST_HINT))
        found.sort(key=lambda candidate: not candidate.endswith(f".{path}"))
        raise ConfigurationError(
            f"The batch has no field {path!r}. Its tensors are at {names.listed(map(repr, found), 10) or 'no path'}. "
            "Correct the name, or list it in `optional` if only some batches have it."
        ) from None


def _replaced(node: Any, rest: str, path: str, change: Callable[[Tensor], Tensor]) -> Any:
    if node is None:
        raise _Absent
    if not rest and isinstance(node, Tensor):
        return change(node)
    if not rest and not isinstance(node, Mapping | list | tuple):
        raise ConfigurationError(f"The field {path!r} holds a {type(node).__name__}. Name a tensor, or a list of them.")
    items = _items(node)
    if rest.partition(".")[0] in getattr(type(node), "_fields", ()):  # a named tuple
        name, _, tail = rest.partition(".")
        rest = f"{node._fields.index(name)}.{tail}".rstrip(".")
    # A key may have dots of its own.
    head, _, tail = (rest, "", "") if rest in map(str, items) else (rest or "*").partition(".")
    chosen = {key: value for key, value in items.items() if head in ("*", str(key))}
    if not chosen and not isinstance(node, Tensor | Mapping | list | tuple) and hasattr(node, head):
        chosen = {head: getattr(node, head)}
    if not chosen and head != "*":
        raise _Absent
    return _with(node, {key: _replaced(value, tail, path, change) for key, value in chosen.items()})


def _items(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, Mapping):
        return node
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if _has_stores(node):
        kinds = (*node.node_types, *node.edge_types)
        return {kind if isinstance(kind, str) else "__".join(kind): node[kind] for kind in kinds}
    return {}


def _has_stores(node: Any) -> bool:
    """As PyTorch Geometric's `HeteroData` has: a mapping for each kind of node or edge, which a copy does not share."""
    return hasattr(type(node), "node_types") and hasattr(type(node), "edge_types")


def _with(node: Any, changes: Mapping[Any, Any]) -> Any:
    if isinstance(node, list | tuple):
        values = [changes.get(index, value) for index, value in enumerate(node)]
        return node._make(values) if hasattr(node, "_make") else type(node)(values)
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return {**node, **changes}
    try:
        twin = copy.copy(node)
    except KeyError:  # Python 3.10 asks the instance for `__getstate__`, and a dict may look that up as a key.
        twin = type(node)(node)
    if not hasattr(type(node), "__copy__") and not isinstance(node, Mapping):
        # An object may keep its attributes in a dict of its own, which the two would share.
        for name, value in getattr(twin, "__dict__", {}).items():
            vars(twin)[name] = copy.copy(value) if isinstance(value, dict) else value
    for key, value in changes.items():
        if isinstance(twin, MutableMapping):
            twin[key] = value
        elif key in (stores := _items(twin)):  # which cannot be replaced
            stores[key].update(value)
        else:
            (object.__setattr__ if dataclasses.is_dataclass(twin) else setattr)(twin, key, value)  # it may be frozen
    return twin


def _tensor_paths(node: Any, path: str, depth: int) -> Iterator[str]:
    if isinstance(node, Tensor):
        yield path
    elif depth:
        attributes = node.to_dict if hasattr(type(node), "to_dict") else lambda: getattr(node, "__dict__", {})
        for key, value in (_items(node) or attributes()).items():
            yield from _tensor_paths(value, f"{path}.{key}".lstrip("."), depth - 1)
