"""Durations come from a clock that the test moves, so nothing here depends on the machine's speed."""

import pytest
import torch
import torch.distributed as dist

import lightning_ballast as lb
from tests.support.leaving_out import usually
from tests.support.models import Net, Ramp, TwoPlayers
from tests.support.running import Metrics, at, fit, leftovers, logged_messages, on_engines, rank


class Clock:
    """Each rank's has its own origin."""

    def __init__(self):
        self.origin, self.ms = 1000 * rank(), 0

    def __call__(self):
        return self.origin + self.ms / 1000

    def spend(self, ms):
        self.ms += ms

    def meet(self):
        """As in a collective: all ranks leave when the last one has come."""
        latest = torch.tensor(self.ms)
        dist.all_reduce(latest, dist.ReduceOp.MAX)
        self.ms = latest.item()


class Loader:
    def __init__(self, clock, batches, ms):
        self.clock, self.batches, self.ms = clock, batches, ms

    def __len__(self):
        return self.batches

    def __iter__(self):
        for _ in range(self.batches):
            self.clock.spend(self.ms)
            yield torch.zeros(8)


class Timed(Net):
    def __init__(self, clock, batches=6, data_ms=10):
        super().__init__(batches)
        self.clock, self.data_ms = clock, data_ms

    def train_dataloader(self):
        return Loader(self.clock, self.batches, self.data_ms)

    def training_step(self, batch, batch_idx):
        self.clock.spend(25)
        loss = self.loss()
        loss.register_hook(lambda _: self.clock.spend(50))
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.clock.spend(10)

    def on_train_batch_end(self, *args):
        self.clock.spend(5)  # as a checkpoint would

    def on_validation_start(self):
        self.clock.spend(250)

    def on_validation_end(self):
        self.clock.spend(250)


@on_engines()
def test_the_sections_with_validation_left_out(engine):
    clock, metrics = Clock(), Metrics()
    timer = lb.StepTimer(4, clock=clock)
    with logged_messages() as messages:
        trainer = fit(engine, Timed(clock), [timer], val_check_interval=2, logger=metrics, max_epochs=2)
    # The first fetch comes before the run starts, and the last batch's end after its lap.
    assert metrics["time/data_ms"][1:] == pytest.approx([10, 10])
    assert [
        metrics[f"time/{name}_ms"][1] for name in ("forward", "backward", "optimizer", "other", "step")
    ] == pytest.approx([25, 50, 10, 5, 100])
    assert metrics["throughput/samples_per_s"][1] == pytest.approx(80 if engine in ("single", "tp") else 160)
    assert (timer.timings.steps, timer.timings.slow_ranks) == (12, {})
    assert ["backward       50.00 ms" in message for message in messages] == [True] * (rank() == 0)
    assert not leftovers(trainer)


def test_a_step_holds_all_its_micro_batches_and_a_short_run_is_reported():
    clock = Clock()
    timer = lb.StepTimer(clock=clock, batch_size=lambda batch: 100)
    fit("single", Timed(clock), [timer], accumulate_grad_batches=3)
    assert (timer.timings.steps, timer.timings.samples) == (2, 300)
    assert [timer.timings.seconds[name] for name in ("forward", "optimizer")] == pytest.approx([0.075, 0.01])


def test_manual_optimization_returns_to_forward_after_each_step():
    clock, model = Clock(), TwoPlayers()
    for player in (model.generator, model.critic):
        player.register_forward_hook(lambda *_: clock.spend(7))
    timer = lb.StepTimer(clock=clock)
    fit("single", model, [timer, at("on_before_optimizer_step", lambda *_: clock.spend(2))])
    expected = {"data": 0, "forward": 0.014, "backward": 0, "optimizer": 0.004, "other": 0}
    assert (timer.timings.steps, timer.timings.seconds) == (4, pytest.approx(expected))


def slow_ranks(engine, *, data_ms=10, forward_ms=0, laps=4):
    """Rank 1 is slower. The fast rank waits for it in each gather, and in backward."""
    clock = Clock()
    model, timer = Timed(clock, 8, data_ms if rank() else 10), lb.StepTimer(2, clock=clock)

    def slow_start(*_):
        clock.spend(forward_ms if rank() and model.trainer.global_step < 2 * laps else 0)

    def wait_in_gathers(trainer, module):
        gathering = {"fsdp2": module.net.blocks[0], "zero3": module.net.blocks[0].up, "tp": module.net.blocks[0].up}
        if engine != "ddp":
            gathering.get(engine, module.net.blocks[0]).register_forward_pre_hook(lambda *_: clock.meet())

    model.net.register_forward_pre_hook(slow_start)
    meet = at("on_before_backward", lambda *_: clock.meet())
    with logged_messages() as messages:
        fit(engine, model, [at("on_train_start", wait_in_gathers), timer, meet])
    assert sum("Rank 1 has been slow" in message for message in messages) == (rank() == 0) * len(
        timer.timings.slow_ranks
    )
    return timer.timings.slow_ranks


@on_engines(*usually(["ddp", "fsdp1", "fsdp2", "tp", "zero3"], "ddp", "fsdp2", "zero3"))
def test_the_slow_rank_is_named_and_not_those_that_wait_for_it(engine):
    assert slow_ranks(engine, data_ms=60) == {1: "data"}
    assert slow_ranks(engine, forward_ms=50) == {1: "forward"}


@on_engines("ddp")
def test_a_passing_or_a_slight_delay_names_no_one(engine):
    assert slow_ranks(engine, forward_ms=50, laps=2) == slow_ranks(engine, forward_ms=5) == {}


def test_the_default_clock():
    timer = lb.StepTimer(2)
    fit("single", Ramp(), [timer])
    assert timer.timings.steps == 4
    assert all(seconds > 0 for seconds in timer.timings.seconds.values())
