"""Raises the learning rate of what has just thawed, from near zero to that of its group."""

from collections.abc import Collection, Hashable, Mapping, Sequence

from lightning_ballast import log, names
from lightning_ballast.callbacks.freezing.memory import Memory
from lightning_ballast.core import Run, Step
from lightning_ballast.errors import ConfigurationError

_WAY_OUT = "Give each part groups of its own, as `lb.layerwise_groups` does, or remove `warmup_steps`."


class Warmup:
    """Counts the steps of each parameter since its thaw, and asks for a lower rate for its group until they suffice."""

    def __init__(self, run: Run, steps: int, memory: Memory) -> None:
        self._run, self._steps, self._memory = run, steps, memory
        self._thawed: set[str] = set()
        """The parameters that are warming up."""
        self._has_warned = False

    def check_groups(self, thaws: Mapping[str, Sequence[Hashable]]) -> None:
        """An optimizer has one rate for a group, so all that trains in it must thaw together."""
        adapter = self._run.adapter
        for optimizer in self._run.host.optimizers:
            for group, held in adapter.named_groups(optimizer):
                trained = [name for name in held if name not in adapter.weights or adapter.weights[name].trainable]
                if (first := next((name for name in trained if name in thaws), None)) is None:
                    continue
                if group.get("lr") is None:
                    raise ConfigurationError(
                        f"{type(optimizer).__name__} has no learning rate for {first} that could warm up. Give it one, "
                        "or remove `warmup_steps`."
                    )
                if others := [name for name in trained if thaws.get(name) != thaws[first]]:
                    raise ConfigurationError(
                        f"The rate of {first} cannot warm up: its parameter group also holds "
                        f"{names.listed(others, 3)}, which do not thaw with it. {_WAY_OUT}"
                    )

    def follow_flags(self) -> None:
        """Call it when what is frozen has changed, or the memory has."""
        frozen, warming = self._run.flags.switched_off.keys(), self._memory.warming
        warming.update(dict.fromkeys(sorted(frozen - self._run.adapter.updates.constant), 0))
        self._thawed = warming.keys() - frozen

    def before_update(self, step: Step) -> None:
        for group, held in step.adapter.named_groups(step.optimizer) if self._thawed else ():
            if warming := self._thawed.intersection(held):
                self._warn_of_others(held, warming)
                taken = min(self._memory.warming[name] for name in warming)
                step.scale_rate(min(1, (taken + 1) / self._steps), group)

    def after_update(self, step: Step) -> None:
        warming = self._memory.warming
        for name in self._thawed & step.names if step.applied else ():
            warming[name] += 1
            if warming[name] >= self._steps:
                del warming[name]
                self._thawed.remove(name)

    def _warn_of_others(self, held: Collection[str], warming: Collection[str]) -> None:
        """Only the thaw of less than a manual window's name brings this about, and that is not known at the start."""
        weights = self._run.adapter.weights
        others = [name for name in held if name not in warming and name in weights and weights[name].trainable]
        if others and not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{names.listed(others, 3)} share a parameter group with {min(warming)}, so their rate warms up again "
                f"with its. {_WAY_OUT}"
            )
