"""Keeps one submodule as the average of another, for BYOL, DINO and mean-teacher training."""

import math
from dataclasses import replace
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_ballast import arguments, names
from lightning_ballast.callbacks.averaging import AveragingCallback, Tracker
from lightning_ballast.checkpoint.average_state import AverageState
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.rules import CosineDecay, DecayRule
from lightning_ballast.shardwise import foreach
from lightning_ballast.shardwise.average import Average, Storage
from lightning_ballast.shardwise.placement import LIKE_THE_WEIGHTS
from lightning_ballast.shardwise.transfer import Part, deliver
from lightning_ballast.step import Step
from lightning_ballast.step.reporting import logger_step
from lightning_ballast.strategy import Adapter, Shard


class EMATeacher(AveragingCallback):
    """After each applied step, moves the teacher's weights towards the student's. The average itself is in fp32.

    Args:
        student: The name of the submodule that trains.
        teacher: That of a frozen submodule. The student must have each of its parameters, and may have more.
        decay: The decay of the first step, which rises to `final_decay` on a cosine. Or a rule.
        final_decay: The decay from `total_steps` on.
        total_steps: By default, all that the Trainer will take.
        initialize: Copy the student into the teacher when a run starts with no checkpoint.
        buffers: The teacher's buffers are its "own", or they "average" or "copy" the student's.
    """

    checkpoint_key = "ballast.EMATeacher"

    def __init__(
        self,
        student: str = "student",
        teacher: str = "teacher",
        decay: float | DecayRule = 0.996,
        *,
        final_decay: float = 1.0,
        total_steps: arguments.Count | None = None,
        initialize: bool = True,
        buffers: Literal["own", "average", "copy"] = "own",
    ) -> None:
        self.student, self.teacher = arguments.text("student", student), arguments.text("teacher", teacher)
        if f"{student}.".startswith(f"{teacher}.") or f"{teacher}.".startswith(f"{student}."):
            raise ConfigurationError(
                f"The student {student!r} and the teacher {teacher!r} overlap. Name two submodules."
            )
        self._spans_the_run = total_steps is None and not isinstance(decay, DecayRule)
        if not isinstance(decay, DecayRule):
            decay = CosineDecay(decay, final_decay, 1 if total_steps is None else total_steps)
        self.initialize = arguments.flag("initialize", initialize)
        self.buffers = arguments.choice("buffers", buffers, ("own", "average", "copy"))
        self._trackers = [Tracker(decay, Storage(LIKE_THE_WEIGHTS, None, pin_memory=False))]
        self._weights: dict[str, Shard] = {}
        """The teacher's, by the student's names."""
        self._buffers: dict[str, Shard] = {}
        self._laid_out_alike = self._has_masters = False

    @property
    @override
    def state_key(self) -> str:
        return f"{self.checkpoint_key}.{self.teacher}"

    @override
    def start_run(self, trainer: Trainer, adapter: Adapter) -> None:
        if trainer.state.fn != "fit":
            return
        (tracker,) = self._trackers
        self._weights = self._pair(adapter.weights)
        self._buffers = self._pair(adapter.buffers) if self.buffers != "own" else {}
        if not self._weights:
            names.matching(self.teacher, dict(names.named_modules(adapter.module)), argument="teacher")
            raise ConfigurationError(
                f"The teacher {self.teacher!r} has no parameters of its own. Give it a copy of the student's."
            )
        if trainable := [shard.name for shard in self._weights.values() if shard.trainable]:
            raise ConfigurationError(
                f"The teacher's {names.listed(trainable)} can train. Build it with `requires_grad_(False)`."
            )
        if self._spans_the_run and isinstance(tracker.rule, CosineDecay):
            tracker.rule = replace(tracker.rule, steps=self._planned_steps(trainer))
        students = {name: adapter.weights[name] for name in self._weights}
        differs = any(students[name].layout != own.layout for name, own in self._weights.items())
        self._laid_out_alike = not adapter.group.any([differs])[0]
        self._has_masters = not self._optimized().isdisjoint(own.name for own in self._weights.values())
        self._checkpoint_lacks_state(trainer, "It goes on from the teacher's weights.")
        if not (self._loaded_in_this_run and tracker.state.begun):  # Lightning's finders restore a blank state
            from_student = self.initialize and trainer.global_step == 0
            source = students if from_student else self._weights
            parts = {name: Part(shard.layout, shard.read().data) for name, shard in source.items()}
            steps = logger_step(trainer)
            tracker.state = AverageState(steps, steps, average=Average(adapter.group, parts))
            if from_student:
                self._move_buffers(self._pair(adapter.buffers, strict=False), 1.0)
        tracker.start_run(adapter, students, self.state_key, fitting=True)
        self._publish()

    @override
    def derive(self, applied: list[Step]) -> None:
        (tracker,) = self._trackers
        if tracker.end_batch(applied):
            self._publish()
            kept = tracker.rule.over(1, tracker.state.averaged_steps) if self.buffers == "average" else 0.0
            self._move_buffers(self._buffers, 1 - kept)

    @override
    def after_rollback(self) -> None:
        self._publish()  # a snapshot leaves out what is frozen for the whole run

    @override
    def end_run(self, trainer: Trainer, *, failed: bool) -> None:
        super().end_run(trainer, failed=failed)
        self._weights, self._buffers = {}, {}

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_weights": {}, "_buffers": {}}

    @override
    def _save(self) -> dict[str, Any]:
        return self._trackers[0].state.save(self.state_key)

    @override
    def _load(self, state: dict[str, Any]) -> None:
        self._take_over(self._parse([state]))

    def _pair(self, shards: dict[str, Shard], *, strict: bool = True) -> dict[str, Shard]:
        known = {spelling: shard for shard in shards.values() for spelling in (shard.name, *shard.aliases)}
        pairs = {}
        for name, own in known.items():
            if not name.startswith(f"{self.teacher}."):
                continue
            wanted = self.student + name.removeprefix(self.teacher)
            if wanted not in known or known[wanted].layout.shape != own.layout.shape:
                if not strict:
                    continue
                raise ConfigurationError(
                    f"{name} has the shape {own.layout.shape}, and the model has no {wanted} like it. "
                    "Check `student` and `teacher`, and build the teacher as a copy of the student."
                )
            if known[wanted] is not own:  # the two may share a part
                pairs[known[wanted].name] = own
        return pairs

    def _planned_steps(self, trainer: Trainer) -> int:
        if (steps := trainer.estimated_stepping_batches) in (-1, math.inf):
            raise ConfigurationError(
                "This run has no known length, which the cosine needs. Give EMATeacher `total_steps`."
            )
        if steps == trainer.max_steps and len(trainer.optimizers) > 1:
            raise ConfigurationError(
                f"`max_steps={steps}` counts the steps of {len(trainer.optimizers)} optimizers, and the cosine counts "
                "batches. Give EMATeacher `total_steps`."
            )
        return max(int(steps), 1)

    def _publish(self) -> None:
        if self._running.failed and (self._has_masters or not self._laid_out_alike):
            return  # it would need the other ranks, and a resume does it anyway
        adapter, average = self._adapter, self._trackers[0].state.average
        assert average is not None
        parts = average.parts
        with adapter.edit_weights(communicate=self._has_masters):
            if self._laid_out_alike:
                foreach.copy_((self._weights[name].read().data, part.values) for name, part in parts.items())
            else:
                for name, value in deliver(parts, {name: self._weights[name].layout for name in parts}, adapter.group):
                    self._weights[name].read().data.copy_(value)

    @torch.no_grad()
    def _move_buffers(self, buffers: dict[str, Shard], share: float) -> None:
        students = self._adapter.buffers
        for name, own in buffers.items():
            teacher, student = own.read(), students[name].read()
            moved = teacher.lerp(student, share) if teacher.is_floating_point() else student
            teacher.data.copy_(moved.where(moved.isfinite(), student))
