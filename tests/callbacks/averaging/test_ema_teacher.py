import math

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from torch import nn

import lightning_ballast as lb
from tests.support.faulty import SPIKE, FaultyRamp
from tests.support.models import TwoPlayers, Vector, filled
from tests.support.releases import needs_fsdp2
from tests.support.running import (
    ENGINES,
    assert_close,
    at,
    collectives_added_to_a_step,
    collectives_so_far,
    fit,
    make_trainer,
    on_engines,
    saved_average,
    saving_on_exception,
)

HALF = lb.rules.ConstantDecay(0.5)


class Plain(nn.Module):
    """No unit, so it shares FSDP's root with whatever else is there, and tensor parallelism leaves it whole."""

    def __init__(self, size):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(size))

    def forward(self, one):
        return self.w * one


class Pupil(FaultyRamp):
    def __init__(self, batches=4, student=Vector, teacher=Vector, frozen=True, **options):
        super().__init__(batches, **options)
        self.body, self.teacher = student(5), teacher(5).requires_grad_(not frozen)
        nn.init.constant_(self.teacher.w, 9)
        self.taught = []

    def training_step(self, batch, batch_idx):
        self.taught.append(self.probe().float().clone().detach().cpu())
        return super().training_step(batch, batch_idx)

    def forward(self, part="body"):
        return getattr(self, part)(self.one())

    def probe(self):
        with torch.no_grad():
            return self("teacher")


# With nothing to split, "tp" falls back to FSDP2.


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "student", "teacher"),
    [
        pytest.param(engine, student, teacher, marks=[needs_fsdp2] * (engine == "tp" and student is Plain))
        for engine in ENGINES
        for student, teacher in [(Vector, Vector), (Plain, Plain), (Vector, Plain)]
    ],
)
def test_the_teachers_forward_is_the_average_however_the_two_are_sharded(engine, student, teacher):
    model = Pupil(student=student, teacher=teacher)
    fit(engine, model, [lb.EMATeacher("body", "teacher", HALF)], num_sanity_val_steps=1)
    assert_close(model.taught, [filled(value) for value in (0, 0.5, 1.25, 2.125)], 0)
    assert_close(model.seen["validate"], [filled(0), filled(3.0625)], 0)


@pytest.mark.parametrize("initialize", [True, False])
def test_the_cosine_spans_the_run(initialize):
    model, expected = Pupil(8), 0 if initialize else 9
    fit(
        "single",
        model,
        [lb.EMATeacher("body", decay=0.5, final_decay=0.9, initialize=initialize)],
        accumulate_grad_batches=2,
    )
    for step in range(4):
        expected += (1 - (0.9 - 0.4 * (1 + math.cos(math.pi * step / 4)) / 2)) * (step + 1 - expected)
    assert_close(model.teacher.w.data, filled(expected))


@on_engines("ddp", "fsdp1", "fsdp2", "zero2", "zero3")
def test_in_bf16_small_steps_add_up_across_a_rollback_and_a_resume(engine, tmp_path):
    def run(*more, **options):
        model = Pupil(10, frozen=False, faults={6: SPIKE})
        teacher = lb.EMATeacher("body", decay=lb.rules.ConstantDecay(0.9999), initialize=False)
        rollback = lb.SpikeRollback(10, snapshot_every=2, confirm_steps=1)
        callbacks = [teacher, lb.LayerFreezer(["teacher"]), rollback, *more]
        fit(engine, model, callbacks, precision="bf16-true", sharded_checkpoint=True, **options)
        stored = teacher.state_dict()["average"]["tensors"]
        assert_close(list(stored.values()), [filled(expected)] * len(stored), 1e-5)

    expected = 9
    for step in range(7):
        expected += 1e-4 * (step + 1 - expected)
    run(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1), enable_checkpointing=True)
    run(ckpt_path=tmp_path / "step=3.ckpt")


def test_a_rollback_reaches_the_teachers_forward():
    model = Pupil(5, frozen=False, faults={3: SPIKE})
    rollback = lb.SpikeRollback(10, snapshot_every=2, confirm_steps=1)
    fit("single", model, [lb.EMATeacher("body", decay=HALF), lb.LayerFreezer(["teacher"]), rollback])
    assert [taught[0] for taught in model.taught] == [0, 0.5, 1.25, 2.125, 1.25]


@on_engines("ddp", "fsdp2")
def test_alike_shards_need_no_collective(engine):
    def by_step(callbacks):
        seen = []
        fit(engine, Pupil(), [*callbacks, at("on_train_batch_end", lambda *_: seen.append(collectives_so_far()))])
        return seen[3] - seen[2]

    assert by_step([lb.EMATeacher("body")]) == by_step([]) + collectives_added_to_a_step()


@pytest.mark.parametrize(("buffers", "expected"), [("own", 0), ("copy", 4), ("average", 3.0625)])
def test_buffers(buffers, expected):
    model = Pupil()
    model.body.register_buffer("steps", torch.zeros(()))
    model.teacher.register_buffer("steps", torch.tensor(7.0))
    count = at("on_before_backward", lambda _, module: module.body.steps.add_(1))
    fit("single", model, [lb.EMATeacher("body", decay=HALF, buffers=buffers), count])
    assert model.teacher.steps == expected


@pytest.mark.parametrize("order", [1, -1])
def test_an_ema_leaves_the_teachers_buffers_to_the_teacher(order):
    model, ema = Pupil(), lb.EMA(0.5)
    for part in (model.body, model.teacher):
        part.register_buffer("steps", torch.zeros(()))
    count = at("on_before_backward", lambda _, module: module.body.steps.add_(1))
    fit("single", model, [ema, lb.EMATeacher("body", buffers="copy"), count][::order])
    assert saved_average(ema)["body.steps"] == 3.0625
    with ema.averaged():
        assert model.teacher.steps == 4


@on_engines("single", "ddp", "zero2")
def test_a_checkpoint_after_an_earlier_callback_has_raised_has_the_batchs_update(engine, tmp_path):
    def fail(trainer, module):
        if trainer.global_step == 2:
            raise KeyError

    def callbacks():
        return [lb.EMA(0.5), lb.EMATeacher("body", decay=HALF)]

    saver = saving_on_exception(tmp_path, "stopped")
    with pytest.raises(KeyError):
        fit(engine, Pupil(), [at("on_train_batch_end", fail), *callbacks(), saver], enable_checkpointing=True)
    assert_close(lb.load_averaged(tmp_path / "stopped.ckpt")["body.w"], filled(1.25), 0)
    model = Pupil()
    fit(engine, model, callbacks(), ckpt_path=tmp_path / "stopped.ckpt", max_steps=4)
    assert_close(model.taught, [filled(1.25), filled(2.125)], 0)


def test_the_learning_rate_finder_changes_nothing():
    models = Pupil(), Pupil()
    for model, finders in zip(models, ([], [LearningRateFinder(num_training_steps=2, update_attr=False)]), strict=True):
        fit("single", model, [lb.EMATeacher("body", decay=0.5), *finders])
    assert_close(models[1].teacher.w, models[0].teacher.w, 0)


def test_the_cosine_cannot_go_by_max_steps_with_two_optimizers():
    model = TwoPlayers()
    model.teacher = Vector(2).requires_grad_(False)
    with pytest.raises(lb.ConfigurationError, match=r"`max_steps=4` counts the steps of 2 optimizers.*`total_steps`"):
        fit("single", model, [lb.EMATeacher("critic")], max_steps=4)


def test_refusals():
    wider = Pupil()
    wider.teacher = Vector(6).requires_grad_(False)
    for model, teacher, options, message in [
        (Pupil(frozen=False), "teacher", {}, r"teacher.w can train.*requires_grad_\(False\)"),
        (wider, "teacher", {}, r"teacher.w has the shape \(6,\), and the model has no body.w like it"),
        (Pupil(), "teachr", {}, "Did you mean 'teacher'"),
        (Pupil(), "teacher", {"max_epochs": -1}, "no known length.*total_steps"),
        (Pupil(), "body.copy", {}, "overlap"),
    ]:
        with pytest.raises(lb.ConfigurationError, match=message):
            make_trainer("single", [lb.EMATeacher("body", teacher)], **options).fit(model)
