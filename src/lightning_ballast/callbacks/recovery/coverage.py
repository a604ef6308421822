"""Which parts of the state the snapshots hold. A large frozen base is left out for as long as it stays still."""

from collections.abc import Collection
from weakref import WeakSet

from torch.optim import Optimizer

from lightning_ballast import log, names
from lightning_ballast.core import Run, Step
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.state import ModuleState, OptimizerState, Rewindable, StepHistory, TrainingState, Weights
from lightning_ballast.strategy.blanks import is_plain
from lightning_ballast.strategy.changes import Fingerprints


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
        self._sample = Fingerprints.sampling(candidates[name] for name in self._left_out)
        self._known: WeakSet[Optimizer] = WeakSet()
        self._optimizers: dict[str, Rewindable] = {}
        self._add([], adapter.updates.optimizers())
        self._stepping = WeakSet(run.host.optimizers)
        features = [phases for phases in run.phases.values() if isinstance(phases, Rewindable)]
        self._the_rest = {
            "buffer": ModuleState(adapter.module, excluded),
            **{f"feature {index}": feature for index, feature in enumerate(features)},
            "history": StepHistory(adapter.updates),
        }

    def everything(self) -> TrainingState:
        return TrainingState({"weight": Weights(self._adapter, self._weights), **self._optimizers, **self._the_rest})

    def about_to_change(self, step: Step) -> TrainingState | None:
        """A new optimizer, and weights that the user's code has thawed. Their values are still the old ones."""
        thawed, optimizers = [name for name, parameter in self._left_out.items() if parameter.requires_grad], []
        if step.optimizer not in self._stepping:
            self._stepping.add(step.optimizer)
            optimizers = [each for each in self._adapter.updates.optimizers() if each not in self._known]
        return self._add(thawed, optimizers)

    def found_changed(self) -> TrainingState | None:
        """Frozen weights that the user's code has written to. Call it on all ranks."""
        if not self._left_out:
            return None
        here = set(self._sample.changed())
        anywhere = self._adapter.group.any([name in here for name in self._left_out])
        if changed := [name for name, flag in zip(self._left_out, anywhere, strict=True) if flag]:
            log.info(f"{names.listed(changed, 3)} are frozen and yet change, so snapshots hold them from now on.")
        return self._add(changed, [])

    def _add(self, weights: list[str], optimizers: list[Optimizer]) -> TrainingState | None:
        """Returns the parts that have joined."""
        if not weights and not optimizers:
            return None
        for name in weights:
            del self._left_out[name]
        self._weights.update(weights)
        self._known.update(optimizers)
        numbered = enumerate(optimizers, len(self._optimizers))
        joined = {f"optimizer {index}": OptimizerState(self._adapter.updates, each) for index, each in numbered}
        self._optimizers |= joined
        return TrainingState({"weight": Weights(self._adapter, weights), **joined})
