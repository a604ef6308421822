"""A Loop's folder resumes on any engine and number of ranks, and is read like any other checkpoint."""

import pytest
import safetensors.torch
import torch
from torch import nn

import lightning_ballast as lb
from lightning_ballast.cli import main
from tests.hosts.test_loop import seven_callbacks
from tests.support import plain
from tests.support.faulty import NAN, SPIKE
from tests.support.leaving_out import usually
from tests.support.looping import LOOP_ENGINES, Job, Model
from tests.support.models import VOCABULARY, Ramp
from tests.support.plugin import on_ranks
from tests.support.releases import obstacle_to
from tests.support.running import assert_close, assert_same, fit, from_all_ranks, on_engines, rank, saved_average


def run(engine, folder, *, resume, **options):
    """A run that does not resume leaves a checkpoint of step 3 behind."""
    callbacks = seven_callbacks(folder)
    callbacks[1] = lb.SpikeRollback(500, snapshot_every=1, confirm_steps=0)
    job = Job(engine, callbacks, faults={1: NAN, 5: SPIKE}, **options)
    with job.loop as loop:
        if resume:
            loop.load(lb.latest_checkpoint(folder))
            assert loop.global_step == 3
        else:
            job.train(3)
            loop.save(folder / "stop.ckpt")
        job.train(8)
    return {"weights": job.weights(), "average": saved_average(callbacks[0]), "skipped": callbacks[-1].num_skipped}


@pytest.mark.parametrize("options", [{}, {"optimizer": "dampened"}], ids=["adamw", "sgd"])
@on_engines(*LOOP_ENGINES)
def test_a_resume_is_exact_to_the_bit(engine, options, tmp_path):
    uninterrupted = run(engine, tmp_path, resume=False, **options)
    assert_same(run(engine, tmp_path, resume=True, **options), uninterrupted, 0)


@on_engines("ddp")
def test_a_resume_keeps_the_loss_scale(engine, tmp_path):
    uninterrupted = run(engine, tmp_path, resume=False, loss_scale=2.0**16)
    assert_same(run(engine, tmp_path, resume=True, loss_scale=2.0**16), uninterrupted, 0)


@pytest.mark.parametrize("engine", usually(["ddp", "fsdp1", "fsdp2"], "fsdp1"))
def test_a_folder_resumes_on_every_other_engine_and_on_three_ranks(engine, tmp_path):
    uninterrupted = on_ranks(2, run, engine, tmp_path, resume=False)[0]
    assert_same(run("single", tmp_path, resume=True), uninterrupted, 1e-5)
    for other in ("ddp", "fsdp1", "fsdp2"):
        if not obstacle_to(other):
            assert_same(on_ranks(3, run, other, tmp_path, resume=True)[0], uninterrupted, 1e-5)


@on_engines("single", "ddp", "fsdp1", "fsdp2")
def test_a_save_inside_the_average_holds_the_live_weights_and_exports_the_average(engine, tmp_path):
    ema, expected, path = lb.EMA(0.5), plain.train(3), tmp_path / "last.ckpt"
    job = Job(engine, [ema])
    with job.loop as loop:
        job.train(3)
        with ema.averaged():
            loop.save(path)
    other = Job(engine, [])
    with other.loop as loop:
        loop.load(path)
    assert_close(other.weights(), expected.weights)
    if rank() == 0:
        assert main(["export", str(path), str(tmp_path / "out.safetensors")]) == main(["inspect", str(path)]) == 0
        assert main(["export", str(path), str(tmp_path / "out.ckpt")]) == 0
        exports = safetensors.torch.load_file(tmp_path / "out.safetensors"), torch.load(tmp_path / "out.ckpt")
        for state in (lb.load_averaged(path), exports[0], exports[1]["state_dict"]):
            fresh = Model().eval()
            fresh.load_state_dict(state)
            assert_close(fresh(torch.arange(VOCABULARY)), expected.output(averaged=True))


class Counting(nn.Linear):
    def __init__(self, width=2):
        super().__init__(width, 2)
        self.calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def small_loop(model, callbacks=(), optimizer=torch.optim.Adafactor, **options):
    optimizer = optimizer(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return lb.Loop(model, optimizer, callbacks, state={"scheduler": scheduler}, **options), scheduler


def step(loop, model, scheduler):
    with loop.step():
        loop.backward(model(torch.arange(2.0)).square().sum())
    scheduler.step()
    model.calls += 1


def test_extra_state_a_scheduler_and_factored_moments_are_restored(tmp_path):
    first, second = Counting(), Counting()
    loop, scheduler = small_loop(first)
    with loop:
        step(loop, first, scheduler)
        loop.save(tmp_path)
        step(loop, first, scheduler)
    loop, scheduler = small_loop(second)
    with loop:
        loop.load(tmp_path)
        step(loop, second, scheduler)
    assert_close(dict(second.state_dict()), dict(first.state_dict()), 0)
    assert (second.calls, scheduler.last_epoch, scheduler.get_last_lr()) == (2, 2, [0.025])


def cut_short(folder):
    (file,) = folder.glob("*optimizer-0/rank-00000.safetensors")
    file.write_bytes(file.read_bytes()[:-4])


def from_a_trainer(folder):
    fit("single", Ramp()).save_checkpoint(folder / "trainer.ckpt")
    return folder / "trainer.ckpt"


@pytest.mark.parametrize(
    ("width", "change", "message"),
    [
        (3, lambda folder: None, r"another model: weight has the shape \(2, 2\), but \(2, 3\)"),
        (2, cut_short, "rank-00000.safetensors: it is cut short"),
        (2, lambda folder: (folder / "loop.pt").unlink(), "did not finish"),
        (2, lambda folder: folder / "nothing", "does not exist"),
        (2, from_a_trainer, "it lacks weight, bias, _extra_state, body.w is not in the model"),
    ],
    ids=["another-model", "cut-short", "unfinished", "missing", "a-trainers"],
)
def test_a_folder_that_does_not_fit_is_refused_and_the_loop_goes_on_unchanged(width, change, message, tmp_path):
    saved, model, ema = Counting(), Counting(width), lb.EMA()
    loop, scheduler = small_loop(saved, [lb.EMA()])
    with loop:
        step(loop, saved, scheduler)
        loop.save(tmp_path)
    before = model.weight.detach().clone()
    with small_loop(model, [ema])[0] as loop:
        with pytest.raises(lb.CheckpointError, match=message):
            loop.load(change(tmp_path) or tmp_path)
        assert_close(model.weight.data, before, 0)
        with loop.step():
            loop.backward(model.weight.sum())
    assert (loop.global_step, ema.num_updates) == (1, 1)


def test_a_state_that_could_not_be_loaded_is_refused_at_the_save(tmp_path):
    model = Counting()
    model.calls = Model
    with small_loop(model)[0] as loop, pytest.raises(lb.CheckpointError, match=r"looping\.Model.*add_safe_globals"):
        loop.save(tmp_path / "last.ckpt")
    assert lb.latest_checkpoint(tmp_path) is None


@on_engines("fsdp2")
def test_sharded_moments_of_another_shape_are_refused_on_every_rank(engine, tmp_path):
    job = Job(engine, [])
    with job.loop as loop:
        job.train(1)
        job.optimizer.state[job.inner.net.blocks[0].up.weight]["row"] = torch.zeros(7, 1)
        with pytest.raises(lb.UnsupportedError, match=r"'row' of net.blocks.0.up.weight in the shape \(7, 1\)"):
            loop.save(tmp_path / "last.ckpt")
    assert from_all_ranks(lb.latest_checkpoint(tmp_path)) == [None, None]


def test_a_save_that_fails_keeps_the_earlier_one_and_the_users_own_files(tmp_path):
    model, folder = Counting(), tmp_path / "last.ckpt"
    (folder / "model").mkdir(parents=True)
    (folder / "model" / "config.json").write_text("{}")
    loop, scheduler = small_loop(model)
    with loop:
        loop.save(folder)
        before = model.weight.detach().clone()
        step(loop, model, scheduler)
        model.calls = Model
        with pytest.raises(lb.CheckpointError):
            loop.save(folder)
        loop.load(lb.latest_checkpoint(tmp_path))
        assert_close(model.weight.data, before, 0)
        loop.save(folder)
    assert (folder / "model" / "config.json").read_text() == "{}"
    assert len(list(folder.glob("loop-*-model"))) == 1


def test_a_save_after_an_interrupted_update_is_refused(tmp_path):
    class Interrupt(lb.StepCallback):
        def after_update(self, step):
            raise KeyboardInterrupt

    model = Counting()
    loop, scheduler = small_loop(model, [lb.EMA(), Interrupt()])
    with loop:
        with pytest.raises(KeyboardInterrupt):
            step(loop, model, scheduler)
        with pytest.raises(lb.CheckpointError, match="interrupted in the middle of its update"):
            loop.save(tmp_path)


def test_a_callback_that_refuses_its_state_leaves_the_others_and_the_loop_as_they_were(tmp_path):
    model, ema = Counting(), lb.EMA()
    loop, scheduler = small_loop(model, [lb.EMA(), lb.PostHocEMA(tmp_path / "posthoc", [0.05])])
    with loop:
        step(loop, model, scheduler)
        loop.save(tmp_path)
    loop, scheduler = small_loop(model, [ema, lb.PostHocEMA(tmp_path / "posthoc", [0.1])])
    with loop:
        with pytest.raises(lb.CheckpointError, match="sigma_rels"):
            loop.load(tmp_path)
        step(loop, model, scheduler)
    assert ema.num_updates == loop.global_step == 1


def test_a_buffer_that_appears_in_training_is_saved_and_another_optimizer_is_refused(tmp_path):
    model, fresh = Counting(), Counting()
    with small_loop(model)[0] as loop:
        model.register_buffer("seen", torch.ones(3))
        loop.save(tmp_path)
    with small_loop(fresh)[0] as loop, pytest.raises(lb.CheckpointError, match="seen is not in the model"):
        loop.load(tmp_path)
    fresh.register_buffer("seen", torch.zeros(3))
    with small_loop(fresh, optimizer=torch.optim.SGD)[0] as loop, pytest.raises(lb.CheckpointError, match="Adafactor"):
        loop.load(tmp_path)
    with small_loop(fresh)[0] as loop:
        loop.load(tmp_path)
    assert fresh.seen.tolist() == [1, 1, 1]


@on_engines("ddp")
def test_an_optimizer_that_keeps_its_state_in_an_inner_one_is_refused(engine, tmp_path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    with lb.Loop(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)) as loop:
        with loop.step():
            loop.backward(model(torch.ones(2)).sum())
        with pytest.raises(lb.UnsupportedError, match="ZeroRedundancyOptimizer keeps state beside"):
            loop.save(tmp_path)
