"""Slow is not stuck. A false alarm would end the process, so these run on ranks of their own."""

import ctypes
import threading
import time

import pytest
import torch
import torch.distributed as dist

import lightning_ballast as lb
from lightning_ballast.callbacks.watchdog.timeouts import Heartbeat
from tests.support import plain
from tests.support.leaving_out import usually
from tests.support.models import Net, Ramp, filled
from tests.support.running import (
    ENGINES,
    assert_close,
    at,
    fit,
    from_all_ranks,
    full_weights,
    leftovers,
    on_engines,
    rank,
)
from tests.support.watching import simulate


@on_engines(*usually(ENGINES, "single", "ddp", "fsdp1", "zero2"))
def test_it_leaves_nothing_behind(engine, tmp_path):
    trainer = fit(engine, Net(4), [lb.Watchdog()], default_root_dir=tmp_path)
    assert_close(full_weights(trainer), plain.train(4).weights)
    from_all_ranks(None)
    assert not [thread for thread in threading.enumerate() if "watchdog" in thread.name]
    assert not leftovers(trainer)
    assert not list(tmp_path.iterdir())


def on_rank_0(hook, step, action):
    return at(hook, lambda trainer, _: (rank(), trainer.global_step) == (0, step) and action())


@pytest.mark.slow
@on_engines("ddp")
def test_long_work_on_one_rank_raises_no_alarm(engine, tmp_path):
    watchdog = lb.Watchdog(floor=1.5)

    def long_work():
        with watchdog.paused():
            ctypes.PyDLL(None).sleep(6)  # It holds the GIL, and so cannot answer.

    def compile_slowly():
        torch.compile(lambda x: x + 1, backend=lambda graph, _: time.sleep(3) or graph)(torch.ones(1))

    callbacks = [
        on_rank_0("on_train_batch_start", 8, long_work),
        on_rank_0("on_train_batch_start", 9, compile_slowly),
        on_rank_0("on_validation_batch_start", 12, lambda: time.sleep(3)),
        on_rank_0("on_save_checkpoint", 12, lambda: time.sleep(3)),
        at("on_train_epoch_end", lambda trainer, _: trainer.save_checkpoint(tmp_path / "last.ckpt")),
    ]
    trainer = fit(engine, Net(12), [watchdog, *callbacks])
    assert_close(full_weights(trainer), plain.train(12).weights)
    resumed = lb.Watchdog()
    fit(engine, Net(12), [resumed], ckpt_path=tmp_path / "last.ckpt")
    longest = resumed.state_dict()["longest"]
    assert longest["validation"] >= 3
    assert longest["step"] <= 1.5  # The excused waits have taught it nothing.


@pytest.mark.slow
@on_engines("ddp")
def test_a_rank_that_holds_the_gil_within_its_own_limit_is_not_taken_for_dead(engine):
    """Rank 1 waits in a step, and has 2 s. Rank 0 ends its first validation, and has 12 s."""
    scoring = on_rank_0("on_validation_epoch_end", 8, lambda: ctypes.PyDLL(None).sleep(7))
    trainer = fit(engine, Net(12), [lb.Watchdog(floor=2), scoring], val_check_interval=8)
    assert_close(full_weights(trainer), plain.train(12).weights)


@pytest.mark.slow
@on_engines("ddp")
def test_the_end_of_training_has_the_time_of_a_start_up(engine):
    uploading = at("on_train_end", lambda *_: time.sleep(4))
    trainer = fit(engine, Net(2), [lb.Watchdog(floor=1), uploading], max_epochs=2)
    assert trainer.global_step == 4


def test_a_pause_in_a_loader_worker_does_not_hang_it():
    def download(batch):
        with watchdog.paused():
            return batch[0]

    watchdog, model = lb.Watchdog(), Ramp()
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 20}
    model.train_dataloader = lambda: torch.utils.data.DataLoader(range(2), collate_fn=download, **options)
    assert_close(full_weights(fit("single", model, [watchdog], max_epochs=2))["body.w"], filled(4), 0)


def test_each_activity_has_its_own_limit():
    heartbeat = Heartbeat(None, 100, {"validation": 70.0, "start-up": 130.0})
    heartbeat.is_starting, limits = False, []
    for activity in ["forward"] * 30 + ["validation", "saving", "forward", "validation", "saving"]:
        heartbeat.beat(activity)
        limits.append(heartbeat.limit)
    assert [limits[0], *limits[-5:]] == [650, 650, 650, 100, 350, 200]
    assert Heartbeat(7, 100, {"start-up": 130.0}).limit == 7


class Listening(lb.StepCallback):
    """It has a heartbeat with the defaults' floor, on a clock that the test moves."""

    def __init__(self):
        self.seconds, self.notices = 0, 0
        self.heartbeat = Heartbeat(None, 300, {}, lambda: self.seconds)

    def prepare(self, run):
        run.host.activity.subscribers.append(self.beat)

    def beat(self, activity):
        self.notices += self.heartbeat.beat(activity)

    def end_batch(self, batch):
        self.heartbeat.is_starting = False

    def work(self, minutes):
        """Returns whether that is within the limit."""
        self.seconds += 60 * minutes
        return self.heartbeat.seconds_left(self.heartbeat.limit) > 0


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_in_a_loop_the_users_code_has_time_and_each_call_of_the_model_is_progress(compiled):
    model, listening = torch.nn.Linear(1, 1), Listening()
    model = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    with lb.Loop(model, torch.optim.SGD(model.parameters()), [listening]) as loop:
        for number in loop.batches(range(20)):
            if number == 2:
                listening.notices = 0
            with loop.step():
                loop.backward(model(torch.ones(1)).sum())
        assert listening.notices == 0  # Each would be a request to the store.
        assert listening.work(29)
        for _ in range(10):
            model(torch.ones(1))
            assert listening.work(29)
        assert list(loop.batches(listening.work(6) for _ in range(2))) == [True, False]
        with loop.step():
            assert not listening.work(6)
        assert not listening.work(5 * 29 + 1)


def test_the_stores_traffic_grows_linearly():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    (few, _), (many, finding) = (simulate(store, ranks, stuck=ranks // 3) for ranks in (128, 1024))
    assert (finding.cause, finding.ranks) == ("stuck", [341])
    assert (few["a tick"], many["a tick"]) == (128, 1024)
    assert many["a poll"] <= 8 * few["a poll"] <= 8 * 1024
