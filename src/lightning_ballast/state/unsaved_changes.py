"""What a checkpoint holds of the buffers with `persistent=False`: all that a new process would not have as it is."""

import hashlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ballast.files import bytes_of
from lightning_ballast.shardwise.copies import Copies
from lightning_ballast.state.unsaved import (
    NO_PART_OF_A_BUFFER,
    TINY_BYTES,
    can_be_copied,
    describing,
    fingerprints_of,
    is_plain_value,
    prefix_and_key,
    set_unsaved,
    tables_of,
    unsaved_buffers,
)
from lightning_ballast.strategy import Group
from lightning_ballast.strategy.fingerprints import Fingerprint, differing
from lightning_ballast.strategy.large_buffers import write_
from lightning_ballast.strategy.shard import local_values

_CASTS = (torch.bfloat16, torch.float16)
"""An engine may cast the buffers to one of these in its first forward, which leaves a constant a constant."""
_STORABLE = (int, float, bool, str, type(None), torch.Size, torch.dtype, Tensor)


class UnsavedChanges:
    """Knows these buffers as the model was made, so make it before a checkpoint is loaded.

    A buffer that has changed may be a cache, and its module may know what it was made for. So the plain
    attributes that have changed in that module are saved with it.
    """

    def __init__(self, module: nn.Module) -> None:
        tables = tables_of(module)
        self._module, buffers = module, unsaved_buffers(tables)
        self._objects = {name: weakref.ref(each) for name, each in buffers.items() if each is not None}
        self._attributes = {prefix: _summaries(vars(part)) for _, part, prefix in tables}
        values = _values_of(buffers)
        self._tiny = Copies({name: each for name, each in values.items() if each.nbytes < TINY_BYTES}).values
        large = {name: each for name, each in values.items() if name not in self._tiny}
        self._large = [fingerprints_of(large), *(_fingerprints_as(dtype, large) for dtype in _CASTS)]
        self._loaded: set[str] = set()
        """These are no new process's own, even where this model had the same values before the load."""

    def export(
        self,
        copies: Mapping[str, Tensor | None] | None = None,
        attributes_of: Callable[[str], Mapping[str, Any]] | None = None,
    ) -> dict[str, Any]:
        """This rank's changes, in host memory. They are the present ones, unless an earlier moment's are given."""
        tables = tables_of(self._module)
        buffers, modules = unsaved_buffers(tables), {prefix: vars(part) for _, part, prefix in tables}
        lives = _values_of(buffers)
        if copies is None:
            copies = lives | {name: None for name, each in buffers.items() if each is None}
        # A large copy may lie on the host, where reading it would take far longer.
        now = fingerprints_of({name: lives[name] for name in self._large[0].keys() & lives.keys()})
        constant = {name for first in self._large for name in first.keys() - differing(first, now)}
        changed = {name for name in copies.keys() - constant if not self._is_as_at_first(name, copies[name])}
        changed |= self._loaded & copies.keys()
        replaced = {name for name in copies if not self._is_the_first_object(name, buffers.get(name))}
        prefixes = describing(changed, changed & replaced) & modules.keys()
        # With its attributes back, a module would not build its tables again.
        replaced = {name for name in replaced if prefix_and_key(name)[0] in prefixes}
        hosted = {id(copies[name]): _on_host(copies[name]) for name in changed | replaced}
        return {
            "buffers": {name: hosted[id(copies[name])] for name in sorted(changed | replaced)},
            "replaced": sorted(replaced),
            "attributes": {
                prefix: self._changed_attributes(prefix, attributes_of(prefix) if attributes_of else modules[prefix])
                for prefix in sorted(prefixes)
            },
        }

    def load(self, saved: Mapping[str, Any], device: torch.device) -> None:
        """Takes what `export` gave on some rank. It passes over what has no place in this model."""
        tables = tables_of(self._module)
        buffers, modules = unsaved_buffers(tables), {prefix: part for _, part, prefix in tables}
        lives = _values_of(buffers)
        first = {name: each for name, each in self._tiny.items() if self._is_the_first_object(name, buffers.get(name))}
        for name, values in (first | saved["buffers"]).items():
            prefix, key = prefix_and_key(name)
            has_room = name in buffers or (prefix in modules and not hasattr(modules[prefix], key))
            fitting = (
                lives[name] if name in lives and values is not None and lives[name].shape == values.shape else None
            )
            if name in saved["replaced"] and has_room and buffers.get(name) is lives.get(name):  # It is no DTensor.
                new = None if values is None else values.to(device if fitting is None else fitting, copy=True)
                set_unsaved(modules[prefix], key, new)
            elif fitting is not None and not torch.equal(fitting.cpu(), values.to(fitting.dtype)):
                write_(fitting, values)
        for prefix in saved["attributes"].keys() & modules.keys():
            vars(modules[prefix]).update(saved["attributes"][prefix])
            for key in saved["attributes"][prefix]:
                self._attributes.get(prefix, {}).pop(key, None)
        self._loaded = set(saved["buffers"])

    def load_own(self, exports: Sequence[Mapping[str, Any]], group: Group) -> None:
        """Takes this rank's export, or the first if the number of ranks has changed."""
        if exports:
            self.load(exports[group.rank if len(exports) == group.size else 0], group.device)

    def _is_the_first_object(self, name: str, buffer: Any) -> bool:
        if name not in self._objects:
            return buffer is None
        return buffer is not None and self._objects[name]() is buffer

    def _is_as_at_first(self, name: str, values: Tensor | None) -> bool:
        if values is None:
            return name not in self._objects
        first = self._tiny.get(name)
        return first is not None and first.shape == values.shape and torch.equal(first.to(values.dtype), values.cpu())

    def _changed_attributes(self, prefix: str, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """All of them or none, since a flag must not tell of an object that the resumed module lacks."""
        first = self._attributes.get(prefix, {})
        changed = {key: attributes[key] for key, now in _summaries(attributes).items() if first.get(key) != now}
        if not all(map(_is_storable, changed.values())):
            return {}
        return {key: _on_host(value) if isinstance(value, Tensor) else value for key, value in changed.items()}


def gather_exports(own: dict[str, Any], group: Group) -> list[dict[str, Any]]:
    """Every rank's export. Equal values, as of a table in each layer of each rank, are sent and stored once."""
    digests = {name: _digest(values) for name, values in own["buffers"].items()}
    exports = group.gather_objects(own | {"buffers": digests})
    earlier = {digest for each in exports[: group.rank] for digest in each["buffers"].values()}
    known = {digest: own["buffers"][name] for name, digest in digests.items()}
    for new in group.gather_objects({digest: known[digest] for digest in known.keys() - earlier}):
        known |= new
    return [each | {"buffers": {name: known[digest] for name, digest in each["buffers"].items()}} for each in exports]


def _digest(values: Tensor | None) -> str:
    if values is None:
        return ""
    return f"{values.dtype} {values.shape} {hashlib.sha256(bytes_of(values.contiguous())).hexdigest()}"


def _fingerprints_as(dtype: torch.dtype, tensors: Mapping[str, Tensor]) -> dict[str, Fingerprint]:
    return {name: Fingerprint.of(each.detach().to(dtype)) for name, each in tensors.items() if each.is_floating_point()}


def _values_of(buffers: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: local_values(each) for name, each in buffers.items() if can_be_copied(each)}


def _on_host(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.detach().to("cpu", copy=True)


def _is_storable(value: Any) -> bool:
    if type(value) is tuple:
        return all(type(each) is not Tensor and _is_storable(each) for each in value)
    return type(value) in _STORABLE and is_plain_value(value)


def _summaries(attributes: Mapping[str, Any]) -> dict[str, tuple[type, Any]]:
    """What tells whether each attribute has been assigned anew, without keeping a large object alive."""
    return {
        key: (type(value), value if _is_storable(value) and not isinstance(value, Tensor) else id(value))
        for key, value in attributes.items()
        if key not in NO_PART_OF_A_BUFFER
    }
