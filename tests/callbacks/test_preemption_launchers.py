"""`Preemption` under what SLURM, submitit and LSF really do."""

import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import forkserver

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, WeightedRandomSampler
from torch.utils.data._utils import worker

import lightning_ballast as lb
from lightning_ballast.core import slurm
from tests.support.models import Ramp
from tests.support.running import at, fit, from_all_ranks, on_engines, rank
from tests.support.signalling import from_outside, in_a_slurm_job, in_sessions, set_slurm_status, signalling

PERSISTENT = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}


@contextmanager
def handling(number, handler):
    earlier = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, earlier)


def preempt(folder, number, *more, plugins=None, **options):
    callbacks = [lb.Preemption(folder, **options), signalling("on_train_batch_start", 1, number), *more]
    with pytest.raises(lb.Preempted) as stop:
        fit("single", Ramp(), callbacks, plugins=plugins, default_root_dir=folder)
    assert stop.value.checkpoint == str(folder / "preempted-step=2.ckpt")


def test_lsfs_warning_needs_no_setting(tmp_path):
    preempt(tmp_path, signal.SIGUSR2)


@on_engines("single", "ddp")
def test_submitits_handler_runs_on_all_ranks_after_the_save_and_decides_the_rest(engine, tmp_path):
    """The signal reaches only the last rank. As submitit's does, the handler requeues and exits on rank 0 alone."""
    found = []

    def handler(number, _):
        found.append((number, lb.latest_checkpoint(tmp_path).name))
        if rank() == 0:
            sys.exit(144)

    callbacks = [lb.Preemption(tmp_path), signalling("on_after_backward", 1, signal.SIGUSR2)]
    with in_a_slurm_job(tmp_path) as calls, handling(signal.SIGUSR2, handler):
        with pytest.raises(SystemExit) as stop:
            fit(engine, Ramp(), callbacks)
        assert calls() == []
    assert found == [(signal.SIGUSR2, "preempted-step=2.ckpt")]
    assert from_all_ranks(stop.value.code) == ([144] if engine == "single" else [144, 75])


@pytest.mark.parametrize("requeues", [True, False])
def test_after_a_handler_that_returns_the_job_is_requeued_once(requeues, tmp_path):
    def handler(*_):
        if requeues:
            os.system("scontrol requeue 7")
            set_slurm_status(tmp_path, "COMPLETING")

    with in_a_slurm_job(tmp_path) as calls, handling(signal.SIGUSR1, handler):
        preempt(tmp_path, signal.SIGUSR1)
        assert calls() == ["requeue 7"]


@pytest.mark.parametrize(("hook", "step"), [("on_after_backward", 3), ("on_train_end", 4)])
def test_a_signal_that_stops_nothing_reaches_its_handler_when_fit_ends(hook, step, tmp_path):
    events = []
    callbacks = [signalling(hook, step, signal.SIGUSR2), at("on_train_end", lambda *_: events.append("end"))]
    with handling(signal.SIGUSR2, lambda *_: events.append("handler")):
        fit("single", Ramp(), [lb.Preemption(tmp_path), *callbacks], limit_val_batches=0)
    assert events == ["end", "handler"]


def test_no_handler_runs_after_a_save_that_has_failed(tmp_path):
    heard = []
    callbacks = [signalling("on_after_backward", 1, signal.SIGUSR2), at("on_save_checkpoint", lambda *_: 1 / 0)]
    with handling(signal.SIGUSR2, lambda *_: heard.append(1)), pytest.raises(ZeroDivisionError):
        fit("single", Ramp(), [lb.Preemption(tmp_path), *callbacks])
    assert not heard


@pytest.mark.parametrize("signals", ["SIGINT", " int", 2, "2", [signal.SIGINT, "TERM"]])
def test_signals_as_users_write_them(signals, tmp_path):
    preempt(tmp_path, signal.SIGINT, signals=signals)


def test_a_signal_that_is_left_out_does_what_it_does_without_preemption(tmp_path):
    heard = []
    senders = [signalling("on_train_batch_start", 0, signal.SIGUSR2), signalling("on_train_batch_start", 2)]
    with handling(signal.SIGUSR2, lambda *_: heard.append(1)), pytest.raises(SIGTERMException):
        fit("single", Ramp(), [lb.Preemption(tmp_path, signals=["SIGUSR1"]), *senders])
    assert (heard, lb.latest_checkpoint(tmp_path)) == ([1], None)


def test_outside_the_main_thread_only_a_time_limit_is_on_offer(tmp_path):
    with ThreadPoolExecutor(1) as thread:
        with pytest.raises(lb.UnsupportedError, match=r"outside the main thread.*signals=\[\]"):
            thread.submit(fit, "single", Ramp(), [lb.Preemption(tmp_path)]).result()
        with pytest.raises(lb.Preempted):
            thread.submit(fit, "single", Ramp(), [lb.Preemption(tmp_path, time_limit=1, signals=[])]).result()


@pytest.mark.parametrize("signals", ["SIGUSR3", "SIG_IGN", 0, True, 1.5, [None], "KILL", signal.SIGCHLD])
def test_wrong_signals(signals):
    with pytest.raises(lb.ConfigurationError, match="`signals` has"):
        lb.Preemption("saved", signals=signals)


@pytest.mark.parametrize(
    ("number", "status", "version", "requeues"),
    [
        pytest.param(signal.SIGTERM, {"preempted": 1700000000}, "23.11.4", True, id="in its grace time"),
        pytest.param(signal.SIGTERM, {"preempted": 1700000000}, "24.05.0", False, id="SLURM does it itself"),
        pytest.param(signal.SIGTERM, {"state": "COMPLETING"}, "22.05.8", False, id="cancelled"),
        pytest.param(signal.SIGTERM, {"state": "COMPLETING", "preempted": 1700000000}, "22.05.8", False, id="both"),
        pytest.param(signal.SIGUSR1, {"state": "COMPLETING"}, "22.05.8", False, id="cancelled after a warning"),
        pytest.param(signal.SIGTERM, {"state": "COMPLETING", "reason": "TimeLimit"}, "22.05.8", True, id="timed out"),
    ],
)
def test_slurm_is_asked_why_the_job_ends(number, status, version, requeues, tmp_path):
    with in_a_slurm_job(tmp_path, version) as calls:
        preempt(tmp_path, number, at("on_save_checkpoint", lambda *_: set_slurm_status(tmp_path, **status)))
        assert calls() == ["requeue 7"] * requeues


def cancelling(folder, hook, step):
    return [at(hook, lambda *_: set_slurm_status(folder, "COMPLETING")), signalling(hook, step)]


def test_no_handler_brings_back_a_job_that_was_cancelled_during_the_save(tmp_path):
    with in_a_slurm_job(tmp_path) as calls, handling(signal.SIGUSR2, lambda *_: os.system("scontrol requeue 7")):
        preempt(tmp_path, signal.SIGUSR2, *cancelling(tmp_path, "on_save_checkpoint", 2))
        assert calls() == []


def test_nor_does_lightnings_auto_requeue_which_any_callback_delays(tmp_path):
    senders = [signalling("on_train_batch_start", 1, signal.SIGUSR1), *cancelling(tmp_path, "on_after_backward", 1)]
    with in_a_slurm_job(tmp_path, NTASKS=1, PROCID=0, LOCALID=0, NODEID=0) as calls:
        with pytest.raises(SIGTERMException):
            fit("single", Ramp(), [lb.GradientClip(), *senders], default_root_dir=tmp_path)
        assert (calls(), torch.load(tmp_path / "hpc_ckpt_1.ckpt")["global_step"]) == ([], 2)


@pytest.mark.parametrize("is_cancelled", [True, False])
def test_without_an_answer_sigterm_during_the_save_means_cancelled(is_cancelled, tmp_path):
    with in_a_slurm_job(tmp_path) as calls:
        (tmp_path / "status").unlink()
        preempt(tmp_path, signal.SIGUSR1, *[signalling("on_save_checkpoint", 2)] * is_cancelled)
        assert calls() == ["requeue 7"] * (not is_cancelled)


@pytest.mark.parametrize(("requeue", "expected"), [(None, []), (True, ["requeue 7"])])
def test_auto_requeue_off(requeue, expected, tmp_path):
    with in_a_slurm_job(tmp_path, NTASKS=1, PROCID=0, LOCALID=0, NODEID=0) as calls:
        preempt(tmp_path, signal.SIGUSR1, plugins=[SLURMEnvironment(auto_requeue=False)], requeue=requeue)
        assert calls() == expected


def test_a_lost_incident_does_not_cancel_the_requeue(tmp_path):
    (tmp_path / "ballast_incidents.jsonl").mkdir()
    with in_a_slurm_job(tmp_path) as calls:
        preempt(tmp_path, signal.SIGUSR1)
        assert calls() == ["requeue 7"]


def test_an_end_that_was_put_off_costs_one_question(tmp_path):
    with in_a_slurm_job(tmp_path, JOB_END_TIME=int(time.time())):
        set_slurm_status(tmp_path, end=int(time.time()) + 3600)
        assert fit("single", Ramp(20), [lb.Preemption(tmp_path)]).global_step == 20
    assert (tmp_path / "questions").read_text().count("asked") == 1


def test_an_end_that_comes_closer_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "_POLL_SECONDS", 0.05)
    callbacks = [
        at("on_train_start", lambda *_: set_slurm_status(tmp_path, end=int(time.time()))),
        at("on_train_batch_end", lambda *_: time.sleep(0.05)),
    ]
    with in_a_slurm_job(tmp_path, JOB_END_TIME=int(time.time()) + 3600) as calls:
        with pytest.raises(lb.Preempted):
            fit("single", Ramp(200), [lb.Preemption(tmp_path), *callbacks])
        assert calls() == ["requeue 7"]


def stopped_with_its_whole_group(folder, loader):
    """Returns the batches. Most of the step's come after the signals."""

    def send(trainer, _):
        if len(batches) == 1:
            from_outside("kill -USR2 -- -$1; kill -TERM -- -$1; sleep 0.3").wait()

    model, batches = Ramp(), []
    model.train_dataloader = lambda: loader
    model.on_train_batch_start = lambda batch, _: batches.append(int(batch))
    with pytest.raises(lb.Preempted):
        fit("single", model, [lb.Preemption(folder), at("on_after_backward", send)], accumulate_grad_batches=8)
    return batches


def with_a_fork_server_from_before_fit(folder):
    forkserver.set_forkserver_preload([])
    forkserver.ensure_running()
    loader = DataLoader(range(100), num_workers=1, prefetch_factor=1, multiprocessing_context="forkserver")
    batches = stopped_with_its_whole_group(folder, loader)
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return batches, pool.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, []))


@pytest.mark.slow
def test_a_fork_servers_workers_outlive_a_signal_and_its_other_children_block_none(tmp_path):
    assert in_sessions(1, with_a_fork_server_from_before_fit, tmp_path) == [(list(range(8)), set())]


def with_workers_from_before_fit(folder):
    def looked_at():
        loader = DataLoader(range(100), shuffle=True, generator=torch.Generator().manual_seed(0), **PERSISTENT)
        next(iter(loader))
        return loader

    expected = [int(batch) for batch in looked_at()][:8]
    return stopped_with_its_whole_group(folder, looked_at()), expected


@pytest.mark.slow
def test_persistent_workers_from_before_fit_are_covered_and_keep_the_order(tmp_path):
    ((batches, expected),) = in_sessions(1, with_workers_from_before_fit, tmp_path)
    assert batches == expected


def samples_of(loader, callbacks):
    model, samples = Ramp(), []
    model.train_dataloader = lambda: loader
    model.on_train_batch_start = lambda batch, _: samples.append(int(batch))
    fit("single", model, callbacks, max_epochs=2)
    return samples


def test_new_workers_keep_the_order_of_a_sampler_with_a_generator_of_its_own(tmp_path):
    def looked_at():
        sampler = WeightedRandomSampler([1] * 100, 4, generator=torch.Generator().manual_seed(0))
        loader = DataLoader(range(100), sampler=sampler, **PERSISTENT)
        next(iter(loader))
        return loader

    assert samples_of(looked_at(), [lb.Preemption(tmp_path)]) == samples_of(looked_at(), [])


def test_persistent_workers_that_a_profiler_has_wrapped_persist(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "_worker_loop", partial(worker._worker_loop))
    loader = DataLoader([0], collate_fn=lambda _: os.getpid(), **PERSISTENT)
    first, second = samples_of(loader, [lb.Preemption(tmp_path)])
    assert first == second


class Orphan(Ramp):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1:
            parent = multiprocessing.parent_process()
            assert os.getsid(0) == parent.pid
            os.kill(parent.pid, signal.SIGTERM)
            while os.getppid() == parent.pid:
                time.sleep(0.01)


def start_ranks_of_its_own(folder):
    os.setsid()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    options = {"accelerator": "cpu", "devices": 1, "logger": False, "enable_checkpointing": False, "max_epochs": 1}
    Trainer(strategy="ddp_fork", callbacks=[lb.Preemption(folder)], default_root_dir=folder, **options).fit(Orphan())


@pytest.mark.slow
def test_spawned_ranks_save_when_a_signal_ends_their_parent(tmp_path):
    parent = multiprocessing.get_context("forkserver").Process(target=start_ranks_of_its_own, args=(tmp_path,))
    parent.start()
    parent.join(60)
    for _ in range(200):
        if (tmp_path / "ballast_incidents.jsonl").exists():
            break
        time.sleep(0.1)
    assert (parent.exitcode, lb.latest_checkpoint(tmp_path).name) == (-signal.SIGTERM, "preempted-step=2.ckpt")
