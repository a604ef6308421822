"""`Preemption`, `Watchdog` and `StepTimer` in a loop with no Trainer."""

import copy
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import SLURMEnvironment
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_ballast as lb
from tests.callbacks.test_step_timer import Clock, Loader
from tests.support import plain_recovery
from tests.support.looping import Job, shard_fully
from tests.support.releases import needs_fsdp2
from tests.support.running import (
    assert_close,
    collectives_so_far,
    from_all_ranks,
    incidents,
    logged_messages,
    on_engines,
    rank,
    saved_average,
)
from tests.support.signalling import in_a_slurm_job

ENGINES = ("single", "ddp", "fsdp2", "ddp-fabric")
STEPS = 6


class Position:
    """A loader that knows how many batches it has given."""

    def __init__(self):
        self.given = 0

    def __iter__(self):
        while self.given < STEPS:
            self.given += 1
            yield self.given - 1

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class Script:
    """A user's script, with a scheduler and a validation after the step. The last rank gets a signal at `moment`."""

    def __init__(self, engine, folder, *more, moment=None, data="loader", asks_in_validation=False):
        self.folder, self.moment, self.data, self.asks_in_validation = folder, moment, data, asks_in_validation
        self.ema, self.loader, self.validations = lb.EMA(0.5), Position(), []
        self.job = job = Job(engine, [])
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.8)
        state = {"scheduler": self.scheduler} | ({} if data == "by step" else {"loader": self.loader})
        callbacks = [lb.Preemption(folder), self.ema, *more]
        fabric = getattr(job, "fabric", None)
        self.loop = lb.Loop(job.model, job.optimizer, callbacks, state=state, fabric=fabric, log_folder=folder)

    def reach(self, place):
        if (place, self.loop.global_step) == self.moment and self.job.rank == self.job.ranks - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    def run(self):
        with self.loop as loop:
            loop.load(lb.latest_checkpoint(self.folder))
            batches = loop.batches(self.loader) if self.data != "by step" else None
            for number in batches if self.data == "loader" else range(loop.global_step, STEPS):
                with loop.step():
                    self.reach("forward")
                    loop.backward(self.job.loss(next(batches) if self.data == "inside the step" else number))
                self.scheduler.step()
                if loop.global_step % 3 == 0:
                    self.validate()
        return self.job.weights(), saved_average(self.ema), self.scheduler.get_last_lr()

    def validate(self):
        with self.ema.averaged():
            for _ in range(2):
                self.job.output()
                self.reach("validation")
                if self.asks_in_validation:
                    self.loop.stop_if_requested()
        self.validations.append(self.loop.global_step)


def stop_and_go_on(engine, folder, more=list, **options):
    """Returns the step of the stop, and the steps that were validated."""
    handler, moment = signal.getsignal(signal.SIGTERM), options.pop("moment")
    whole = Script(engine, folder / "whole", *more(), **options).run()
    first = Script(engine, folder / "stopped", *more(), moment=moment, **options)
    with pytest.raises(lb.Preempted) as stop:
        first.run()
    assert (stop.value.code, stop.value.checkpoint) == (75, str(lb.latest_checkpoint(folder / "stopped")))
    assert signal.getsignal(signal.SIGTERM) is handler
    (incident,) = incidents(folder / "stopped")
    assert (incident["kind"], incident["ranks"]) == ("preemption", [first.job.ranks - 1])
    assert set(from_all_ranks(first.loop.global_step)) == {incident["step"]}
    second = Script(engine, folder / "stopped", *more(), **options)
    assert_close(second.run(), whole, 0)
    return incident["step"], first.validations + second.validations


@pytest.mark.parametrize("data", ["loader", "by step", "inside the step"])
@on_engines(*ENGINES)
def test_a_signal_to_one_rank_saves_the_scheduler_and_the_loader_of_one_step(engine, data, tmp_path):
    outcome = stop_and_go_on(engine, tmp_path, lambda: [lb.GradientClip()], moment=("forward", 1), data=data)
    assert outcome == (2, [3, 6])


@pytest.mark.parametrize("clips", [False, True], ids=["alone", "on-the-norms-all-reduce"])
@on_engines(*ENGINES)
def test_a_validation_runs_to_its_end(engine, clips, tmp_path):
    outcome = stop_and_go_on(engine, tmp_path, lambda: [lb.GradientClip()] * clips, moment=("validation", 3))
    assert outcome == (4 if clips and engine != "single" else 3, [3, 6])


@on_engines(*ENGINES)
def test_a_validation_that_asks_is_cut_short_and_the_live_weights_are_saved(engine, tmp_path):
    assert stop_and_go_on(engine, tmp_path, moment=("validation", 3), asks_in_validation=True) == (3, [6])


@on_engines("single", "ddp")
def test_after_the_last_batch_it_stops_since_more_might_come(engine, tmp_path):
    assert stop_and_go_on(engine, tmp_path, moment=("forward", STEPS - 1)) == (STEPS, [3, 6])


@pytest.mark.parametrize("stop", [2, 3, 4], ids=["within", "at-its-end", "in-the-next"])
def test_epochs_of_a_stateful_loader_go_on_with_the_next_sample(stop, tmp_path):
    def train(samples, stop=None):
        loader = StatefulDataLoader(range(3))
        model, loop = small_loop(lb.Preemption(tmp_path), state={"loader": loader}, log_folder=tmp_path)
        with loop:
            loop.load(lb.latest_checkpoint(tmp_path))
            while loop.global_step < 6:
                for sample in loop.batches(loader):
                    take_a_step(model, loop)
                    samples.append(int(sample))
                    if loop.global_step == stop:
                        os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(lb.Preempted):
        train(first := [], stop)
    train(second := [])
    assert (len(first), first + second) == (stop, [0, 1, 2] * 2)


@on_engines("single", "ddp")
def test_after_the_last_step_it_saves_and_lets_the_script_finish(engine, tmp_path):
    heard = []
    earlier = signal.signal(signal.SIGTERM, lambda *_: heard.append(lb.latest_checkpoint(tmp_path).name))
    try:
        result = Script(engine, tmp_path, lb.GradientClip(), moment=("forward", STEPS - 1), data="by step").run()
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert heard == ["preempted-step=6.ckpt"]
    assert "Training is complete" in incidents(tmp_path)[0]["message"]
    assert_close(Script(engine, tmp_path, lb.GradientClip(), data="by step").run(), result, 0)


@on_engines(*ENGINES)
def test_the_three_change_nothing_and_add_no_collective_to_a_step(engine, tmp_path):
    def train(*callbacks):
        job = Job(engine, [lb.GradientClip(), *callbacks], log_folder=tmp_path)
        with job.loop:
            job.train(2)
            before = collectives_so_far()
            job.train(4)
            collectives = collectives_so_far() - before
        assert_close(job.weights(), plain_recovery.train(4, clip=True).weights)
        return collectives, [len(part._forward_pre_hooks) for part in job.model.modules()]

    assert train(lb.Preemption(tmp_path), lb.Watchdog(), lb.StepTimer()) == train()
    from_all_ranks(None)
    assert not [thread for thread in threading.enumerate() if "watchdog" in thread.name]
    assert not list(tmp_path.iterdir())


@on_engines("ddp")
def test_ranks_whose_epochs_differ_in_length_still_agree(engine, tmp_path):
    job = Job(engine, [lb.Preemption(tmp_path)])
    with pytest.raises(lb.Preempted), job.loop as loop:
        for _ in range(9):
            for _ in loop.batches(range(2 + rank())):
                with loop.step():
                    loop.backward(job.loss(loop.global_step))
                if (loop.global_step, rank()) == (4, 0):
                    os.kill(os.getpid(), signal.SIGUSR1)
    assert from_all_ranks(loop.global_step) == [4, 4]


def small_loop(*callbacks, **options):
    model = nn.Linear(1, 1)
    return model, lb.Loop(model, torch.optim.SGD(model.parameters(), lr=0.1), callbacks, **options)


def take_a_step(model, loop):
    with loop.step():
        loop.backward(model(torch.ones(1)).sum())


def test_a_signal_before_the_load_is_not_forgotten(tmp_path):
    model, loop = small_loop(lb.Preemption(tmp_path), log_folder=tmp_path)
    with pytest.raises(lb.Preempted, match="75"), loop:
        loop.save(tmp_path / "first.ckpt")
        os.kill(os.getpid(), signal.SIGUSR2)
        loop.load(tmp_path / "first.ckpt")
        for _ in range(3):
            take_a_step(model, loop)
    assert lb.latest_checkpoint(tmp_path).name == "preempted-step=1.ckpt"


def test_validation_batches_are_no_place_to_stop(tmp_path):
    model, loop = small_loop(lb.Preemption(tmp_path), log_folder=tmp_path)
    with loop:
        take_a_step(model, loop)
        os.kill(os.getpid(), signal.SIGTERM)
        model.eval()
        with torch.no_grad():
            assert list(loop.batches(range(3))) == [0, 1, 2]
        model.train()
        with pytest.raises(lb.Preempted):
            next(loop.batches(range(3)))


@pytest.mark.parametrize(("auto_requeue", "expected"), [(True, ["requeue 7"]), (False, [])])
def test_a_time_limit_under_fabric_and_slurm(auto_requeue, expected, tmp_path):
    with in_a_slurm_job(tmp_path, NTASKS=1, PROCID=0, LOCALID=0, NODEID=0) as calls:
        fabric = Fabric(accelerator="cpu", plugins=[SLURMEnvironment(auto_requeue=auto_requeue)])
        model, optimizer = fabric.setup(line := nn.Linear(1, 1), torch.optim.SGD(line.parameters()))
        loop = lb.Loop(model, optimizer, [lb.Preemption(tmp_path, time_limit=1)], fabric=fabric, log_folder=tmp_path)
        with pytest.raises(lb.Preempted), loop:
            for _ in range(3):
                take_a_step(model, loop)
        assert (calls(), loop.global_step) == (expected, 1)


def blocked_signals(_):
    return signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_loaders_workers_are_shielded(tmp_path):
    loader = DataLoader([0], num_workers=1, collate_fn=blocked_signals, multiprocessing_context="fork")
    with small_loop(lb.Preemption(tmp_path))[1]:
        assert list(loader) == [{signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}]
    assert list(loader) == [set()]


def test_a_loader_in_the_state_must_come_through_the_loop(tmp_path):
    model, loop = small_loop(lb.Preemption(tmp_path), state={"loader": Position()})
    with pytest.raises(lb.ConfigurationError, match=r"state\['loader'\].*in loop\.batches\(loader\)"), loop:
        take_a_step(model, loop)
    assert loop.global_step == 0


def test_no_stop_inside_a_step_or_from_a_thread_that_fetches_ahead(tmp_path):
    _, loop = small_loop(lb.Preemption(tmp_path))
    with loop, ThreadPoolExecutor(1) as thread:
        with loop.step(), pytest.raises(lb.ConfigurationError, match="between two steps"):
            loop.stop_if_requested()
        with pytest.raises(lb.ConfigurationError, match="another thread"):
            thread.submit(next, loop.batches(range(3))).result()


@pytest.mark.parametrize("through_the_loop", [True, False])
@on_engines(*ENGINES)
def test_timings_leave_out_the_start_an_evaluation_and_the_end(engine, through_the_loop):
    clock = Clock()
    job = Job(engine, [timer := lb.StepTimer(2, clock=clock)])
    job.optimizer.register_step_pre_hook(lambda *_: clock.spend(10))
    with logged_messages() as messages, job.loop as loop:
        clock.spend(9000)
        for number, _ in enumerate((loop.batches if through_the_loop else iter)(Loader(clock, 7, 10))):
            with loop.step():
                for _ in range(2):
                    clock.spend(15)
                    (loss := job.loss(number)).register_hook(lambda _: clock.spend(25))
                    loop.backward(loss)
            if number == 0:
                clock.spend(9000)
                job.output()
                clock.spend(9000)
            if number == 5:
                steady = dict(loop.metrics)
            clock.spend(5)
        clock.spend(9000)
    expected = {"forward": 30, "backward": 50, "optimizer": 10, "other": 15, "step": 105}
    expected = {f"time/{name}_ms": ms for name, ms in expected.items()} | {"throughput/steps_per_s": 1 / 0.105}
    if through_the_loop:
        expected |= {"time/data_ms": 10, "time/other_ms": 5, "throughput/samples_per_s": 8 * job.ranks / 0.105}
    assert steady == pytest.approx(expected)
    assert (timer.timings.steps, timer.timings.samples) == (7, 8 * job.ranks * through_the_loop)
    assert sum(timer.timings.seconds.values()) == pytest.approx(0.105, abs=0.005)
    assert ["data" in message for message in messages] == [through_the_loop] * (rank() == 0)


def test_micro_batches_that_are_fetched_inside_the_step_all_count():
    clock = Clock()
    model, loop = small_loop(timer := lb.StepTimer(clock=clock))
    with loop:
        batches = loop.batches(Loader(clock, 6, 10))
        for _ in range(2):
            with loop.step():
                for _ in range(3):
                    batch = next(batches)
                    clock.spend(7)
                    loop.backward(model(batch[:, None]).sum())
    assert timer.timings.samples == 24
    assert [timer.timings.seconds[name] for name in ("data", "forward")] == pytest.approx([0.03, 0.021])


def test_batches_that_a_resumed_loop_passes_over_do_not_count():
    clock = Clock()
    model, loop = small_loop(timer := lb.StepTimer(clock=clock))
    with loop:
        for _ in islice(loop.batches(Loader(clock, 102, 10)), 100, None):
            take_a_step(model, loop)
    assert (timer.timings.samples, timer.timings.seconds["data"]) == (8, pytest.approx(0.005))


@pytest.mark.impossible(reason=None if hasattr(torch.jit, "script") else "torch 2.16 has no TorchScript")
def test_a_scripted_model_can_be_watched():
    model = torch.jit.script(nn.Linear(1, 1))
    with lb.Loop(model, torch.optim.SGD(model.parameters()), [timer := lb.StepTimer()]) as loop:
        take_a_step(model, loop)
    assert (timer.timings.steps, len(model._forward_pre_hooks)) == (1, 0)


class Small(nn.Module):
    """A class of the user's, since `torch.compile` enters those of torch in another way."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 2)

    def forward(self, x):
        return self.layer(x)

    def __getstate__(self):
        """Like a `LightningModule`, it copies all its attributes."""
        return dict(vars(self))


@pytest.mark.impossible(reason=None if hasattr(torch.jit, "script") else "torch 2.16 has no TorchScript")
def test_a_watched_model_and_its_copies_can_be_scripted_and_exported(tmp_path):
    model, x = Small(), torch.ones(1)
    attributes, optimizer = set(vars(model)), torch.optim.SGD(model.parameters())
    with lb.Loop(model, optimizer, [lb.Watchdog(), lb.StepTimer()], log_folder=tmp_path) as loop:
        take_a_step(model, loop)
        data = pickle.dumps(model)
        assert b"lightning_ballast" not in data
        copies, expected = [copy.deepcopy(model), pickle.loads(data)], model(x).detach()
        assert torch.equal(torch.jit.script(model)(x), expected)
        assert torch.equal(torch.export.export(model, (x,)).module()(x), expected)
        take_a_step(model, loop)
    assert set(vars(model)) - {"__overloads__"} == attributes  # TorchScript has added that one.
    for each in copies:
        assert torch.equal(each(x), expected)
        assert torch.equal(torch.jit.script(each)(x), expected)


def test_two_loops_that_take_turns_on_one_model_leave_nothing_on_it():
    model = Small()
    attributes = set(vars(model))
    first, second = (lb.Loop(model, torch.optim.SGD([each]), [lb.StepTimer()]) for each in model.parameters())
    with first, second:
        for loop in (first, second, first, second):
            take_a_step(model, loop)
    assert set(vars(model)) == attributes


@pytest.mark.parametrize("way", ["wrapped", "in place", "in place, inside the loop"])
def test_an_evaluation_of_a_compiled_model_is_noticed_and_compiles_nothing_more(way):
    clock, graphs, model = Clock(), [], Small()
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    torch.compiler.reset()
    if way == "wrapped":
        model = torch.compile(model, **options)
    elif way == "in place":
        model.compile(**options)
    with lb.Loop(model, torch.optim.SGD(model.parameters()), [timer := lb.StepTimer(clock=clock)]) as loop:
        if way == "in place, inside the loop":
            model.compile(**options)
        for _ in range(3):
            take_a_step(model, loop)
            model(torch.ones(1))
            clock.spend(9000)
    assert (len(graphs), sum(timer.timings.seconds.values())) == (1, 0)
    model(torch.ones(3, 1))
    assert len(graphs) == 2  # It is still compiled.


@pytest.mark.parametrize("names", [None, pytest.param(("dp", "tp"), marks=needs_fsdp2)], ids=["alone", "under-fsdp2"])
@on_engines("tp")
def test_the_ranks_of_a_tensor_parallel_group_count_their_samples_once(engine, names):
    mesh, model = init_device_mesh("cpu", (1, 2) if names else (2,), mesh_dim_names=names), Small()
    parallelize_module(model.layer, mesh["tp"] if names else mesh, ColwiseParallel(output_layouts=Replicate()))
    if names:
        shard_fully(model, mesh["dp"])
    with lb.Loop(model, torch.optim.SGD(model.parameters()), [timer := lb.StepTimer()]) as loop:
        for batch in loop.batches([torch.ones(8, 1)] * 2):
            with loop.step():
                loop.backward(model(batch).sum())
    assert timer.timings.samples == 8
