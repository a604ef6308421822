"""Notices parameters that have left the model in mid-run, since a write to those no longer reaches it."""

from collections.abc import Mapping
from itertools import chain
from operator import is_, methodcaller
from typing import Any

from torch import nn

from lightning_ballast import log, names


class Replacements:
    """It only warns, because a run that replaces a part, such as a target network, may well be healthy."""

    def __init__(self, module: nn.Module, parameters: Mapping[str, nn.Parameter]) -> None:
        self._module, self._parameters = module, parameters
        self._tables: list[Any] = []
        """The dicts in which the modules keep their parameters and their submodules."""
        self._entries: list[Any] | None = None
        self._has_warned = False

    def warn_once(self) -> None:
        """Call it while no weights are gathered, since FSDP puts those in the parameters' places."""
        if self._has_warned or self._is_unchanged():
            return
        self._tables = [table for part in self._module.modules() for table in (part._parameters, part._modules)]
        self._entries = self._present_entries()
        if replaced := self._replaced():
            self._has_warned = True
            log.warning(
                f"{names.listed(replaced)} were replaced after the run had started. Ballast still follows the old "
                "parameters, so no average, teacher or rollback reaches the new ones. Replace them in "
                "`configure_model` or earlier, or copy the values in place, as `load_state_dict` does without "
                "`assign=True`."
            )

    def _is_unchanged(self) -> bool:
        """A teacher is written at every step, so this has no loop in Python."""
        before, now = self._entries, self._present_entries()
        return before is not None and len(before) == len(now) and all(map(is_, before, now))

    def _present_entries(self) -> list[Any]:
        return list(chain.from_iterable(map(methodcaller("values"), self._tables)))

    def _replaced(self) -> list[str]:
        """Pruning only renames a parameter, and FSDP1 may leave a plain view in the place of one."""
        present = {names.clean(name): each for name, each in self._module.named_parameters(remove_duplicate=False)}
        kept = set(map(id, present.values()))
        gone = [name for name, parameter in self._parameters.items() if id(parameter) not in kept]
        return [name for name in gone if isinstance(present.get(name), nn.Parameter)]
