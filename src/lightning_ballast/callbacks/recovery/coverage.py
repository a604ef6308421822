"""Which weights and optimizers the snapshots hold. A large frozen base is left out for as long as it stays still."""

from collections.abc import Collection
from weakref import WeakSet

from lightning_ballast import log, names
from lightning_ballast.core import Run, Step
from lightning_ballast.core.training_state import Scope
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.strategy.blanks import is_plain
from lightning_ballast.strategy.samples import Sample


class Coverage:
    def __init__(self, run: Run, excluded: Collection[str]) -> None:
        self._adapter = adapter = run.adapter
        candidates = {
            name: shard
            for name, shard in adapter.weights.items()
            if name not in excluded and name not in adapter.updates.constant
        }
        if odd := [name for name, shard in candidates.items() if shard.trainable and not is_plain(shard.read())]:
            raise UnsupportedError(f"SpikeRollback cannot copy {names.listed(odd)}. Make a weight that trains dense.")
        sizes = {name: shard.layout.numel for name, shard in candidates.items() if is_plain(shard.read())}
        frozen = [name for name in sizes if not candidates[name].trainable and name not in run.flags.switched_off]
        # A frozen part that is no larger than the rest costs little, and may be a teacher that the module updates.
        is_large = 2 * sum(sizes[name] for name in frozen) > sum(sizes.values())
        self._left_out = {name: adapter.parameters[name] for name in frozen if is_large}
        self._weights = sizes.keys() - self._left_out.keys()
        self._sample = Sample((candidates[name] for name in self._left_out), adapter.group.device)
        self._optimizers = WeakSet(run.host.optimizers)
        self._numbers = set(adapter.updates.state.numbers())

    def everything(self) -> Scope:
        return Scope(frozenset(self._weights), frozenset(self._numbers))

    def about_to_change(self, step: Step) -> Scope | None:
        """A new optimizer, and weights that the user's code has thawed. Their values are still the old ones."""
        thawed, numbers = [], set()
        if any(parameter.requires_grad for parameter in self._left_out.values()):
            thawed = [name for name, parameter in self._left_out.items() if parameter.requires_grad]
        if step.optimizer not in self._optimizers:
            self._optimizers.add(step.optimizer)
            numbers = self._adapter.updates.state.numbers().keys() - self._numbers
        return self._add(thawed, numbers)

    def found_changed(self) -> Scope | None:
        """Frozen weights that the user's code has written to. Call it on all ranks."""
        if not self._left_out:
            return None
        here = set(self._sample.changed())
        anywhere = self._adapter.group.any([name in here for name in self._left_out])
        if changed := [name for name, flag in zip(self._left_out, anywhere, strict=True) if flag]:
            log.info(f"{names.listed(changed, 3)} are frozen and yet change, so snapshots hold them from now on.")
        return self._add(changed, set())

    def _add(self, weights: list[str], numbers: set[int]) -> Scope | None:
        if not weights and not numbers:
            return None
        for name in weights:
            del self._left_out[name]
        self._weights.update(weights)
        self._numbers |= numbers
        return Scope(frozenset(weights), frozenset(numbers), with_the_rest=False)
