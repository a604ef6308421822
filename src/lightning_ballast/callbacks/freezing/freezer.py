"""Freezes and thaws parts of the model: on a schedule, on a plateau or by hand."""

from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat, cast

from typing_extensions import override

from lightning_ballast import arguments
from lightning_ballast.callbacks.base import SavedCallback
from lightning_ballast.callbacks.freezing.freezing import Freezing
from lightning_ballast.callbacks.freezing.memory import Memory
from lightning_ballast.callbacks.freezing.plan import FreezePlan
from lightning_ballast.core import LastModel, Phases, Run
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.rules.freezing import UNITS, ThawGradually, ThawOnPlateau, parse_schedule, schedule_as_given
from lightning_ballast.strategy import ShardedModel


class LayerFreezer(SavedCallback):
    """Freezes and thaws parts of the model: on a schedule, one after another, on a plateau or by hand.

    While something is frozen, its weights, optimizer moments and buffers stay bit-identical.

    Args:
        schedule: A list of names to freeze for the whole run, or a dict from name to window: `-1` is the whole run,
            `N` is steps 0 to N-1, `[a, b]` is a to b inclusive, `[a, -1]` is from a on, a list of these is several
            windows, and "manual" lasts until `thaw` is called. A name is a module, a parameter or a glob pattern.
        unit: What the windows count: "step" is `trainer.global_step`, "epoch" is `trainer.current_epoch`, and
            "fraction" is the share of the planned run that is over, from 0 to 1.
        thawing: `ThawGradually` or `ThawOnPlateau` from `lightning_ballast.rules`, for parts that thaw in turn.
        warmup_steps: After a thaw, a part's learning rate rises to its full value over this many optimizer steps.
            The part needs parameter groups of its own, as `layerwise_groups` makes them.
        eval_mode: Keep frozen modules in evaluation mode. If False, their dropout and their buffers go on as usual.

    Raises:
        ConfigurationError: The schedule is malformed, or does not fit the model or its optimizers.

    Examples:
        >>> LayerFreezer({"stem": 100, "body": [4, 7]}).schedule["body"]
        (Window(start=4, stop=8),)
    """

    checkpoint_key = "ballast.LayerFreezer"
    holds_back_updates = freezes = True

    def __init__(
        self,
        schedule: Sequence[str] | Mapping[str, Any] = (),
        *,
        unit: str = "step",
        thawing: ThawGradually | ThawOnPlateau | None = None,
        warmup_steps: arguments.Count = 0,
        eval_mode: bool = True,
    ) -> None:
        self.unit = arguments.choice("unit", unit, UNITS)
        self.schedule, self.manual = parse_schedule(schedule, self.unit)
        if not isinstance(thawing, ThawGradually | ThawOnPlateau | None):
            raise ConfigurationError(
                f"`thawing` must be None, or ThawGradually or ThawOnPlateau of `lb.rules`; got {thawing!r}."
            )
        if not (self.schedule or self.manual or thawing):
            raise ConfigurationError("`schedule` is empty. Name something to freeze, or remove the callback.")
        if isinstance(thawing, ThawGradually):
            thawing.check_unit(self.unit)
        self.thawing = thawing
        self.warmup_steps = arguments.whole_number("warmup_steps", warmup_steps, at_least=0)
        self.eval_mode = arguments.flag("eval_mode", eval_mode)
        self._memory, self._model = Memory(), LastModel()

    @property
    def frozen(self) -> list[str]:
        """The parameters that this callback froze in the latest batch, less those that were frozen anyway."""
        return list(self._memory.frozen)

    def thaw(self, name: str) -> None:
        """Lets a `name` with the window "manual", or a part of it, train from the next step on.

        Call it on all ranks.

        Raises:
            ConfigurationError: The name has no such window. If the ranks disagree, that next step raises on all.
        """
        self._call(name, frozen=False)

    def freeze(self, name: str) -> None:
        """Freezes a `name` with the window "manual", or a part of it, from the next step on. Call it on all ranks."""
        self._call(name, frozen=True)

    def observe(self, value: SupportsFloat | None) -> None:
        """Gives `ThawOnPlateau(monitor=None)` a `value`. Call it on all ranks, which decide from the mean of theirs.

        A rank without a value gives None. A call outside training, or with no step since the last, does not count.

        Raises:
            ConfigurationError: The freezer has no such rule, or the value is not one number.
        """
        if not isinstance(self.thawing, ThawOnPlateau) or self.thawing.monitor is not None:
            raise ConfigurationError(
                f"`observe` needs `thawing=ThawOnPlateau(parts, monitor=None)`, and this freezer has {self.thawing}."
            )
        if (freezing := self._freezing()) is not None and freezing.plateau is not None:
            freezing.plateau.observe(value)

    @override
    def never_trains(self, model: ShardedModel) -> frozenset[str]:
        return FreezePlan(model, self.schedule).constant

    @override
    def prepare(self, run: Run) -> int:
        """Returns how many calls were made before the run."""
        return len(self._memory.new_calls)

    @override
    def start(self, run: Run) -> Phases | None:
        if not run.host.trains:
            return None
        if self in run.loaded:  # A script that is run again to resume must not undo what the run has done since.
            del self._memory.new_calls[: run.prepared[self]]
        else:
            self._begin_without_a_checkpoint(run)
        self._model = LastModel(run.host.module)
        freezing = Freezing(self, run, self._memory)
        run.cleanup.callback(self._memory.take_new_calls)  # They belong to this model, and not to the next run's.
        return freezing

    def _begin_without_a_checkpoint(self, run: Run) -> None:
        """A second run of the same model goes on with what has thawed by hand or on a plateau."""
        run.checkpoint_lacks(self, "The schedule goes on from the checkpoint's step.")
        if self._model.is_other_than(run.host.module):
            self._memory = Memory(new_calls=self._memory.new_calls)
        self._memory.frozen, self._memory.thaws, self._memory.checked_at = [], 0, run.host.step

    def _call(self, name: str, *, frozen: bool) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigurationError(f"`name` must be one name or pattern, such as 'body'; got {name!r}.")
        if not self.manual:
            raise ConfigurationError(
                f"{name!r} cannot be thawed or frozen by hand, since no window of the schedule is 'manual'. "
                f"Use `LayerFreezer({{{name!r}: 'manual'}})`."
            )
        if (freezing := self._freezing()) is not None and freezing.manual is not None:
            freezing.manual.check(name)
        self._memory.new_calls.append((name, frozen))

    def _freezing(self) -> Freezing | None:
        return None if self._run is None else cast(Freezing | None, self._run.phases.get(self))

    @override
    def _save(self) -> dict[str, Any]:
        return self._memory.save()

    @override
    def _arguments(self) -> dict[str, Any]:
        return {"schedule": schedule_as_given(self.schedule, self.manual, self.unit)}

    @override
    def _save_alone(self) -> dict[str, Any]:
        """The calls that no run has carried out yet stay apart from the others."""
        return self._save() | {"calls": dict(self._memory.calls), "new_calls": list(self._memory.new_calls)}

    @override
    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._memory.new_calls = state["new_calls"]

    @override
    def _load(self, state: dict[str, Any]) -> None:
        loaded = Memory.load(state, self.state_key)
        if self._run is not None and not self._run.started:  # Some engines load after `on_fit_start`, and some before.
            loaded.new_calls = self._memory.new_calls
        vars(self._memory).update(vars(loaded))  # A running fit holds this object.
        if self._freezing() is None:
            self._model = LastModel()  # The state belongs to whichever model runs next.
