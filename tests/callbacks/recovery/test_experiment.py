"""The experiment gives a plain loop's figures on every engine, and leaves no trace."""

import copy
import itertools
import math
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torchmetrics import MeanMetric

import lightning_ballast as lb
from lightning_ballast.callbacks.recovery import stored_steps
from lightning_ballast.core import repeating
from lightning_ballast.hosts.lightning import adapter_for
from tests.support.deep import seed
from tests.support.devices import on_devices
from tests.support.models import Block, Sharding
from tests.support.running import (
    Metrics,
    assert_same,
    at,
    fit,
    full_weights,
    incidents,
    leftovers,
    local_moments,
    logged_messages,
    on_engines,
    rank,
)

DAMAGED_AT, HARDER_FROM, STEPS, FACTOR = 10, 15, 19, 30


def make_blocks():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(Block(), Block())


def rows_of(number):
    return torch.randn(64, 5, generator=torch.Generator().manual_seed(number))


class Learner(Sharding):
    """It writes to its batch, draws random numbers, counts and logs. A constant term joins its loss late."""

    def __init__(self, accumulate=1, steps=STEPS):
        super().__init__(steps * accumulate)
        self.blocks, self.mean_loss, self.draws = make_blocks(), MeanMetric("ignore"), []
        self.schedule = {"term": 0.0}

    @property
    def term(self):
        """A number in a plain attribute would be set back for a second run, and so end the experiment early."""
        return self.schedule["term"]

    def train_dataloader(self):
        share = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        rows = [{"x": rows_of(number).chunk(share["num_replicas"])[share["rank"]]} for number in range(self.batches)]
        return torch.utils.data.DataLoader(rows, batch_size=None, collate_fn=copy.deepcopy)

    def val_dataloader(self):
        return []

    def on_train_batch_start(self, *_):
        self.schedule["term"] = 3.0 * (self.batch_number // self.trainer.accumulate_grad_batches >= HARDER_FROM)

    def training_step(self, batch, batch_idx):
        x = batch.pop("x").mul_(2)
        loss = F.mse_loss(self.blocks(x).float(), x.float().sin()) / 4 + self.term
        self.draws += [torch.rand((), device=x.device).item(), random.random()]
        self.mean_loss.update(loss.detach())
        self.log("loss", loss, on_epoch=True, batch_size=1)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-4)


def damaging(step=DAMAGED_AT, factor=FACTOR):
    done = []

    def damage(trainer, _):
        if trainer.global_step == step and not done:
            done.append(adapter := adapter_for(trainer))
            with adapter.edit_weights():
                adapter.weights["blocks.1.down.weight"].read().data.mul_(factor)

    return at("on_train_batch_start", damage)


def quick(**options):
    return lb.SpikeRollback(outliers=lb.rules.Outliers(warmup_steps=5), snapshot_every=4, confirm_steps=1, **options)


def plain_figures(accumulate):
    """The restore point lies before step 8, which is the known one, and step 11 is the suspect."""
    blocks = make_blocks()
    optimizer = torch.optim.AdamW(blocks.parameters(), lr=0.01, eps=1e-4)

    def loss(model, step):
        batches = [2 * rows_of(step * accumulate + part) for part in range(accumulate)]
        return sum(F.mse_loss(model(x), x.sin()) / 4 for x in batches) / accumulate

    for step in range(DAMAGED_AT):
        if step == 8:
            restored = copy.deepcopy(blocks)
        optimizer.zero_grad()
        loss(blocks, step).backward()
        optimizer.step()
    blocks[1].down.weight.data.mul_(FACTOR)
    return {"known_before": loss(restored, 8).item()} | {
        f"{batch}_{weights}": loss(model, step).item()
        for batch, step in (("known", 8), ("suspect", DAMAGED_AT + 1))
        for weights, model in (("now", blocks), ("restored", restored))
    }


def check(engine, folder, make_model=Learner, accumulate=1, tolerance=1e-4, **options):
    """The run must equal one that makes no experiment, and in which the blown-up weights alone cause the rollback."""
    states = []
    for rerun in (False, True):
        seed(0)
        model, logger, callbacks = make_model(accumulate), Metrics(), [quick(rerun=rerun), damaging(), lb.EMA(0.5)]
        settings = {"logger": logger, "default_root_dir": folder / str(rerun), "accumulate_grad_batches": accumulate}
        with logged_messages() as messages:
            trainer = fit(engine, model, callbacks, **settings, **options)
        assert not leftovers(trainer)
        metric = [model.mean_loss.mean_value, model.mean_loss.update_count]
        states.append([full_weights(trainer), local_moments(trainer), model.draws, metric, repr(logger.rows)])
    assert_same(*states, 0)
    *skips, rollback = incidents(folder / "True")
    assert [(each["kind"], each["step"]) for each in skips] == [("spike_skip", 10), ("spike_skip", 11)]
    assert (rollback["kind"], rollback["step"], rollback["restore_point"]) == ("rollback", 12, 8)
    # Where the engine casts the batch, the step writes to a copy, and so the previous batch is tried too.
    figures = {name: value for name, value in rollback["experiment"].items() if not name.startswith("previous")}
    assert figures == pytest.approx(plain_figures(accumulate), rel=tolerance)
    assert "A known batch has gone from" in rollback["message"]
    if trainer.is_global_zero:
        (cleared,) = [message for message in messages if "calls for no rollback" in message]
        assert "the restore point's weights" in cleared


@pytest.mark.every_engine
@on_engines()
def test_it_gives_the_plain_loops_figures_and_leaves_no_trace(engine, tmp_path):
    check(engine, tmp_path, accumulate=2)


@on_engines("fsdp1", "zero2", "zero3")
def test_in_16_bit(engine, tmp_path):
    check(engine, tmp_path, tolerance=0.05, precision="bf16-mixed")


def test_under_a_loss_scaler(tmp_path):
    check("single", tmp_path, tolerance=0.05, loss_scale=2)


@on_devices("cuda", "mps", "standin")
def test_on_a_device(tmp_path):
    check("single", tmp_path)


@on_devices("cuda")
@on_engines("ddp", "fsdp1", "fsdp2", "zero3")
def test_on_ranks_with_cards(engine, tmp_path):
    check(engine, tmp_path)
    check_leaving(engine, "in the backward")


@on_engines("single", "ddp")
def test_with_a_compiled_model(engine, tmp_path):
    def compiled(accumulate):
        (model := Learner(accumulate)).blocks.compile(backend="aot_eager")
        return model

    check(engine, tmp_path, compiled)


def test_with_manual_optimization_and_two_optimizers_on_one_backward(tmp_path):
    class ByHand(Learner):
        def __init__(self, accumulate):
            super().__init__(accumulate)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.AdamW(block.parameters(), lr=0.01, eps=1e-4) for block in self.blocks]

    trainer = fit("single", ByHand(1), [rollback := quick(), damaging(2 * DAMAGED_AT)], default_root_dir=tmp_path)
    assert incidents(tmp_path)[-1]["experiment"] == pytest.approx(plain_figures(1), rel=1e-4)
    assert rollback.num_rollbacks == 1
    assert not leftovers(trainer)


@pytest.mark.parametrize(("rerun", "extra_lines"), [(True, 2), (False, 0)])
def test_a_step_that_writes_to_a_file_does_so_again(rerun, extra_lines, tmp_path):
    class Writing(Learner):
        def training_step(self, batch, batch_idx):
            with (tmp_path / "lines").open("a") as file:
                file.write(f"{batch_idx}\n")
            return super().training_step(batch, batch_idx)

    fit("single", Writing(), [quick(rerun=rerun)])
    lines = list(map(int, (tmp_path / "lines").read_text().split()))
    assert lines[: HARDER_FROM + 2] == list(range(HARDER_FROM + 2))
    assert len(lines) == STEPS + extra_lines


def test_a_step_that_runs_again_neither_saves_nor_stops_the_run(tmp_path):
    class Meddling(Learner):
        def training_step(self, batch, batch_idx):
            if batch_idx == 0 and self.term:
                self.trainer.save_checkpoint(tmp_path / "again.ckpt")
                self.trainer.should_stop = True
            return super().training_step(batch, batch_idx)

    assert fit("single", Meddling(), [quick()]).global_step == STEPS
    assert not (tmp_path / "again.ckpt").exists()


class Agent:
    def __init__(self, world):
        self.world, self.memory = world, []


CALLS, AGENT = 0, Agent(None)


def test_agents_and_global_variables_go_back_but_not_what_another_thread_shares():
    class Remembering(Learner):
        def on_train_start(self):
            self.agent, self.shared = Agent(Agent(len)), Agent(threading.Lock())

        def training_step(self, batch, batch_idx):
            global CALLS
            CALLS += 1
            for agent in (self.agent, self.agent.world, AGENT, self.shared):
                agent.memory.append(batch_idx)
            return super().training_step(batch, batch_idx)

    fit("single", model := Remembering(), [quick()])
    assert model.agent.memory == model.agent.world.memory == AGENT.memory == list(range(CALLS)) == list(range(STEPS))
    assert len(model.shared.memory) == STEPS + 2


def test_an_optimizer_that_the_module_keeps_for_itself_takes_no_extra_step():
    class Tempered(Learner):
        def on_train_start(self):
            self.temperature = torch.zeros(1, requires_grad=True)
            self.tuner = torch.optim.Adam([self.temperature], lr=0.1)
            self.cooling = torch.optim.lr_scheduler.ExponentialLR(self.tuner, 0.9)

        def training_step(self, batch, batch_idx):
            self.tuner.zero_grad(set_to_none=False)
            self.temperature.exp().sum().backward()
            self.tuner.step()
            self.cooling.step()
            return super().training_step(batch, batch_idx)

    with logged_messages() as messages:
        fit("single", model := Tempered(), [quick()])
    fit("single", plain := Tempered())
    assert any("calls for no rollback" in message for message in messages)
    assert model.temperature.item() == plain.temperature.item()
    assert model.tuner.state[model.temperature]["step"] == STEPS


def test_losses_that_are_kept_do_not_keep_their_activations():
    activations, counts = [], []

    class Keeping(Learner):
        def on_train_start(self):
            self.losses = []

        def training_step(self, batch, batch_idx):
            counts.append(sum(not each.expired() for each in activations))
            activations.append(StorageWeakRef((hidden := self.blocks(batch["x"].clone()).tanh()).untyped_storage()))
            self.losses.append(loss := super().training_step(batch, batch_idx) + hidden.mean() / 100)
            return loss

    fit("single", Keeping(3), [quick()], accumulate_grad_batches=3)
    assert len(counts) > 3 * STEPS
    assert not any(counts)


def test_a_large_attribute_is_copied_only_once_unless_it_changes(monkeypatch):
    class Holding(Learner):
        def on_train_start(self):
            self.rows, self.visits, self.late = torch.ones(2**16), np.zeros(2**16 + 1), torch.zeros(2**16 + 2)

        def training_step(self, batch, batch_idx):
            self.visits[1] += 1
            if batch_idx >= HARDER_FROM:
                self.late.data.add_(1)
            return super().training_step(batch, batch_idx)

    copied, copies = [], repeating.Copies
    monkeypatch.setattr(
        repeating, "Copies", lambda each: copied.extend(map(torch.numel, each.values())) or copies(each)
    )
    fit("single", model := Holding(), [quick()])
    assert [copied.count(2**16 + more) for more in range(3)] == [1, 2, 2]
    assert (model.visits[1], model.late[0]) == (STEPS, STEPS - HARDER_FROM)


@on_engines("single", "ddp", "zero2")
def test_one_rank_that_cannot_search_its_attributes_takes_the_others_along(engine):
    last = int(engine != "single")

    class Haunted(Learner):
        def on_train_start(self):
            self.agent = Agent(weakref.proxy(Agent(None)) if rank() == last else None)

    with logged_messages() as messages:
        assert fit(engine, Haunted(), [quick()]).global_step == STEPS
    assert rank() or any("cannot run a step" in each and "ReferenceError" in each for each in messages)


class Leaving(Learner):
    """In each second run, rank 1 leaves at the place that `way` names."""

    def __init__(self, way, is_compiled):
        super().__init__()
        self.way, self.leaves = way, False
        self.blocks[1].register_forward_pre_hook(self.between_the_blocks)
        self.activation = torch.compile(torch.sin, backend="aot_eager") if is_compiled else torch.sin

    def on_train_batch_start(self, *args):
        super().on_train_batch_start(*args)
        self.leaves = False

    def on_after_backward(self):
        self.leaves = rank() == 1

    def leave(self, place):
        if self.leaves and place == self.way:
            raise FileExistsError(place)

    def between_the_blocks(self, _, inputs):
        self.leave("in the forward")
        inputs[0].register_hook(lambda _: self.leave("in the backward"))

    def training_step(self, batch, batch_idx):
        self.leave("before the forward")
        batch["x"] = self.activation(batch["x"])
        loss = super().training_step(batch, batch_idx)
        self.leave("before a collective of its own")
        torch.distributed.all_reduce(torch.ones(1, device=self.device))
        if self.leaves and self.way == "only some ranks":
            return None
        return loss * (math.nan if batch_idx in (1, 6) else 1)


def check_leaving(engine, way, is_compiled=False):
    """`BlackBox` runs the two bad steps again, with their backward, and `SpikeRollback` a forward after the rise."""

    def train(*callbacks):
        seed(0)
        trainer = fit(engine, Leaving(way, is_compiled), [lb.NonFiniteGuard(), *callbacks])
        return [full_weights(trainer), local_moments(trainer)]

    with logged_messages() as messages:
        assert_same(train(quick(), lb.BlackBox(max_recordings=0)), train(quick(rerun=False)), 0)
    if not rank():
        assert any(way in each for each in messages if "was skipped" in each)
        assert any("cannot run a step" in each and way in each for each in messages) == (way != "in the backward")


@pytest.mark.every_engine
@on_engines("fsdp1", "fsdp2", "zero3")
def test_one_rank_that_raises_in_a_second_backward_takes_the_others_along(engine):
    check_leaving(engine, "in the backward")


@on_engines("fsdp1-grad-op", "fsdp1-no-shard", "fsdp2-children", "zero3-offload-all")
def test_other_ways_of_sharding_bear_a_forward_with_no_backward_and_a_rank_that_leaves(engine, tmp_path):
    check(engine, tmp_path)
    check_leaving(engine, "in the backward")


@pytest.mark.parametrize(
    "way", ["before the forward", "in the forward", "before a collective of its own", "only some ranks"]
)
@on_engines("ddp", "fsdp1", "fsdp2", "tp", "zero3")
def test_one_rank_that_leaves_a_second_forward_takes_the_others_along(engine, way):
    check_leaving(engine, way, is_compiled=way == "in the forward")


class DrawsFromAnIterator(Learner):
    def on_train_start(self):
        self.numbers = iter(range(STEPS))

    def training_step(self, batch, batch_idx):
        assert next(self.numbers) == batch_idx
        return super().training_step(batch, batch_idx)


class Simulator:
    """Ballast cannot reach its clock."""

    action_space = range(2)

    def __init__(self):
        self._tick = itertools.count().__next__

    def step(self):
        return self._tick()


class ActsInAnEnvironment(Learner):
    def on_train_start(self):
        self.agents = [Agent(Simulator())]

    def training_step(self, batch, batch_idx):
        assert self.agents[0].world.step() == batch_idx
        return super().training_step(batch, batch_idx)


class FetchesItsBatches(Learner):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


@pytest.mark.parametrize(
    ("kind", "most_bytes", "cause"),
    [
        (DrawsFromAnIterator, 2**30, "the iterator `numbers`"),
        (ActsInAnEnvironment, 2**30, "the environment `world`"),
        (Learner, 100, "takes more"),
        (FetchesItsBatches, 0, ""),
    ],
)
def test_a_step_that_cannot_run_again_needs_overwhelming_evidence(kind, most_bytes, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_steps, "MOST_BYTES", most_bytes)
    with logged_messages() as messages:
        fit("single", kind(), [quick(), damaging()], default_root_dir=tmp_path)
    (rollback,) = [each for each in incidents(tmp_path) if each["kind"] == "rollback"]
    assert (rollback["step"], rollback["experiment"]) == (12, None)
    assert "The largest weight has grown" in rollback["message"]
    assert [cause in message for message in messages if "cannot run a step" in message] == [True] * bool(cause)


def test_a_run_that_ends_just_after_the_experiment_ends_with_good_weights(tmp_path):
    trainer = fit("single", Learner(steps=DAMAGED_AT + 2), [quick(), damaging()], default_root_dir=tmp_path)
    assert_same(full_weights(trainer), full_weights(fit("single", Learner(steps=8))), 0)
    assert incidents(tmp_path)[-1]["restore_point"] == 8


def resume(folder, model, **options):
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=5, save_top_k=-1)
    callbacks = [lb.ExactResume(0), rollback := quick(), saver]
    fit("single", model, callbacks, ckpt_path=lb.latest_checkpoint(folder), enable_checkpointing=True, **options)
    return rollback


def test_a_restart_from_blown_up_weights_gives_up_and_the_next_takes_an_older_checkpoint(tmp_path):
    class BreaksBeforeASave(Learner):
        def on_train_batch_end(self, *_):
            self.blocks[1].down.weight.data.mul_(FACTOR if self.trainer.global_step == 10 else 1)

    resume(tmp_path, BreaksBeforeASave(steps=40), max_steps=10)
    with pytest.raises(lb.DivergenceError, match="The largest weight has grown"):
        resume(tmp_path, Learner(steps=40))
    assert str(lb.latest_checkpoint(tmp_path)).endswith("step=5.ckpt")
    assert resume(tmp_path, Learner(steps=40)).num_rollbacks == 0


def test_a_resume_on_far_harder_data_has_no_known_batch_yet_and_goes_on(tmp_path):
    class Harder(Learner):
        def training_step(self, batch, batch_idx):
            return 1e4 * super().training_step(batch, batch_idx)

    resume(tmp_path, Learner(steps=40), max_steps=10)
    counts = resume(tmp_path, Harder(steps=40)).state_dict()["counts"]
    assert (counts["rollbacks"], counts["skipped"]) == (0, 4)


def test_a_save_waits_while_the_weights_are_in_doubt_but_not_for_harder_data(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    fit("single", Learner(), [quick(), damaging(), saver], enable_checkpointing=True)
    saved = {int(path.stem.removeprefix("step=")) for path in tmp_path.glob("*.ckpt")}
    assert set(range(1, STEPS + 1)) - saved == {11, 12}
