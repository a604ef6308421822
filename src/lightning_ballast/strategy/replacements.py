"""Follows a name to a parameter that takes another's place in mid-run, as in a new copy of a target network."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import methodcaller
from typing import Any, NoReturn

from torch import Tensor, nn

from lightning_ballast import names
from lightning_ballast.classes import is_a
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.strategy.model import Located
from lightning_ballast.strategy.shard import Shard
from lightning_ballast.strategy.versions import of_torch
from lightning_ballast.strategy.whereabouts import Addresses

_VALUES = methodcaller("values")


class Replacements:
    """A successor that is laid out otherwise cannot be followed. Only a feature that then reads it is refused."""

    def __init__(
        self,
        module: nn.Module,
        locate: Callable[[nn.Parameter], Located],
        holder_of: Callable[[nn.Parameter], tuple[Tensor, str | None]],
    ) -> None:
        self._module, self._locate, self._holder_of = module, locate, holder_of
        self._shards: Mapping[str, Shard] = {}
        self._reads: dict[str, Callable[[], Tensor]] = {}
        self._successors: dict[str, nn.Parameter] = {}
        self.lost: set[str] = set()
        """The names that cannot be followed."""
        self._tables: list[Any] = []
        """The dicts in which the modules keep their parameters and their submodules."""
        self._known_ids: deque[list[int]] = deque(maxlen=2)
        """FSDP's tables go back and forth between two states, as it gathers its weights and frees them."""
        self._kept: deque[list[Any]] = deque(maxlen=2)
        """The entries with those ids stay alive, so that no new one can have the id of one of them."""

    def following(self, shards: Mapping[str, Shard]) -> dict[str, Shard]:
        """Returns shards whose `read` gives what the last `look` has found under their name."""
        self._shards, self._reads = shards, {name: shard.read for name, shard in shards.items()}
        return {name: replace(shard, read=partial(self._read, name)) for name, shard in shards.items()}

    def look(self) -> None:
        """It runs in every step, so it makes no call unless something has changed."""
        if not self._shards or [*map(id, chain(*map(_VALUES, self._tables)))] in self._known_ids:
            return
        self._tables = [table for part in self._module.modules() for table in (part._parameters, part._modules)]
        if replaced := self._replaced():
            self._known_ids.clear()
            self._kept.clear()
            self._follow(replaced)
        self._kept.append(entries := [entry for table in self._tables for entry in table.values()])
        self._known_ids.append(list(map(id, entries)))

    def _read(self, name: str) -> Tensor:
        return self._reads[name]()

    def _replaced(self) -> dict[str, nn.Parameter]:
        """Pruning only renames a parameter, and FSDP1 may leave a plain view in the place of one."""
        present = {names.clean(name): each for name, each in self._module.named_parameters(remove_duplicate=False)}
        kept = set(map(id, present.values()))
        last = {name: self._successors.get(name, shard.parameter) for name, shard in self._shards.items()}
        found = {name: present.get(name) for name, parameter in last.items() if id(parameter) not in kept}
        gathered = self._gathered_ids() if found else set()
        return {name: new for name, new in found.items() if isinstance(new, nn.Parameter) and id(new) not in gathered}

    def _gathered_ids(self) -> set[int]:
        """FSDP2 puts another parameter in the place of a shard, for as long as it has gathered the unit."""
        units: list[Any] = [unit for unit in self._module.modules() if is_a(unit, "FSDPModule")]
        sets = (each for unit in units for each in of_torch.fsdp2_parameter_sets(unit._get_fsdp_state()))
        return {id(getattr(member, "_unsharded_param", None)) for each in sets for member in each.fsdp_params}

    def _follow(self, replaced: Mapping[str, nn.Parameter]) -> None:
        self._successors |= replaced
        for name, parameter in replaced.items():
            layout, read = self._locate(parameter)
            fits = layout == self._shards[name].layout
            self._reads[name] = read if fits else partial(_refuse, name)
            (self.lost.discard if fits else self.lost.add)(name)
        addresses = Addresses()
        watched = {addresses.watch(*self._holder_of(parameter)) for parameter in self._successors.values()}
        for whereabouts in {shard.whereabouts for shard in self._shards.values()}:
            if isinstance(whereabouts, Addresses):
                whereabouts.follow(object if object in watched else addresses)


def _refuse(name: str) -> NoReturn:
    raise UnsupportedError(
        f"{name} was replaced in mid-run by a parameter that has another shape or is not sharded as it was, so no "
        "average, teacher, rollback or checkpoint of Ballast's can reach it. Replace it in `configure_model` or "
        "earlier, or copy the values in place, as `load_state_dict` does without `assign=True`."
    )
