"""Freezes and thaws parts of the model on a schedule."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from typing_extensions import override

from lightning_ballast import arguments, log, names
from lightning_ballast.callbacks.base import SteeringCallback
from lightning_ballast.callbacks.freeze_plan import FreezePlan
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.patching import set_requires_grad
from lightning_ballast.rules.freezing import parse_schedule
from lightning_ballast.shardwise.buffers import BufferCopies
from lightning_ballast.step.reporting import log_now
from lightning_ballast.strategy import Adapter, adapter_for, leaving_out
from lightning_ballast.strategy.versions.of_torch import show_flags_to_compiled_code


class LayerFreezer(SteeringCallback):
    """While something is frozen, its weights, optimizer moments and buffers stay bit-identical.

    Args:
        schedule: A list of names to freeze for the whole run, or a dict from name to steps: `-1` is the whole run,
            `N` is steps 0 to N-1, `[a, b]` is a to b inclusive, `[a, -1]` is from a on, and a list of these is
            several windows. A name is a module, a parameter or a glob pattern. Steps count `trainer.global_step`.
        eval_mode: Keep frozen modules in evaluation mode. If False, their dropout and their buffers go on as usual.

    >>> LayerFreezer({"stem": 100, "body": [4, 7]}).schedule["body"]
    (Window(start=4, stop=8),)
    """

    checkpoint_key = "ballast.LayerFreezer"

    def __init__(self, schedule: Sequence[str] | Mapping[str, Any], *, eval_mode: bool = True) -> None:
        self.schedule = parse_schedule(schedule)
        self.eval_mode = arguments.flag("eval_mode", eval_mode)
        self._frozen: list[str] = []
        self._thaws = 0
        self._run: _Run | None = None
        self._wrapping = ExitStack()

    @property
    def frozen(self) -> list[str]:
        """The parameters that the schedule froze in the latest batch, less those that were frozen anyway."""
        return list(self._frozen)

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._wrapping.enter_context(leaving_out(trainer, lambda plain: FreezePlan(self.schedule, plain).constant))

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Before FSDP and DeepSpeed load a checkpoint, which has no optimizer state for what never trains."""
        self._wrapping.close()
        adapter = adapter_for(trainer)
        self._run = _Run(FreezePlan(self.schedule, adapter))
        self._run.switch_off(adapter, self._run.plan.constant)

    @override
    def start_run(self, trainer: Trainer, adapter: Adapter) -> None:
        if self._run is None:
            return
        super().start_run(trainer, adapter)
        if not self._loaded_in_this_run:
            self._checkpoint_lacks_state(trainer, "The schedule goes on from the checkpoint's step.")
            self._frozen, self._thaws = [], 0
        plan, weights = self._run.plan, adapter.weights
        trainable = {name for name, shard in weights.items() if shard.trainable}
        optimized = self._optimized()
        thawing = plan.thawing_after(trainer.global_step)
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
        last_step = trainer.max_steps - 1 if trainer.max_steps > 0 else math.inf
        plan.check_something_trains(trainable, trainer.global_step, last_step)
        if plan.changes:
            adapter.check_thawing()
        adapter.updates.constant = plan.constant

    @override
    def choose_trainable(self) -> None:
        run, step = self._run, self._trainer.global_step
        assert run is not None
        run.note_training_modes()
        if run.period != (period := run.plan.period(step)):
            run.period = period
            self._change_to(run, run.plan.frozen_at(step), step)
        for module in run.modes:  # each time, since the user's code may call `train()`
            module.training = False
        run.buffers.watch()

    @override
    def undo_writes(self) -> None:
        assert self._run is not None
        if not self._run.note_training_modes():
            self._run.buffers.put_back_written()
            return
        self._run.buffers.put_back()  # BatchNorm's writes leave no mark
        if not self._run.warned:
            self._run.warned = True
            log.warning(
                "Something calls `train()` on a frozen module inside a batch, so it runs in training mode. "
                "LayerFreezer puts its buffers back. Move the call to `on_train_epoch_start`."
            )

    @override
    def rewind(self, mark: Any) -> None:
        assert self._run is not None
        self._run.period = None  # the buffers are about to change, so copy them anew
        self._run.buffers = BufferCopies(())

    @override
    def end_run(self, trainer: Trainer, *, failed: bool) -> None:
        super().end_run(trainer, failed=failed)
        self._wrapping.close()
        run, self._run = self._run, None
        if run is not None:
            run.keep_in_eval(())
            for parameter in run.switched_off.values():
                set_requires_grad(parameter, True)
            if run.switched_off:
                show_flags_to_compiled_code()

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_run": None, "_wrapping": ExitStack()}

    @override
    def _save(self) -> dict[str, Any]:
        return {**super()._save(), "frozen": list(self._frozen), "thaws": self._thaws}

    @override
    def _load(self, state: dict[str, Any]) -> None:
        check_fields(state, self.state_key, frozen=list, thaws=int)
        super()._load(state)
        self._frozen, self._thaws = list(state["frozen"]), state["thaws"]

    def _change_to(self, run: "_Run", frozen: frozenset[str], step: int) -> None:
        adapter = self._adapter
        parameters = frozen.intersection(adapter.weights)
        run.switch_off(adapter, parameters)
        adapter.updates.freeze(parameters)
        if self.eval_mode:
            run.keep_in_eval([module for name in frozen for module in run.plan.modules.get(name, ())])
            run.buffers = BufferCopies(shard for name, shard in adapter.buffers.items() if name in frozen)
            run.buffers.take()
        before, self._frozen = set(self._frozen), [name for name in adapter.weights if name in run.switched_off]
        sizes = {name: shard.layout.numel for name, shard in adapter.weights.items()}
        trainable = sum(size for name, size in sizes.items() if adapter.weights[name].trainable)
        count = f"{trainable:,} of {sum(sizes.values()):,} parameters train."
        if newly := [name for name in self._frozen if name not in before or not run.announced]:
            log.info(f"Step {step}: froze {names.summarised(newly, sizes)}. {count}")
        if thawed := [name for name in sizes if name in before and name not in run.switched_off]:
            self._thaws += 1
            message = f"Step {step}: thawed {names.summarised(thawed, sizes)}. {count}"
            self._report("thaw", message, step=step, count=self._thaws, routine=True, parameters=thawed)
        if newly or thawed or not run.announced:
            log_now(self._trainer, {"trainable_parameters": float(trainable)})
        run.announced = True


class _Run:
    """What the freezer has changed in the model, and will put back."""

    def __init__(self, plan: FreezePlan) -> None:
        self.plan = plan
        self.period: int | None = None
        self.announced = self.warned = False
        self.switched_off: dict[str, Tensor] = {}
        self.modes: dict[nn.Module, bool] = {}
        self.buffers = BufferCopies(())

    def switch_off(self, adapter: Adapter, frozen: frozenset[str]) -> None:
        flags = {name: True for name in self.switched_off if name not in frozen}
        flags |= {name: False for name in frozen if adapter.weights[name].trainable}
        for name, flag in flags.items():
            if flag:
                del self.switched_off[name]
            else:
                self.switched_off[name] = adapter.parameters[name]
        adapter.set_trainable(flags)

    def note_training_modes(self) -> bool:
        """Whether the user's code has put a frozen module into training mode. It will thaw into that mode."""
        switched = [module for module in self.modes if module.training]
        self.modes |= dict.fromkeys(switched, True)
        return bool(switched)

    def keep_in_eval(self, modules: Collection[nn.Module]) -> None:
        """Sets the flags and does not call `train`: some modules, such as LoRA layers, change their weights in it."""
        for module in self.modes.keys() - modules:
            module.training = self.modes.pop(module)
        for module in modules:
            self.modes.setdefault(module, module.training)
