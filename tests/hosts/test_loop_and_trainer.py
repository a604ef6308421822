"""A Loop and a Trainer go on from each other's checkpoints, and get what the plain loop gets without a stop."""

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor

import lightning_ballast as lb
from tests.callbacks.resume.test_other_setups import FORMATS, SCHEDULE, frozen, go_on, write
from tests.support import ROOT, plain, plain_recovery
from tests.support.leaving_out import usually
from tests.support.looping import Job
from tests.support.models import Net, TwoPlayers
from tests.support.plugin import on_ranks
from tests.support.releases import as_cases
from tests.support.running import Metrics, assert_close, fit, full_weights, make_trainer, on_engines


def callbacks():
    return [lb.EMA(0.5), lb.GradientClip(), lb.LayerFreezer(SCHEDULE)]


def save_a_loop(engine, path):
    job = Job(engine, callbacks())
    with job.loop as loop:
        job.train(3)
        loop.save(path)


def go_on_in_a_loop(engine, path):
    """Tied and frozen weights, uneven shards, two groups, and parameters that have taken 0, 2 and 3 steps."""
    job, expected = Job(engine, own := callbacks()), plain_recovery.train(6, frozen=frozen, clip=True)
    with job.loop as loop:
        loop.load(path)
        assert (loop.global_step, own[0].num_updates) == (3, 3)
        job.train(6)
        with own[0].averaged():
            assert_close(job.output(), expected.output(averaged=True))
    assert_close(job.weights(), expected.weights)


@pytest.fixture(scope="module")
def folder_of_a_loop(tmp_path_factory):
    path = tmp_path_factory.mktemp("loop") / "three.ckpt"
    on_ranks(3, save_a_loop, "fsdp1", path)
    return path


@on_engines()
def test_a_trainer_on_any_engine_goes_on_from_a_loop_on_other_ranks(engine, folder_of_a_loop):
    go_on(engine, folder_of_a_loop, limit_train_batches=3)


@pytest.mark.parametrize(
    "written_by",
    usually(
        as_cases(name for name in FORMATS if name != "single"), "ddp", "fsdp1-folder", "tp-folder", "zero2", "zero3"
    ),
)
def test_a_loop_on_other_ranks_goes_on_from_any_format_of_a_trainer(written_by, tmp_path):
    on_ranks(2, write, written_by, tmp_path / "three.ckpt")
    go_on_in_a_loop("single", tmp_path / "three.ckpt")
    on_ranks(3, go_on_in_a_loop, "fsdp1" if "folder" in written_by else "ddp", tmp_path / "three.ckpt")


@on_engines("single", "fsdp2")
def test_a_run_goes_there_and_back(engine, tmp_path):
    write(engine, tmp_path / "trainer.ckpt", with_the_callback=False)
    job = Job(engine, callbacks())
    with job.loop as loop:
        loop.load(lb.latest_checkpoint(tmp_path))
        job.train(4)
        loop.save(tmp_path / "loop.ckpt")
    go_on(engine, lb.latest_checkpoint(tmp_path), limit_train_batches=2)


def test_both_go_on_from_the_folder_that_the_release_of_format_2_saved():
    go_on_in_a_loop("single", released := ROOT / "tests" / "fixtures" / "format-2" / "loop.ckpt")
    go_on("single", released, limit_train_batches=3)


def halving(optimizer):
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3, 5], 0.5)


class Scheduled(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": halving(optimizer), "interval": "step"}]


def scheduled_loop(**options):
    job = Job("single", [], **options)
    job.scheduler = halving(job.optimizer)
    job.loop = lb.Loop(job.model, job.optimizer, state={"rate": job.scheduler}, scaler=job.loop._host.scaler)
    return job


def test_the_scheduler_the_loss_scale_and_the_logged_step_go_both_ways(tmp_path):
    fit("single", Scheduled(2), [lb.EMA()], loss_scale=64).save_checkpoint(tmp_path / "2.ckpt")
    job = scheduled_loop(loss_scale=4)
    with job.loop as loop:
        loop.load(tmp_path / "2.ckpt")
        for step in (3, 4):
            job.train(step)
            job.scheduler.step()
        loop.save(tmp_path / "4.ckpt")
    logger, steps = Metrics(), []
    logger.log_metrics = lambda metrics, step: steps.append((step, metrics.get("lr-AdamW/pg1")))
    own = [lb.ExactResume(), LearningRateMonitor("step")]
    trainer = fit("single", Scheduled(2), own, ckpt_path=tmp_path / "4.ckpt", loss_scale=4, logger=logger)
    assert [each for each in steps if each[1]] == [(4, 0.01 / 4), (5, 0.01 / 8)]
    assert (trainer.global_step, trainer.precision_plugin.scaler.get_scale()) == (6, 64)


def test_a_trainer_evaluates_the_average_of_a_loop(tmp_path):
    job, model = Job("single", [lb.EMA(0.5)]), Net()
    with job.loop as loop:
        job.train(3)
        loop.save(tmp_path)
    make_trainer("single", [lb.ExactResume(), lb.EMA(0.5)]).validate(model, ckpt_path=tmp_path)
    assert_close(model.seen["validate"], [plain.train(3).output(averaged=True)])


def test_two_optimizers_of_a_loop_go_on_under_manual_optimization(tmp_path):
    first = TwoPlayers()
    with lb.Loop(first, first.configure_optimizers()) as loop:
        for _ in range(3):
            with loop.step():
                loop.backward(first.generator.w.sum() - first.critic.w.sum())
        loop.save(tmp_path)
    trainer = fit("single", TwoPlayers(1), [lb.ExactResume()], ckpt_path=tmp_path)
    assert_close(full_weights(trainer), {"generator.w": torch.tensor([-6.0, -7]), "critic.w": torch.tensor([2.7, 2.6])})
    assert trainer.global_step == 3 + 2


def test_a_loop_keeps_the_scale_of_a_run_that_deepspeed_divided_twice(tmp_path):
    def note(checkpoint):
        checkpoint["ballast_run"]["loss_divisor"] = 4

    (module := Net(1, "sgd")).on_save_checkpoint = note
    fit("single", module, [lb.GradientClip(1e9)]).save_checkpoint(tmp_path / "1.ckpt")
    job, expected = Job("single", [], optimizer="sgd"), Job("single", [], optimizer="sgd", faults={1: 1 / 4})
    with job.loop as loop, expected.loop:
        loop.load(tmp_path / "1.ckpt")
        job.train(2)
        expected.train(2)
    assert_close(job.weights(), expected.weights())


def one_group(job):
    job.loop = lb.Loop(job.model, torch.optim.AdamW(job.model.parameters()))


def with_a_loader(job):
    job.loop = lb.Loop(job.model, job.optimizer, state={"data": torch.nn.Identity()})


@pytest.mark.parametrize(
    ("optimizer", "change", "weights_only", "message"),
    [
        ("sgd", None, False, "another kind than this run's SGD, since it has no momentum"),
        ("adamw", one_group, False, r"groups of \[8, 5\] parameters, which do not match this one's \[13\]"),
        ("adamw", with_a_loader, False, r"lacks `state\['data'\]`. Take that out"),
        ("adamw", None, True, "0 optimizers, and this run has 1. To start a new run"),
    ],
    ids=["kind", "groups", "state", "weights-only"],
)
def test_a_loop_refuses_a_trainers_checkpoint_that_does_not_fit(optimizer, change, weights_only, message, tmp_path):
    fit("single", Net(1)).save_checkpoint(tmp_path / "1.ckpt", weights_only=weights_only)
    job = Job("single", [], optimizer=optimizer)
    before = job.weights()
    if change:
        change(job)
    with job.loop as loop, pytest.raises(lb.CheckpointError, match=message):
        loop.load(tmp_path / "1.ckpt")
    assert_close(job.weights(), before, 0)


@pytest.mark.parametrize(
    ("module", "callback", "message"),
    [
        (Net, lb.EMA, r"saved by a `Loop`. To load it, add `lb.ExactResume\(\)`"),
        (Scheduled, lb.ExactResume, "0 schedulers, and this run has 1"),
        (lambda: Net(optimizer="amsgrad"), lb.ExactResume, "saved with AdamW, and this run's Adam"),
    ],
    ids=["no-exact-resume", "scheduler", "kind"],
)
def test_a_trainer_refuses_a_loops_folder_that_does_not_fit(module, callback, message, tmp_path):
    save_a_loop("single", tmp_path)
    model = module()
    with pytest.raises(lb.CheckpointError, match=message):
        fit("single", model, [callback()], ckpt_path=tmp_path)
    assert_close(model.state_dict(), Net().state_dict(), 0)


class Wide(torch.optim.Optimizer):
    """Like MADGRAD it counts its steps beside the parameters' state. Its `load_state_dict` keeps a float64 sum."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self, closure=None):
        self.state["count"] = self.state.get("count", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            total = self.state[parameter].setdefault("sum", torch.zeros_like(parameter, dtype=torch.float64))
            parameter.sub_(total.add_(parameter.grad, alpha=1 / 3).float() / self.state["count"])

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            self.state[parameter]["sum"] = state_dict["state"][index]["sum"]


def test_an_optimizer_loads_its_own_state_with_the_entries_that_no_parameter_owns(tmp_path):
    first, second = (torch.nn.Linear(2, 2) for _ in range(2))
    with lb.Loop(first, saved := Wide(first.parameters())) as loop:
        with loop.step():
            loop.backward(first(torch.ones(2)).sum())
        loop.save(tmp_path)
    with lb.Loop(second, loaded := Wide(second.parameters())) as loop:
        loop.load(tmp_path)
    assert_close(loaded.state_dict()["state"], saved.state_dict()["state"], 0)
    assert loaded.state["count"] == 1
