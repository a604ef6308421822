"""Keeps what was built from a model's tensors from step to step, and notices when the model has changed."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from operator import is_not
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from lightning_ballast import names
from lightning_ballast.classes import is_a
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.strategy.shard import CacheKey, Layout, Shard
from lightning_ballast.strategy.versions import of_torch

_Built = TypeVar("_Built")


class Cache(Generic[_Built]):
    """The result of `build`, which is built anew when one of the `keys` gives another value than it last did."""

    def __init__(self, build: Callable[[], _Built], keys: Iterable[CacheKey] = ()) -> None:
        self._build, self._keys = build, dict.fromkeys(keys)  # A key that many shards share is asked only once.
        self._values: list[object] | None = None

    def add_key(self, key: CacheKey) -> None:
        """Adds a key, for one more input of `build`. The next `get` builds anew."""
        self._keys[key] = self._values = None

    def get(self) -> _Built:
        if (values := [key() for key in self._keys]) != self._values:
            self._built, self._values = self._build(), values
        return self._built


class Contents:
    """The objects that some of the modules' tables, such as `_modules`, held when this was made."""

    def __init__(self, tables: Iterable[Any]) -> None:
        tables = list(tables)
        self._views = [table.values() for table in tables if isinstance(table, dict)]
        self._scripted = [table for table in tables if not isinstance(table, dict)]  # TorchScript's have no views.
        self._held = self._list()

    def have_changed(self) -> bool:
        held = self._list()
        # With 1,000 tensors, the kept views and `map` take a third of the time that a comprehension does.
        return len(held) != len(self._held) or any(map(is_not, held, self._held))

    def _list(self) -> list[object]:
        return [*chain.from_iterable(self._views), *(each for table in self._scripted for each in table.values())]


class ModelWatcher:
    """Finds a model's tensors by name, and gives each shard its `cache_key`.

    Engines, optimizers and the user's code replace storage, parameters, buffers and whole modules. To find out takes a
    pass over the model. So each check runs only if its result is asked for, and at most once between two calls of
    `expire`.

    The keys hold addresses. A cached view keeps the old memory alive, so no new tensor can have its address, and a
    cached parameter follows its own storage. A weight that is only reshaped in its own memory does not count as moved.
    """

    def __init__(
        self,
        root: nn.Module,
        locate: Callable[[nn.Parameter], tuple[Layout, Callable[[], Tensor]]],
        holder_of: Callable[[nn.Parameter], tuple[Tensor, str | None]],
    ) -> None:
        self._root, self._locate, self._holder_of = root, locate, holder_of
        self._expiries = self._replacements = 0
        self._submodules: Contents | None = None
        self._known_parameters: deque[Contents] = deque(maxlen=2)
        """FSDP's tables go back and forth between two states, as it gathers its weights and frees them."""
        self._parameters: dict[str, nn.Parameter] = {}
        self._layouts: dict[str, Layout] = {}
        self._reads: dict[str, Callable[[], Tensor]] = {}
        self._lost: set[str] = set()
        self._knows_all_addresses = True
        self._buffer_names: set[str] = set()

        self._submodules_key = self._until_expiry(self._check_submodules)
        self._parameters_key = self._until_expiry(self._check_parameters)
        self._weights_key = self._until_expiry(self._read_weights_key)
        self._buffers_key = self._until_expiry(self._read_buffers_key)
        self._holders = Cache(self._list_holders, [self._parameters_key])
        self._buffer_slots = Cache(self._list_buffer_slots, [self._submodules_key, lambda: len(self._buffer_names)])

    def expire(self) -> None:
        """Has the checks run again when next asked. Call it where other code may have changed the model."""
        self._expiries += 1

    def follow_replacements(self) -> None:
        """Finds each new parameter under the name of the old one, so call it before that can be renamed."""
        self._parameters_key()

    @property
    def lost(self) -> set[str]:
        """The weights whose replacements are laid out otherwise. Only a feature that reads one is refused."""
        self.follow_replacements()
        return self._lost

    def weight(self, name: str, aliases: tuple[str, ...], parameter: nn.Parameter) -> Shard:
        """A shard that goes on to a parameter that takes this one's place, as in a new copy of a target network."""
        self._parameters[name] = parameter
        self._layouts[name], self._reads[name] = self._locate(parameter)
        key = self._weights_key if _has_an_address(*self._holder_of(parameter)) else object
        return Shard(name, self._layouts[name], partial(self._read_weight, name), aliases, parameter, key)

    def buffer_key(self, name: str) -> CacheKey:
        self._buffer_names.add(name)
        return self._buffers_key

    def read_buffer(self, name: str) -> Any:
        """The buffer that has that clean name now, or None."""
        table, key = self._find_buffer(name)
        return table[key] if table else None

    def _until_expiry(self, check: Callable[[], object]) -> CacheKey:
        return Cache(check, [lambda: self._expiries]).get

    def _check_submodules(self) -> Contents:
        if self._submodules is None or self._submodules.have_changed():
            self._submodules = Contents(part._modules for part in self._root.modules())
            self._known_parameters.clear()
        return self._submodules

    def _check_parameters(self) -> int:
        self._submodules_key()
        if self._parameters and all(known.have_changed() for known in self._known_parameters):
            if replaced := self._find_replaced():
                self._known_parameters.clear()
                self._follow(replaced)
            self._known_parameters.appendleft(Contents(part._parameters for part in self._root.modules()))
        return self._replacements

    def _find_replaced(self) -> dict[str, nn.Parameter]:
        """The new parameters by name. Pruning only renames one, and FSDP1 may leave a plain view in its place."""
        present = {names.clean(name): each for name, each in self._root.named_parameters(remove_duplicate=False)}
        kept = {id(parameter) for parameter in present.values()}
        found = {name: present.get(name) for name, parameter in self._parameters.items() if id(parameter) not in kept}
        gathered = _gathered_ids(self._root) if found else set()
        return {name: new for name, new in found.items() if isinstance(new, nn.Parameter) and id(new) not in gathered}

    def _follow(self, replaced: dict[str, nn.Parameter]) -> None:
        self._replacements += 1
        self._parameters |= replaced
        for name, parameter in replaced.items():
            layout, self._reads[name] = self._locate(parameter)
            (self._lost.discard if layout == self._layouts[name] else self._lost.add)(name)
            self._knows_all_addresses &= _has_an_address(*self._holder_of(parameter))

    def _read_weight(self, name: str) -> Tensor:
        if name in self.lost:
            _refuse(name)
        return self._reads[name]()

    def _list_holders(self) -> tuple[list[Tensor], list[tuple[Tensor, str]]]:
        """The tensors that hold weights, and those that have such a tensor as an attribute. Many may share one."""
        holders = dict(self._holder_of(parameter) for parameter in self._parameters.values())
        watched = [(holder, attribute) for holder, attribute in holders.items() if _has_an_address(holder, attribute)]
        return [holder for holder, key in watched if key is None], [(holder, key) for holder, key in watched if key]

    def _read_weights_key(self) -> object:
        tensors, owners = self._holders.get()
        if not self._knows_all_addresses:
            return object()
        addresses = [tensor.data_ptr() for tensor in tensors]
        return self._replacements, addresses, [getattr(owner, key, owner).data_ptr() for owner, key in owners]

    def _find_buffer(self, name: str) -> tuple[Any, str]:
        """The table of a buffer, which is empty if that has gone, and its key there. The way may pass wrappers."""
        *parts, key = name.split(".")
        module = self._root
        while parts or key not in module._buffers:
            children = module._modules
            wrapped = next((part for part in names.WRAPPER_PARTS if part in children), None)
            part = parts.pop(0) if parts and parts[0] in children else wrapped
            if part is None or (child := children[part]) is None:
                return {}, key
            module = child
        return module._buffers, key

    def _list_buffer_slots(self) -> list[tuple[dict[str, Any], str]]:
        """Each buffer's table and key. TorchScript keeps its tables in C++, so its buffers count as moved each time."""
        slots = (self._find_buffer(name) for name in self._buffer_names)
        return [(table if isinstance(table, dict) else {}, key) for table, key in slots]

    def _read_buffers_key(self) -> object:
        buffers: list[Any] = [table.get(key) for table, key in self._buffer_slots.get()]
        if not all(type(buffer) is Tensor and buffer.layout is torch.strided for buffer in buffers):
            return object()
        # A transpose has the address of its original, and perhaps its shape too.
        return [(buffer.data_ptr(), buffer.shape, buffer.stride()) for buffer in buffers]


def _has_an_address(holder: Tensor, attribute: str | None) -> bool:
    """Whether `data_ptr` tells where its values lie. A sparse tensor has none, and a subclass may only wrap others."""
    tensor = holder if attribute is None else getattr(holder, attribute, holder)
    kind = type(tensor)
    is_ordinary = issubclass(kind, nn.Parameter) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return (kind is Tensor or is_ordinary) and tensor.layout == torch.strided


def _gathered_ids(root: nn.Module) -> set[int]:
    """The ids of the parameters that FSDP2 puts in the place of its shards, while it has gathered a unit."""
    units: list[Any] = [unit for unit in root.modules() if is_a(unit, "FSDPModule")]
    sets = (each for unit in units for each in of_torch.fsdp2_parameter_sets(unit._get_fsdp_state()))
    keys = "_unsharded_param", "_sharded_post_forward_param"
    return {id(getattr(member, key, None)) for each in sets for member in each.fsdp_params for key in keys}


def _refuse(name: str) -> NoReturn:
    raise UnsupportedError(
        f"{name} was replaced in mid-run by a parameter that has another shape or is not sharded as it was, so no "
        "average, teacher, rollback or checkpoint of Ballast's can reach it. Replace it in `configure_model` or "
        "earlier, or copy the values in place, as `load_state_dict` does without `assign=True`."
    )
