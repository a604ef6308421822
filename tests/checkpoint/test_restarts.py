"""The same command, started again, goes on from the newest good state of the live branch."""

import shutil
import signal
from contextlib import suppress
from pathlib import Path
from time import sleep
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment

import lightning_ballast as lb
from lightning_ballast.locations import entries, locate
from lightning_ballast.rules import Outliers
from tests.support.faulty import NAN, FaultyRamp
from tests.support.looping import Job
from tests.support.models import Net, Ramp, TwoPlayers, filled, global_batch
from tests.support.releases import is_before
from tests.support.running import (
    assert_close,
    at,
    fit,
    from_all_ranks,
    full_weights,
    leftovers,
    logged_messages,
    on_engines,
    rank,
    saving_on_exception,
)
from tests.support.signalling import in_a_slurm_job, signalling

LATEST = object()


def start(folder, steps, *others, engine="single", model=None, path=LATEST, saver=None, ballast=True, **options):
    """Runs the job until that step or a preemption, and returns the step that it began at."""
    saver = {"filename": "{step}", "every_n_train_steps": 2, "save_top_k": -1} | (saver or {})
    callbacks = [ModelCheckpoint(folder, **saver), *others, *([lb.ExactResume(0)] if ballast else [])]
    path, began = lb.latest_checkpoint(folder) if path is LATEST else path, []
    callbacks.append(at("on_train_start", lambda trainer, _: began.append(trainer.global_step)))
    options |= {"max_steps": steps, "enable_checkpointing": True, "sharded_checkpoint": True, "ckpt_path": path}
    with suppress(lb.Preempted):
        fit(engine, model or Ramp(99), callbacks, **options)
    return began[0]


def newest(folder):
    return locate(lb.latest_checkpoint(folder)).name


def names_in(folder):
    return sorted(entry.name for entry in entries(locate(folder)))


def flip(file, position, bit=1):
    data = bytearray(file.read_bytes())
    data[position(data) if callable(position) else position] ^= bit
    file.write_bytes(bytes(data))


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    if request.param == "disk":
        yield str(tmp_path)
    else:
        with (bucket := request.getfixturevalue("bucket")).reachable():
            yield f"{bucket.url}/run"


# Lineage


@pytest.mark.parametrize("first_run_has_lineage", [True, False])
def test_the_live_branch_wins_over_a_higher_step_even_on_a_slow_clock(folder, first_run_has_lineage):
    start(folder, 8, ballast=first_run_has_lineage)
    names = {"filename": "{step}", "every_n_train_steps": 1}
    with mock.patch("lightning_ballast.checkpoint.lineage.time") as clock:
        clock.time_ns.return_value = 0
        start(folder, 5, path=f"{folder}/step=4.ckpt", saver=names)
        assert newest(folder) == "step=5.ckpt"
        start(folder, 3, path=f"{folder}/step=2.ckpt", saver=names)
        assert newest(folder) == "step=3.ckpt"
        assert start(folder, 9, saver={"every_n_train_steps": 9}) == 3
    assert newest(folder) == "step=9.ckpt"


@pytest.mark.parametrize("first_run_has_lineage", [True, False])
def test_a_start_from_step_0_takes_over_only_once_it_is_as_far(folder, first_run_has_lineage):
    start(folder, 6, ballast=first_run_has_lineage, saver=(saver := {"save_top_k": 1, "save_last": True}))
    start(folder, 2, path=None, saver=saver)
    assert start(folder, 8, saver=saver) == 6
    start(folder, 8, path=None, saver={"filename": "again-{step}", "every_n_train_steps": 8})
    assert newest(folder) == "again-step=8.ckpt"


def test_a_start_from_step_0_that_fits_twice_does_not_take_over(tmp_path):
    start(tmp_path, 6)
    trainer = fit("single", model := Ramp(1), [lb.StepTimer()], max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model)
    trainer.save_checkpoint(tmp_path / "trial.ckpt")
    assert (trainer.global_step, newest(tmp_path)) == (2, "step=6.ckpt")


def test_the_order_survives_a_copy_of_the_folder(tmp_path):
    start(run := tmp_path / "run", 8)
    start(run, 3, path=run / "step=2.ckpt", saver={"every_n_train_steps": 3})
    (copy := tmp_path / "copy").mkdir()
    for name in names_in(run):
        shutil.copyfile(run / name, copy / name)
    assert newest(copy) == "step=3.ckpt"


def test_a_run_that_goes_on_without_ballast_is_followed(tmp_path):
    start(tmp_path, 2)
    assert [start(tmp_path, steps, ballast=False) for steps in (4, 6)] == [2, 4]


def test_a_loop_that_has_gone_back_is_followed(folder):
    for path, until in ((None, (1, 4)), (f"{folder}/step=1.ckpt", (2,))):
        with (job := Job("single", [])).loop as loop:
            loop.load(path)
            for step in until:
                job.train(step)
                loop.save(f"{folder}/step={step}.ckpt")
    assert newest(folder) == "step=2.ckpt"


# Damage


def in_a_weight(step):
    return lambda data: data.index(torch.full((2,), float(step)).numpy().tobytes())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "file", "position"),
    [
        ("ddp", "step=4.ckpt", "weight"),
        ("fsdp2", "step=4.ckpt/__1_0.distcp", "weight"),
        ("fsdp1", "step=4.ckpt/.metadata", "middle"),
        ("zero3", "step=4.ckpt/checkpoint/*rank_1*optim*", "weight"),
    ],
)
def test_a_flipped_bit_in_the_newest_costs_one_interval_and_no_restart(engine, file, position, tmp_path):
    start(tmp_path, 4, engine=engine)
    if rank() == 0:
        flip(next(tmp_path.glob(file)), in_a_weight(4) if position == "weight" else lambda data: len(data) // 2)
    from_all_ranks(None)
    assert start(tmp_path, 6, engine=engine) == 2
    assert newest(tmp_path) == "step=6.ckpt"


def test_damage_that_a_load_finds_sends_the_next_restart_to_the_older_one(folder):
    start(folder, 4)
    flip(locate(f"{folder}/step=4.ckpt"), in_a_weight(4))
    with pytest.raises(lb.CheckpointError, match="it is damaged"):  # This process has not found it by itself.
        start(folder, 6, path=f"{folder}/step=4.ckpt")
    assert newest(folder) == "step=2.ckpt"


@pytest.mark.parametrize("damage", [lambda file: flip(file, in_a_weight(2)), lambda file: file.write_bytes(b"PK")])
def test_a_damaged_only_checkpoint_is_an_error_at_each_restart(tmp_path, damage):
    start(tmp_path, 2)
    damage(tmp_path / "step=2.ckpt")
    for _ in range(2):
        with pytest.raises(lb.CheckpointError, match="none of them loads"):
            start(tmp_path, 4)


def test_a_loop_goes_on_from_the_newest_that_loads(tmp_path):
    with (job := Job("single", [])).loop as loop:
        for step in (1, 2):
            job.train(step)
            loop.save(tmp_path / f"{step}.ckpt")
        flip(next(tmp_path.glob("2.ckpt/*-model/*")), -200)
        loop.load(lb.latest_checkpoint(tmp_path))
        assert loop.global_step == 1


# Doubt


def spoiling(step):
    def spoil(trainer, module):
        if trainer.global_step == step:
            module.body.w.data.fill_(NAN)

    return at("on_train_batch_start", spoil)


@pytest.mark.parametrize("saver", [{"save_top_k": 1}, {"save_top_k": 0, "save_last": True}])
def test_bad_weights_never_replace_the_last_good_checkpoint(folder, saver):
    saver |= {} if is_before("lightning", "2.5.3") else {"save_on_exception": True}
    with pytest.raises(lb.NonFiniteError):
        start(folder, 20, lb.NonFiniteGuard(max_consecutive=5), spoiling(3), saver=saver)
    assert len(names_in(folder)) == 1
    assert start(folder, 6, lb.NonFiniteGuard(), saver=saver) == 2


@on_engines("single", "ddp", "zero2")
def test_a_save_waits_out_a_doubt_and_one_bad_batch_raises_none(engine, tmp_path):
    model = FaultyRamp(99, faults={1: NAN, 4: NAN, 5: NAN})
    start(tmp_path, 8, lb.NonFiniteGuard(), engine=engine, model=model)
    assert names_in(tmp_path) == [f"step={step}.ckpt" for step in (2, 4, 7, 8)]


def test_a_run_that_ends_in_doubt_saves_and_keeps_the_last_good_checkpoint(tmp_path):
    start(tmp_path, 4, lb.NonFiniteGuard(), spoiling(2), saver={"save_top_k": 1, "save_last": True})
    assert names_in(tmp_path) == ["last.ckpt", "last.ckpt.before-doubt.ckpt", "step=2.ckpt", "step=4.ckpt"]
    assert start(tmp_path, 4, lb.NonFiniteGuard()) == 2


def test_a_loops_save_in_doubt_keeps_the_good_one_until_there_is_another(folder):
    with (job := Job("single", [lb.NonFiniteGuard()], faults={1: NAN, 2: NAN, 3: NAN})).loop as loop:
        for step, expected in ((1, 1), (3, 1), (4, 1), (5, 5), (6, 6)):
            job.train(step)
            loop.save(f"{folder}/last.ckpt")
            with Job("single", []).loop as other:
                other.load(lb.latest_checkpoint(folder))
                assert other.global_step == expected
    assert names_in(folder) == ["last.ckpt"]


@on_engines("single", "fsdp2")
def test_a_stop_waits_until_the_weights_are_trusted_again(engine, tmp_path):
    stopping = [lb.NonFiniteGuard(), lb.Preemption(tmp_path), signalling("on_train_batch_start", 2)]
    model = FaultyRamp(99, faults={1: NAN, 2: NAN, 3: NAN})
    start(tmp_path, 20, *stopping, engine=engine, model=model, saver={"every_n_train_steps": 99})
    assert newest(tmp_path) == "preempted-step=5.ckpt"


@pytest.mark.parametrize("can_go_back", [False, True])
def test_a_stop_that_cannot_wait_saves_the_restore_point_or_is_passed_over(tmp_path, can_go_back):
    def doubt(trainer, module):
        if trainer.global_step == 2:
            go_back = (lambda: module.body.w.data.fill_(2)) if can_go_back else None
            preemption._run.doubt.raise_("test", "the test says so", go_back)

    others = [preemption := lb.Preemption(tmp_path), at("on_train_batch_start", doubt), spoiling(2)]
    with mock.patch("lightning_ballast.callbacks.preemption._SECONDS_OF_PATIENCE", -1):
        start(tmp_path, 20, *others, signalling("on_train_batch_start", 2))
    assert newest(tmp_path) == ("preempted-step=3.ckpt" if can_go_back else "step=2.ckpt")
    assert_close(torch.load(lb.latest_checkpoint(tmp_path))["state_dict"]["body.w"], filled(2), 0)


def test_bad_weights_in_checkpoints_with_no_lineage_cost_one_restart(folder):
    start(folder, 4, spoiling(3), ballast=False, saver={"save_last": True})
    with pytest.raises(lb.NonFiniteError), logged_messages() as messages:
        start(folder, 20, lb.NonFiniteGuard(max_consecutive=3))
    assert "now prefers an older one" in messages[-1]
    assert start(folder, 3, lb.NonFiniteGuard(), saver={"every_n_train_steps": 3}) == 2
    assert newest(folder) == "step=3.ckpt"


def test_a_checkpoint_stays_until_a_step_has_vouched_for_the_next(tmp_path):
    def spoil(trainer, module):  # It is saved before any forward has met these weights.
        if trainer.global_step == 6:
            module.body.w.data.fill_(NAN)

    for others in ([at("on_train_batch_end", spoil)], []):
        with pytest.raises(lb.NonFiniteError):
            start(tmp_path, 20, lb.NonFiniteGuard(max_consecutive=3), *others, saver={"save_top_k": 1})
        assert [path.name for path in sorted(tmp_path.glob("*.ckpt"))] == ["step=4.ckpt", "step=6.ckpt"]
    assert start(tmp_path, 5, lb.NonFiniteGuard()) == 4


def test_the_only_checkpoint_stays_until_a_step_has_vouched_for_what_overwrites_it(folder):
    def spoil(trainer, module):
        seen.append(names_in(folder))
        if trainer.global_step == 6:
            module.body.w.data.fill_(NAN)

    seen, saver = [], {"save_top_k": 0, "save_last": True}
    for others in ([at("on_train_batch_end", spoil)], []):
        with pytest.raises(lb.NonFiniteError):
            start(folder, 20, lb.NonFiniteGuard(max_consecutive=3), *others, saver=saver)
    assert seen[5] == ["last.ckpt"]
    assert start(folder, 8, lb.NonFiniteGuard(), saver=saver) == 4
    assert [name for name in names_in(folder) if name.endswith(".ckpt")] == ["last.ckpt"]


@pytest.mark.parametrize(
    "savers",
    [
        [{"save_top_k": 1, "save_last": True}],
        [{"save_top_k": 1, "save_last": "link", "filename": "model"}],
        [{"save_top_k": 2, "monitor": "val", "filename": "best"}, {"every_n_train_steps": 3, "save_last": True}],
        [{"save_top_k": 2, "monitor": "val", "save_weights_only": True}, {"save_top_k": 0, "save_last": True}],
    ],
)
def test_savers_do_in_a_healthy_run_what_they_do_without_ballast(tmp_path, savers):
    def outcome(folder, *callbacks):
        for epochs, path in ((4, None), (8, "last"), (2, None)):
            made = [ModelCheckpoint(folder, **each) for each in savers]
            fit("single", Scored(1), [*callbacks, *made], max_epochs=epochs, enable_checkpointing=True, ckpt_path=path)
            steps = {file.name: torch.load(file)["global_step"] for file in folder.iterdir()}
            paths = [[each.best_model_path, each.last_model_path, *each.best_k_models] for each in made]
            yield steps, [[Path(path).name for path in each] for each in paths]

    assert list(outcome(tmp_path / "with", lb.NonFiniteGuard())) == list(outcome(tmp_path / "without"))


class Steady(Net):
    def training_step(self, batch, batch_idx):
        return self.loss() / global_batch(self.batch_number)[2]


@pytest.mark.parametrize("trouble", ["a stop", "a save", "a save before any forward"])
def test_a_job_heals_whenever_it_is_saved_around_a_rollback(tmp_path, trouble):
    def break_once(trainer, module):
        if trainer.global_step == 40 and not broken:
            broken.append(True)
            for weight in module.parameters():
                weight.data.mul_(100)

    def crash(trainer, _):
        if trainer.global_step == 41:
            raise KeyError

    broken, model, failures = [], None, 0
    every = {"a stop": 30, "a save": 41, "a save before any forward": 20}[trouble]
    first = {"a stop": [signalling("on_train_batch_start", 40)], "a save": []}.get(trouble)
    first = [at("on_train_batch_start", crash)] if first is None else first
    while model is None or model.trainer.global_step < 60:
        rollback = lb.SpikeRollback(snapshot_every=10, outliers=Outliers(warmup_steps=16))
        callbacks = [rollback, lb.Preemption(tmp_path), at("on_train_batch_end", break_once)]
        model, others, first = Steady(99), first, []
        try:
            start(tmp_path, 60, *callbacks, *others, model=model, saver={"every_n_train_steps": every, "save_top_k": 1})
        except (KeyError, lb.DivergenceError):
            failures += 1
            assert failures <= 2 * (trouble == "a save before any forward")
            model = None
    for weights in (model.state_dict(), torch.load(lb.latest_checkpoint(tmp_path))["state_dict"]):
        assert max(weight.abs().max() for weight in weights.values() if weight.is_floating_point()) < 20


def test_a_fault_in_the_code_does_not_eat_the_whole_run(tmp_path):
    start(tmp_path, 12)
    tried = []
    for _ in range(5):
        tried.append(newest(tmp_path))
        with pytest.raises(lb.NonFiniteError):
            start(tmp_path, 20, lb.NonFiniteGuard("raise"), model=FaultyRamp(99, faults=dict.fromkeys(range(99), NAN)))
    assert tried == [f"step={step}.ckpt" for step in (12, 10, 8, 6, 12)]


class FailsHalfway(Net):
    def __init__(self, fails):
        super().__init__(6)
        self.fails = fails

    def on_train_start(self):
        def fail(optimizer, *_):
            if self.fails and self.global_step == 3:
                raise torch.OutOfMemoryError

        optimizer = self.trainer.optimizers[0]
        getattr(optimizer, "optimizer", optimizer).register_step_post_hook(fail)


@pytest.mark.parametrize("rescuer", [saving_on_exception, OnExceptionCheckpoint])
@on_engines("single", "fsdp2", "zero2")
def test_half_an_optimizer_step_is_never_saved(engine, rescuer, tmp_path):
    with pytest.raises(torch.OutOfMemoryError):
        model = FailsHalfway(True)
        start(tmp_path, 6, rescuer(tmp_path, "rescued"), engine=engine, model=model)
    assert names_in(tmp_path) == ["step=2.ckpt"]
    with pytest.raises(lb.CheckpointError, match="in the middle of its update"):
        model.trainer.save_checkpoint(tmp_path / "by hand.ckpt")


def test_a_batch_in_which_only_one_optimizer_has_stepped_is_never_saved(tmp_path):
    def fail(trainer, _):
        if trainer.global_step == 3:
            raise KeyError

    callbacks = [lb.ExactResume(0), at("on_before_backward", fail), saving_on_exception(tmp_path, "rescued")]
    with pytest.raises(KeyError):
        fit("single", TwoPlayers(), callbacks, enable_checkpointing=True)
    assert not names_in(tmp_path)


# Preemption


def test_preemptions_do_not_pile_up_and_one_stays_to_fall_back_on(folder):
    for step in (1, 2, 3, 4):
        start(folder, 99, lb.Preemption(folder), signalling("on_train_batch_start", step), saver={"save_top_k": 0})
    assert [name for name in names_in(folder) if name.startswith("pre")] == [f"preempted-step={n}.ckpt" for n in (4, 5)]


def test_a_preemption_removes_nothing_of_another_run(tmp_path):
    for step, path in ((1, None), (2, None), (3, LATEST), (4, LATEST)):
        stopping = [lb.Preemption(tmp_path), signalling("on_train_batch_start", step)]
        start(tmp_path, 99, *stopping, path=path, saver={"save_top_k": 0})
    assert sorted(path.name for path in tmp_path.glob("pre*")) == [f"preempted-step={n}.ckpt" for n in (2, 4, 5)]


@pytest.mark.parametrize("own_folder", [".", "stops"])
def test_last_finds_a_preemption_and_what_was_saved_after_it(tmp_path, own_folder):
    def job(steps, *others):
        return start(tmp_path / "run", steps, lb.Preemption(tmp_path / "run" / own_folder), *others, path="last")

    assert [job(99, signalling("on_train_batch_start", 2)), job(6), job(7)] == [0, 3, 6]


def test_a_stop_of_a_run_that_is_behind_removes_nothing_of_the_one_ahead(tmp_path):
    for step in (4, 5):
        start(tmp_path, 99, lb.Preemption(tmp_path), signalling("on_train_batch_start", step))
    start(tmp_path, 10)
    before = set(names_in(tmp_path))
    start(tmp_path, 99, lb.Preemption(tmp_path), signalling("on_train_batch_start", 0), path=None)
    assert set(names_in(tmp_path)) == {*before, "preempted-step=1.ckpt"}


def test_last_finds_its_own_stop_in_a_folder_that_a_sweep_shares(tmp_path):
    def job(name, step):
        stopping = [lb.Preemption(tmp_path / "stops"), signalling("on_train_batch_start", step)]
        return start(tmp_path / name, 99, *stopping, path="last")

    assert [job("a", 2), job("b", 6), job("a", 4), job("b", 8)] == [0, 0, 3, 7]


@on_engines("single", "fsdp2")
def test_last_finds_a_stop_where_the_savers_folder_changes(engine, tmp_path):
    def job(number, step, path="last"):
        stopping = [lb.Preemption(tmp_path / "stops"), signalling("on_train_batch_start", step)]
        began = at("on_train_start", lambda trainer, _: steps.append(trainer.global_step))
        options = {"default_root_dir": tmp_path / str(number), "enable_checkpointing": True, "ckpt_path": path}
        with pytest.raises(lb.Preempted):
            fit(engine, Ramp(99), [lb.ExactResume(0), *stopping, began], **options)

    steps = []
    job(0, 2), job(1, 4), job(2, 0, None)
    assert steps == [0, 3, 0]


def test_last_finds_a_stop_in_a_bucket(bucket):
    with bucket.reachable():
        stop = lb.Preemption(folder := f"{bucket.url}/run")
        start(folder, 99, stop, signalling("on_train_batch_start", 2), path="last")
        assert [start(folder, steps, lb.Preemption(folder), path="last") for steps in (6, 7)] == [3, 6]


class SlowOrBroken(TorchCheckpointIO):
    def __init__(self, how):
        self.how = how

    def save_checkpoint(self, *args, **kwargs):
        sleep(0.2)
        if self.how == "raises":
            raise OSError("no room")
        if self.how == "slow":
            super().save_checkpoint(*args, **kwargs)


@pytest.mark.parametrize("how", ["slow", "raises", "writes nothing"])
@on_engines("single", "ddp")
def test_saved_is_said_only_of_a_checkpoint_that_opens(engine, how, tmp_path):
    present, path = [], tmp_path / "preempted-step=2.ckpt"
    callbacks = [lb.Preemption(tmp_path), signalling("on_train_batch_start", 1)]
    callbacks.append(at("on_exception", lambda *_: present.append(path.exists())))
    with pytest.raises(lb.Preempted if how == "slow" else OSError), logged_messages() as messages:
        fit(engine, Ramp(), callbacks, plugins=[AsyncCheckpointIO(SlowOrBroken(how))])
    assert present == [how == "slow"]
    assert any("Saved" in message for message in messages) == (how == "slow" and rank() == 0)


def test_a_time_limit_counts_the_write_of_a_background_plugin(tmp_path):
    plugins = [AsyncCheckpointIO(SlowOrBroken("slow"))]
    with mock.patch("lightning_ballast.callbacks.preemption._Deadline.note_a_save") as noted:
        start(tmp_path, 2, lb.Preemption(tmp_path, time_limit=1000), plugins=plugins)
    assert max(call.args[0] for call in noted.call_args_list) >= 0.2


def test_lightnings_own_requeue_waits_for_a_background_plugin(tmp_path):
    present = []
    with (
        in_a_slurm_job(tmp_path, NTASKS=1, PROCID=0, LOCALID=0, NODEID=0),
        mock.patch(
            "lightning.pytorch.trainer.connectors.signal_connector.call",
            lambda *_, **__: present.append((tmp_path / "hpc_ckpt_1.ckpt").exists()) or 0,
        ),
    ):
        callbacks = [lb.StepTimer(), signalling("on_train_batch_start", 1, signal.SIGUSR1)]
        plugins = [AsyncCheckpointIO(SlowOrBroken("slow")), SLURMEnvironment()]
        fit("single", Ramp(), callbacks, plugins=plugins, default_root_dir=tmp_path)
    assert present == [True]


def test_a_folder_that_takes_no_file_is_refused_at_the_start():
    with pytest.raises(lb.StorageError, match="Cannot write to /proc/self"):  # Not even root may write there.
        fit("single", model := Ramp(), [lb.Preemption(Path("/proc/self"))])
    assert not model.seen["train"]


# The end of a validation


class Scored(Ramp):
    SCORES = (5.0, 4.0, 4.5, 4.5, 3.0, 3.5, 3.5, 3.5, 1.0, 1.0)

    def validation_step(self, batch, batch_idx):
        self.log("val", self.SCORES[self.global_step - 1], batch_size=1)


@pytest.mark.parametrize("callback", [lb.ExactResume, lb.StepTimer])
@pytest.mark.parametrize(("changed", "end"), [({"patience": 2}, 4), ({"patience": 3}, 8), (None, 10)])
def test_an_early_stop_holds_until_the_callback_is_changed(tmp_path, callback, changed, end):
    def job(stopper):
        callbacks = [callback(), ModelCheckpoint(tmp_path), *([EarlyStopping("val", **stopper)] if stopper else [])]
        options = {"max_epochs": 10, "enable_checkpointing": True, "ckpt_path": lb.latest_checkpoint(tmp_path)}
        trainer = fit("single", Scored(1), callbacks, **options)
        assert not leftovers(trainer)
        assert_close(full_weights(trainer)["body.w"], filled(trainer.global_step), 0)
        return trainer.global_step

    assert [job({"patience": 2}), job({"patience": 2}), job(changed), job(changed)] == [4, 4, end, end]


def test_an_error_at_a_validations_end_keeps_no_callback_from_seeing_it(tmp_path):
    def job(fails_at):
        stopper = EarlyStopping("val", patience=2, check_on_train_epoch_end=False)
        failing = at("on_validation_end", lambda trainer, _: trainer.global_step == fails_at and 1 / 0)
        callbacks = [lb.ExactResume(0), failing, stopper, best, rescuer]
        options = {"val_check_interval": 1, "enable_checkpointing": True}
        return fit("single", Scored(10), callbacks, ckpt_path=lb.latest_checkpoint(tmp_path / "all"), **options)

    best, rescuer = (
        ModelCheckpoint(tmp_path / "best", "{step}", "val", save_on_train_epoch_end=False),
        saving_on_exception(tmp_path / "all", "rescued"),
    )
    with pytest.raises(ZeroDivisionError):
        job(2)
    assert (job(None).global_step, names_in(tmp_path / "best")) == (4, ["step=2.ckpt"])
