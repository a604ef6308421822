"""Buffers with `persistent=False`. Most are constants or caches, but some are state, such as the counts of experts."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ballast import names
from lightning_ballast.shardwise.copies import Copies
from lightning_ballast.strategy import Group
from lightning_ballast.strategy.fingerprints import Fingerprint, differing
from lightning_ballast.strategy.large_buffers import BufferCopy, LargeBuffers, write_
from lightning_ballast.strategy.shard import TensorSpec, is_plain, local_values

_TINY_BYTES = 2**12
"""A smaller buffer is copied in each step, with all others in one kernel, so no way of writing to it goes unseen."""
NO_PART_OF_A_BUFFER = {*vars(nn.Module()), "_current_fx_name", "_trainer"}
"""A module's other attributes may say something about its buffers, such as the length of a cache."""
_STORABLE = (int, float, bool, str, type(None), torch.Size, torch.dtype)

Tables = Sequence[tuple[Any, nn.Module, str]]
"""Each module's buffers, the module, and the prefix of its keys."""


class UnsavedCopy:
    """These buffers at one moment. Of a large one, it holds the copy that all features share."""

    def __init__(self, store: LargeBuffers) -> None:
        self._store = store
        self._objects: dict[str, Callable[[], Any]] = {}
        """Each gives the buffer itself. A tensor whose values are copied is not kept alive."""
        self._sources: dict[str, str] = {}
        """For each buffer that is copied, the name of its copy. Many layers may hold one table."""
        self._tiny, self._large = Copies({}), dict[str, BufferCopy]()
        self._specs: dict[str, TensorSpec] = {}
        self._is_exact, self._takes = False, 0

    def values(self) -> dict[str, Tensor | None]:
        """The copies, and None for a buffer that was None."""
        copies = self._tiny.values | {name: copy.values for name, copy in self._large.items()}
        empty = {name: None for name, get in self._objects.items() if name not in self._sources and get() is None}
        return empty | {name: copies[source] for name, source in self._sources.items()}

    def take(self, buffers: Mapping[str, Any], *, exact: bool) -> None:
        """Copies them anew. It reads an unwritten large one only if it is to be `exact`, and at doubling intervals."""
        self.release_large()
        if not buffers and not self._objects:
            return
        self._takes += 1
        self._objects, self._sources, self._is_exact = {}, {}, exact or self._takes.bit_count() == 1
        first_names: dict[int, str] = {}
        for name, buffer in buffers.items():
            if _can_be_copied(buffer):
                self._objects[name], self._sources[name] = weakref.ref(buffer), first_names.setdefault(id(buffer), name)
            else:
                self._objects[name] = _giving(buffer)
        values = {name: local_values(buffers[name]) for name in first_names.values()}
        tiny = {name: each for name, each in values.items() if each.nbytes < _TINY_BYTES}
        if (specs := {name: TensorSpec.of(each) for name, each in values.items()}) != self._specs:
            self._specs, self._tiny = specs, Copies(tiny, self._store)
        else:
            self._tiny.renew(tiny)
        if large := {name: each for name, each in values.items() if name not in tiny}:
            self._large = self._store.copies_of(large, trusting=not self._is_exact)

    def release_large(self) -> None:
        self._large = {}

    def put_back(self, tables: Tables, present: Mapping[str, Any]) -> set[str]:
        """Returns the prefixes of the modules in which a buffer had been replaced, added or removed.

        The former object comes back, since the new one may be another name for something that must not change.
        """
        earlier = {name: self._objects[name]() for name in self._specs}
        copies, replaced = self.values(), set()
        for name, spec in self._specs.items():
            if earlier[name] is None or not spec.fits(local_values(earlier[name])):
                earlier[name] = copies[name].to(spec.device, copy=True)  # type: ignore[union-attr]
        wanted = {name: get() for name, get in self._objects.items()}
        wanted |= {name: earlier[source] for name, source in self._sources.items()}
        modules = {prefix: part for _, part, prefix in tables}  # A wrapper has the name of what it wraps.
        for name in wanted.keys() | present.keys():
            prefix, key = _split(name)
            if prefix in modules and wanted.get(name, ...) is not present.get(name, ...):
                replaced.add(prefix)
                if name in wanted:
                    _set(modules[prefix], key, wanted[name])
                else:
                    delattr(modules[prefix], key)
        lives = {name: local_values(each) for name, each in earlier.items()}
        tiny = self._tiny.values
        for name in differing(_fingerprints(tiny), _fingerprints({name: lives[name] for name in tiny})):
            write_(lives[name], tiny[name])
        self._store.put_back({name: lives[name] for name in self._large}, self._large, trusted=not self._is_exact)
        return replaced


class UnsavedChanges:
    """Tells what of these buffers a checkpoint must hold: all that a new process would not have as it is.

    Make it before a checkpoint is loaded. A buffer that has been replaced may be a cache, whose module knows what it
    was made for, so the plain attributes that have changed in that module go with it.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module, buffers = module, unsaved_buffers(tables_of(module))
        self._objects = {name: weakref.ref(each) for name, each in buffers.items() if each is not None}
        self._attributes = {prefix: _storable(vars(part)) for _, part, prefix in tables_of(module)}
        values = {name: local_values(each) for name, each in buffers.items() if _can_be_copied(each)}
        self._tiny = Copies({name: each for name, each in values.items() if each.nbytes < _TINY_BYTES}).values
        self._large = _fingerprints({name: each for name, each in values.items() if name not in self._tiny})
        self._loaded: set[str] = set()
        self._looks = 0

    def look(self) -> None:
        """Finds a large table that a forward has built, or the engine has cast. Call it between any two steps."""
        self._looks += 1
        if self._looks > 16 and self._looks.bit_count() > 1:
            return
        for name, buffer in unsaved_buffers(tables_of(self._module)).items():
            if not _can_be_copied(buffer) or (values := local_values(buffer)).nbytes < _TINY_BYTES:
                continue
            if name in self._large:
                shape, dtype = self._large[name].kind
                is_new = values.shape == shape and values.dtype != dtype
            else:
                is_new = name not in self._tiny or not self._tiny[name].numel()
            if is_new and name not in self._loaded:
                self._large[name] = Fingerprint.of(values)

    def export(
        self,
        copies: Mapping[str, Tensor | None] | None = None,
        attributes_of: Callable[[str], Mapping[str, Any]] | None = None,
    ) -> dict[str, Any]:
        """This rank's changes, in host memory. They are the present ones, unless an earlier moment's are given."""
        tables = tables_of(self._module)
        buffers = unsaved_buffers(tables)
        lives = {name: local_values(each) for name, each in buffers.items() if each is None or _can_be_copied(each)}
        values = lives if copies is None else copies
        # A large copy may lie on the host, where reading it would take far longer.
        now = _fingerprints({name: each for name in self._large if (each := lives.get(name)) is not None})
        constant = self._large.keys() - differing(self._large, now)
        changed = {
            name for name, each in values.items() if name not in constant and not self._is_as_at_first(name, each)
        }
        replaced = {name for name in values if not self._is_the_first_object(name, buffers.get(name))}
        # The module will build such a table again, and must then find all that it knows of it as it was at first.
        rebuilt = {_split(name)[0] for name in replaced & constant}
        changed -= {name for name in replaced if _split(name)[0] in rebuilt}
        modules, attributes = {prefix: vars(part) for _, part, prefix in tables}, {}
        for prefix in {_split(name)[0] for name in changed & (replaced | self._loaded)} & modules.keys() - rebuilt:
            first, own = self._attributes.get(prefix, {}), attributes_of(prefix) if attributes_of else modules[prefix]
            attributes[prefix] = {key: each for key, each in _storable(own).items() if first.get(key, ...) != each}
        hosted = {id(each): _on_host(each) for name, each in values.items() if name in changed}
        return {"buffers": {name: hosted[id(values[name])] for name in sorted(changed)}, "attributes": attributes}

    def gathered(self, group: Group) -> list[dict[str, Any]]:
        """Every rank's present `export`. Call it on all ranks."""
        share_equal_values(exports := group.gather_objects(self.export()))
        return exports

    def load(self, saved: Mapping[str, Any], device: torch.device) -> None:
        """Takes what `export` gave on some rank. It passes over what has no place in this model."""
        tables = tables_of(self._module)
        buffers, modules = unsaved_buffers(tables), {prefix: part for _, part, prefix in tables}
        untouched = {
            name: each for name, each in self._tiny.items() if self._is_the_first_object(name, buffers.get(name))
        }
        for name, values in (untouched | saved["buffers"]).items():
            (prefix, key), live = _split(name), buffers.get(name)
            fits = values is not None and _can_be_copied(live) and local_values(live).shape == values.shape
            if prefix in saved["attributes"] and name in saved["buffers"] and (live is None or type(live) is Tensor):
                if prefix in modules and (name in buffers or not hasattr(modules[prefix], key)):
                    like = live if fits else None
                    _set(modules[prefix], key, None if values is None else _placed(values, like, device))
            elif fits and not torch.equal(local_values(live).cpu(), values.to(local_values(live).dtype)):
                write_(local_values(live), values)
        for prefix in saved["attributes"].keys() & modules.keys():
            vars(modules[prefix]).update(saved["attributes"][prefix])
        self._loaded |= {name for name in saved["buffers"] if _split(name)[0] in saved["attributes"]}

    def _is_the_first_object(self, name: str, buffer: Any) -> bool:
        if name not in self._objects:
            return buffer is None
        return buffer is not None and self._objects[name]() is buffer

    def _is_as_at_first(self, name: str, values: Tensor | None) -> bool:
        if values is None:
            return name not in self._objects
        first = self._tiny.get(name)
        return first is not None and first.shape == values.shape and torch.equal(first.to(values.dtype), values.cpu())


def unsaved_buffers(tables: Tables) -> dict[str, Any]:
    return {
        prefix + key: table[key]
        for table, part, prefix in tables
        if table
        for key in part._non_persistent_buffers_set
        if key in table
    }


def share_equal_values(exports: Sequence[dict[str, Any]]) -> None:
    """Has the ranks' exports share rank 0's tensors where they are equal, so that a file holds those once."""
    first, *others = (each["buffers"] for each in exports)
    for buffers in others:
        for name, values in buffers.items():
            if values is not None and first.get(name) is not None and torch.equal(values, first[name]):
                buffers[name] = first[name]


def tables_of(module: nn.Module) -> Tables:
    """Each module once, under its first name. The ids stand in for a metric's hash, which reads all its states."""
    tables: dict[int, tuple[Any, nn.Module, str]] = {}
    for path, part in names.named_modules(module):
        tables.setdefault(id(part), (part._buffers, part, f"{path}." if path else ""))
    return list(tables.values())


def _can_be_copied(buffer: Any) -> bool:
    """Any other, such as a sparse one, counts as a constant for as long as it is not replaced."""
    values = local_values(buffer)
    return type(values) is Tensor and is_plain(values) and not values.is_meta


def _giving(value: Any) -> Callable[[], Any]:
    return lambda: value


def _fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, Fingerprint]:
    return {name: Fingerprint.of(each) for name, each in tensors.items()}


def _split(name: str) -> tuple[str, str]:
    path, dot, key = name.rpartition(".")
    return path + dot, key


def _set(module: nn.Module, key: str, value: Tensor | None) -> None:
    module._buffers[key] = value
    module._non_persistent_buffers_set.add(key)


def _placed(values: Tensor, like: Tensor | None, device: torch.device) -> Tensor:
    return values.to(device, copy=True) if like is None else values.to(like.device, like.dtype, copy=True)


def _on_host(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.detach().to("cpu", copy=True)


def _storable(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in attributes.items()
        if key not in NO_PART_OF_A_BUFFER
        and all(type(each) in _STORABLE for each in (value if type(value) is tuple else [value]))
    }
