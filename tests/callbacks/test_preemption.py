"""A signal or a time limit gives one whole checkpoint, from which the run goes on to the bit."""

import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from functools import partial

import pytest
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import lightning_ballast as lb
from tests.callbacks.resume.running import assert_goes_on_to_the_bit, run
from tests.support.models import Ramp
from tests.support.programs import run_module
from tests.support.running import at, fit, from_all_ranks, incidents, make_trainer, on_engines, rank
from tests.support.shuffled import Job, shuffled
from tests.support.signalling import in_a_slurm_job, last_rank, signalling


class Validating(Job):
    def val_dataloader(self):
        return range(3)


def check(engine, make, folder, sender, **options):
    """Returns the incident."""

    def go(*more, start=None):
        callbacks = [lb.Preemption(folder / "saved"), lb.EMA(0.5), lb.GradientClip(), *more]
        return run(engine, make(), callbacks, start, max_epochs=2, default_root_dir=folder, **options)

    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)]
    whole = go()
    with pytest.raises(lb.Preempted) as stop:
        go(sender)
    assert [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)] == handlers
    (path,) = (folder / "saved").iterdir()
    assert (stop.value.code, stop.value.checkpoint, lb.latest_checkpoint(folder)) == (75, str(path), path)
    assert_goes_on_to_the_bit(go(start=path), whole, path)
    (incident,) = incidents(folder)
    assert (incident["kind"], incident["checkpoint"]) == ("preemption", str(path))
    return incident


@pytest.mark.parametrize(
    ("hook", "number", "sharded"),
    [("on_after_backward", signal.SIGTERM, False), ("on_validation_batch_end", signal.SIGUSR1, True)],
    ids=["backward", "validation"],
)
@on_engines()
def test_a_signal_to_one_rank(engine, hook, number, sharded, tmp_path):
    options = {"accumulate_grad_batches": 2, "val_check_interval": 2, "sharded_checkpoint": sharded}
    make = partial(Validating, size=4 if engine in ("single", "tp") else 2, plateau=False)
    incident = check(engine, make, tmp_path, signalling(hook, 1, number), **options)
    assert (incident["step"], incident["ranks"]) == (1 if sharded else 2, [last_rank()])


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_epoch_end"])
@on_engines("ddp")
def test_a_signal_at_the_start_or_between_two_epochs(engine, hook, tmp_path):
    sender = signalling(hook, 0 if hook == "on_fit_start" else 6, signal.SIGUSR1, victim=0)
    assert check(engine, Job, tmp_path, sender)["step"] == (1 if hook == "on_fit_start" else 6)


@pytest.mark.parametrize("seed", range(3))
@on_engines("ddp", "fsdp2")
def test_a_signal_at_any_moment(engine, seed, tmp_path):
    """It comes from another thread, so it may land anywhere in the next few steps."""
    chance = random.Random(f"{engine}{seed}")
    victim, step = chance.randrange(2), chance.randrange(1, 8)
    timer = threading.Timer(chance.uniform(0, 0.02), os.kill, (os.getpid(), signal.SIGTERM))

    def send(trainer, _):
        if rank() == victim and trainer.global_step in (step, step + 2):
            timer.start() if trainer.global_step == step else timer.join()

    check(engine, Validating, tmp_path, at("on_train_batch_start", send), val_check_interval=2)


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_loader_workers_outlive_a_signal_to_the_whole_job_and_then_end(start_method, tmp_path):
    others, workers = set(multiprocessing.active_children()), []

    def signal_all(trainer, _):
        if trainer.global_step == 1 and not workers:
            workers.extend(set(multiprocessing.active_children()) - others)
            for name in ("USR1", "TERM"):  # From a third process, as from a launcher.
                os.system(f"kill -{name} {os.getpid()} {workers[0].pid}")

    loader = partial(shuffled, num_workers=1, prefetch_factor=1, multiprocessing_context=start_method)
    model = Job(loader)
    with pytest.raises(lb.Preempted):
        run(
            "single",
            model,
            [lb.Preemption(tmp_path), at("on_train_batch_start", signal_all)],
            accumulate_grad_batches=5,
        )
    assert len(model.history) == 10
    workers[0].terminate()
    workers[0].join(20)
    assert workers[0].exitcode == 0


def end_a_program(_):
    program = subprocess.Popen(["sleep", "5"])
    program.terminate()
    return program.wait()


def test_a_loader_worker_can_end_a_program_that_it_has_started(tmp_path):
    codes, model = [], Ramp()
    model.train_dataloader = lambda: DataLoader(range(1), num_workers=1, collate_fn=end_a_program)
    model.on_train_batch_start = lambda batch, _: codes.append(batch)
    fit("single", model, [lb.Preemption(tmp_path)])
    assert codes == [-signal.SIGKILL]


def test_a_trial_of_the_tuner_stops_and_leaves_nothing_to_resume_from(tmp_path):
    model = Ramp(20)
    model.lr = 1.0
    model.on_after_backward = lambda: model.global_step == 2 and os.kill(os.getpid(), signal.SIGTERM)
    trainer = make_trainer("single", [preemption := lb.Preemption(tmp_path / "saved")])
    with pytest.raises(lb.Preempted) as stop:
        Tuner(trainer).lr_find(model, num_training=10, early_stop_threshold=None)
    preemption.teardown(trainer, model, "fit")  # An old Tuner does not put the callbacks back after an exception.
    assert (stop.value.code, stop.value.checkpoint, lb.latest_checkpoint(tmp_path / "saved")) == (75, "", None)


@pytest.mark.slow
def test_lightnings_launcher_lets_rank_0_finish_after_the_others_have_left(tmp_path):
    code, errors = run_module(__name__, tmp_path)
    assert code == 75, errors
    assert lb.latest_checkpoint(tmp_path).name == "preempted-step=2.ckpt"


def test_a_checkpoint_replaces_none(tmp_path):
    for _ in range(2):
        with pytest.raises(lb.Preempted):
            fit("single", Ramp(), [lb.Preemption(tmp_path), signalling("on_train_batch_start", 0)])
    assert {path.name for path in tmp_path.iterdir()} == {"preempted-step=1.ckpt", "preempted-step=1-v1.ckpt"}


@on_engines("single", "ddp")
def test_after_the_last_step_it_saves_and_lets_fit_finish(engine, tmp_path):
    ended = []
    callbacks = [
        lb.Preemption(tmp_path),
        signalling("on_after_backward", 3),
        at("on_train_end", lambda *_: ended.append(1)),
    ]
    fit(engine, Ramp(), callbacks, limit_val_batches=0)
    assert (ended, lb.latest_checkpoint(tmp_path).name) == ([1], "preempted-step=4.ckpt")


@pytest.mark.parametrize("source", ["argument", "slurm"])
@on_engines("single", "ddp")
def test_it_stops_by_itself_and_requeues_while_there_is_time(engine, source, tmp_path):
    end = time.time() + 4
    limit = {"time_limit": timedelta(seconds=4)} if source == "argument" else {}
    variables = {"ARRAY_JOB_ID": 5, "ARRAY_TASK_ID": 2} | ({} if limit else {"JOB_END_TIME": int(end)})
    slow = at("on_train_batch_end", lambda *_: time.sleep(0.05))
    with in_a_slurm_job(tmp_path, **variables) as calls:
        trainer = make_trainer(engine, [lb.Preemption(tmp_path / "saved", **limit), slow])
        with pytest.raises(lb.Preempted):
            trainer.fit(Ramp(80))  # The sleeps alone would last until the end.
        assert calls() == ["requeue 5_2"]
    assert set(from_all_ranks(lb.latest_checkpoint(tmp_path).name)) == {f"preempted-step={trainer.global_step}.ckpt"}


@pytest.mark.parametrize(
    ("number", "requeue", "expected"),
    [(signal.SIGUSR1, True, ["requeue 7"]), (signal.SIGUSR1, False, []), (signal.SIGTERM, True, [])],
)
def test_a_cancelled_job_does_not_come_back(number, requeue, expected, tmp_path):
    callbacks = [lb.Preemption(tmp_path, requeue=requeue), signalling("on_train_batch_start", 1, number)]
    with in_a_slurm_job(tmp_path) as calls:
        with pytest.raises(lb.Preempted):
            fit("single", Ramp(), callbacks)
        assert calls() == expected


@on_engines("ddp")
def test_a_folder_that_cannot_be_made_is_refused_at_the_start(engine, tmp_path):
    (tmp_path / "file").touch()
    model = Ramp()
    with pytest.raises(lb.StorageError, match=r"file/saved.*another folder"):
        fit(engine, model, [lb.Preemption(tmp_path / "file" / "saved")])
    assert not model.seen["train"]


def test_the_time_limit_of_an_earlier_programs_pickle_counts_from_its_load(tmp_path, monkeypatch):
    """A module may take its callbacks from the hyperparameters of the checkpoint that it resumes."""
    with monkeypatch.context() as yesterday:
        yesterday.setattr(time, "time", lambda now=time.time(): now - 86_400)  # noqa: B008
        stopper = lb.Preemption(tmp_path, time_limit=3600)
        yesterday.setattr(multiprocessing.current_process(), "authkey", b"another program's")
        stored = pickle.dumps(stopper)
    assert fit("single", Ramp(3), [pickle.loads(stored)]).global_step == 3
    with pytest.raises(lb.Preempted):
        fit("single", Ramp(3), [pickle.loads(pickle.dumps(stopper))])


@pytest.mark.parametrize("limit", [0, "4:00:00", timedelta(0)])
def test_a_wrong_time_limit(limit):
    with pytest.raises(lb.ConfigurationError, match="`time_limit` must be a finite number, above 0"):
        lb.Preemption("saved", time_limit=limit)


if __name__ == "__main__":
    try:
        fit("ddp", Ramp(), [lb.Preemption(sys.argv[1]), signalling("on_after_backward", 1)])
    finally:
        time.sleep(9 if rank() == 0 else 0)  # The launcher looks at its ranks every five seconds.
