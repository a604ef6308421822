"""Freezes and thaws parts of the model on a schedule."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import nn
from typing_extensions import override

from lightning_ballast import arguments, log, names
from lightning_ballast.callbacks.base import SavedCallback
from lightning_ballast.callbacks.freezing.buffers import FrozenBuffers
from lightning_ballast.callbacks.freezing.plan import FreezePlan
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.core import Batch, Phases, Rewindable, Run
from lightning_ballast.core.incidents import report_incident
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.rules.freezing import parse_schedule
from lightning_ballast.strategy import ShardedModel


class LayerFreezer(SavedCallback):
    """While something is frozen, its weights, optimizer moments and buffers stay bit-identical.

    Args:
        schedule: A list of names to freeze for the whole run, or a dict from name to steps: `-1` is the whole run,
            `N` is steps 0 to N-1, `[a, b]` is a to b inclusive, `[a, -1]` is from a on, and a list of these is
            several windows. A name is a module, a parameter or a glob pattern. Steps count `trainer.global_step`.
        eval_mode: Keep frozen modules in evaluation mode. If False, their dropout and their buffers go on as usual.

    Raises:
        ConfigurationError: The schedule is malformed, or does not fit the model or its optimizers.

    >>> LayerFreezer({"stem": 100, "body": [4, 7]}).schedule["body"]
    (Window(start=4, stop=8),)
    """

    checkpoint_key = "ballast.LayerFreezer"
    holds_back_updates = freezes = True

    def __init__(self, schedule: Sequence[str] | Mapping[str, Any], *, eval_mode: bool = True) -> None:
        self.schedule = parse_schedule(schedule)
        self.eval_mode = arguments.flag("eval_mode", eval_mode)
        self._frozen: list[str] = []
        self._thaws = 0

    @property
    def frozen(self) -> list[str]:
        """The parameters that the schedule froze in the latest batch, less those that were frozen anyway."""
        return list(self._frozen)

    @override
    def never_trains(self, model: ShardedModel) -> frozenset[str]:
        return FreezePlan(self.schedule, model).constant

    @override
    def start(self, run: Run) -> Phases | None:
        if not run.host.trains:
            return None
        if self not in run.loaded:
            run.checkpoint_lacks(self, "The schedule goes on from the checkpoint's step.")
            self._frozen, self._thaws = [], 0
        plan = FreezePlan(self.schedule, run.adapter)
        _check_plan(plan, run)
        return _Freezing(self, run, plan)

    @override
    def _save(self) -> dict[str, Any]:
        return {"frozen": list(self._frozen), "thaws": self._thaws}

    @override
    def _load(self, state: dict[str, Any]) -> None:
        check_fields(state, self.state_key, frozen=list, thaws=int)
        self._frozen, self._thaws = list(state["frozen"]), state["thaws"]


class _Freezing(Phases, Rewindable):
    def __init__(self, freezer: LayerFreezer, run: Run, plan: FreezePlan) -> None:
        self._freezer, self._run, self._plan = freezer, run, plan
        self._period: int | None = None
        """The stretch of the schedule that is applied."""
        self._announced = self._warned_of_modes = self._warned_of_flags = False
        self._modes: dict[nn.Module, bool] = {}
        """The modules that are kept in evaluation mode, each with the mode that it will thaw into."""
        self._buffers = FrozenBuffers()
        self._model_was_training = run.host.module.training
        run.cleanup.callback(self._restore_modes)

    @override
    def choose_trainable(self, batch: Batch) -> None:
        step, self._model_was_training = self._run.host.step, self._run.host.module.training
        self._note_training_modes()
        self._switch_off_again()
        if self._period != (period := self._plan.period(step)):
            self._period = period
            self._change_to(self._plan.frozen_at(step))
            self._announce(step)
        for module in self._modes:  # The user's code may have called `train()` since the last batch.
            module.training = False
        self._buffers.watch()
        batch.afterwards.callback(self._put_buffers_back)

    @override
    def rewind(self, mark: Any) -> None:
        self._period = None  # The buffers are about to change, so the next batch copies them anew.
        self._buffers = FrozenBuffers()

    def _switch_off_again(self) -> None:
        """peft's `disable_adapter()`, for one, switches every adapter on when it ends."""
        if (switched_on := self._run.flags.reassert()) and not self._warned_of_flags:
            self._warned_of_flags = True
            log.warning(
                f"Something has set `requires_grad=True` on {names.listed(switched_on, 3)}, which LayerFreezer has "
                "frozen. They stay frozen. To train them, change the schedule."
            )

    def _restore_modes(self) -> None:
        if self._model_was_training and not self._run.host.module.training and not self._run.failed:
            return  # The user has called `eval()` on the whole model since the last batch.
        self._keep_in_eval(())

    def _put_buffers_back(self) -> None:
        if not self._note_training_modes():
            self._buffers.put_back_written()
            return
        self._buffers.put_back()  # BatchNorm's writes leave no mark.
        if not self._warned_of_modes:
            self._warned_of_modes = True
            log.warning(
                "Something calls `train()` on a frozen module inside a batch, so it runs in training mode. "
                "LayerFreezer puts its buffers back. Move the call to `on_train_epoch_start`."
            )

    def _change_to(self, frozen: frozenset[str]) -> None:
        adapter = self._run.adapter
        parameters = frozen.intersection(adapter.weights)
        self._run.flags.freeze_only(adapter, parameters)
        adapter.updates.freeze(parameters)
        if self._freezer.eval_mode:
            self._keep_in_eval([module for name in frozen for module in self._plan.modules.get(name, ())])
            self._buffers = FrozenBuffers(shard for name, shard in adapter.buffers.items() if name in frozen)

    def _announce(self, step: int) -> None:
        freezer, host, weights = self._freezer, self._run.host, self._run.adapter.weights
        before, now = set(freezer._frozen), self._run.flags.switched_off
        freezer._frozen = [name for name in weights if name in now]
        sizes = {name: shard.layout.numel for name, shard in weights.items()}
        trainable = sum(size for name, size in sizes.items() if weights[name].trainable)
        count = f"{trainable:,} of {sum(sizes.values()):,} parameters train."
        if newly := [name for name in freezer._frozen if name not in before or not self._announced]:
            log.info(f"Step {step}: froze {names.summarised(newly, sizes)}. {count}")
        if thawed := [name for name in sizes if name in before and name not in now]:
            freezer._thaws += 1
            message = f"Step {step}: thawed {names.summarised(thawed, sizes)}. {count}"
            report_incident(host, "thaw", message, step=step, count=freezer._thaws, routine=True, parameters=thawed)
        if newly or thawed or not self._announced:
            host.log({"trainable_parameters": float(trainable)})
        self._announced = True

    def _note_training_modes(self) -> bool:
        """Whether the user's code has put a frozen module into training mode. It will thaw into that mode."""
        switched = [module for module in self._modes if module.training]
        self._modes |= dict.fromkeys(switched, True)
        return bool(switched)

    def _keep_in_eval(self, modules: Collection[nn.Module]) -> None:
        """Sets the flags and does not call `train`: some modules, such as LoRA layers, change their weights in it."""
        for module in self._modes.keys() - modules:
            module.training = self._modes.pop(module)
        for module in modules:
            self._modes.setdefault(module, module.training)


def _check_plan(plan: FreezePlan, run: Run) -> None:
    host = run.host
    trainable = {name for name, shard in run.adapter.weights.items() if shard.trainable}
    optimized, thawing = run.optimized(), plan.thawing_after(host.step)
    if missing := [name for name in thawing if name in trainable and name not in optimized]:
        raise ConfigurationError(
            f"The schedule thaws {names.listed(missing)}, which no optimizer holds, so they would never train. "
            "Give them to the optimizer in `configure_optimizers`, or freeze them for the whole run."
        )
    for pattern, selected in plan.selected.items():
        if (due := selected.intersection(thawing)) and due.isdisjoint(trainable):
            log.warning(
                f"LayerFreezer will not thaw {pattern!r}: its parameters already have `requires_grad=False`, "
                "and what you froze stays frozen. Leave them trainable, and let the schedule freeze them."
            )
    plan.check_something_trains(trainable, host.step, host.max_steps - 1)
    if plan.changes:
        run.adapter.check_thawing()
