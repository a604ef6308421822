"""The parts of one model, by the names that users give them."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from lightning_ballast import names
from lightning_ballast.strategy import ShardedModel


@dataclass(frozen=True)
class Part:
    label: str
    contents: frozenset[str]
    """Its parameters, buffers and modules."""


class ModelParts:
    def __init__(self, model: ShardedModel) -> None:
        self.weights, self._buffers = model.weights, model.buffers.keys()
        self.modules: dict[str, list[nn.Module]] = {}
        for path, module in names.named_modules(model.module):
            if path:
                self.modules.setdefault(path, []).append(module)
        tensors = model.tensors
        self._index = names.NameMap([*tensors, *self.modules], model.name_map)
        self._module_order = {path: place for place, path in enumerate(self.modules)}
        self._tensor_order = {name: place for place, name in enumerate(tensors)}

    def select(self, pattern: str, *, argument: str) -> frozenset[str]:
        """Returns the parameters, buffers and modules that a name or a glob stands for."""
        return self._with_owners(self._index.inside(self._index.matching(pattern, argument=argument)))

    def in_order(self, items: Iterable[str | list[str]], *, argument: str, top_down: bool = False) -> list[Part]:
        """A pattern gives a part for each of its outermost matches, in the model's order. A list is one part."""
        parts = []
        for item in items:
            if isinstance(item, str):
                paths = sorted(self._outermost(item, argument), key=self._place, reverse=top_down)
                parts += [Part(path, self._with_owners(self._index.inside([path]))) for path in paths]
            else:
                contents = frozenset().union(*(self.select(pattern, argument=argument) for pattern in item))
                parts.append(Part("+".join(item), contents))
        return parts

    def _outermost(self, pattern: str, argument: str) -> list[str]:
        matches = set(self._index.matching(pattern, argument=argument))
        return [path for path in matches if matches.isdisjoint(names.paths_to(path)[:-1])]

    def _place(self, path: str) -> tuple[int, int, str]:
        """A module's tensors come directly after it, in the order of their registration."""
        module = path if path in self.modules else path.rpartition(".")[0]
        return self._module_order.get(module, -1), self._tensor_order.get(path, -1), path

    def _with_owners(self, selected: set[str]) -> frozenset[str]:
        """Only evaluation mode stops BatchNorm from writing to its statistics."""
        owners = {name.rpartition(".")[0] for name in selected if name in self._buffers}
        return frozenset(selected | (owners - {""}))
