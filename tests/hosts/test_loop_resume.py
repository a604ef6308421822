"""`ExactResume` in a loop with no Trainer."""

import math
import multiprocessing
import os
import signal
from functools import partial

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

import lightning_ballast as lb
from lightning_ballast.testing import RankFailure
from tests.callbacks.checkpoints.running import as_in_a_new_process
from tests.hosts.scripts import (
    FORMS,
    Noisy,
    Script,
    assert_goes_on_to_the_bit,
    check_every_safe_point,
    saved_in,
    shuffled,
)
from tests.hosts.test_loop_survival import small_loop, take_a_step
from tests.support.devices import on_devices
from tests.support.killing import die
from tests.support.leaving_out import usually
from tests.support.models import make_optimizer
from tests.support.plugin import on_ranks
from tests.support.releases import needs_fsdp2
from tests.support.running import assert_close, fit, from_all_ranks, incidents, logged_messages, on_engines, rank
from tests.support.shuffled import LOADERS, STREAMS, Rows, sample, stateful

steady = partial(Noisy, dropout=0, batch_norm=False)
fit_two_epochs = partial(fit, "single", max_epochs=2, use_distributed_sampler=True)


def flattened(lists):
    return [each for part in lists for each in part]


@pytest.mark.parametrize("form", FORMS)
def test_each_way_to_loop_goes_on_to_the_bit_from_every_step(form, tmp_path):
    whole = check_every_safe_point("single", tmp_path, form=form)
    steps = {"accumulating": 4, "collecting": 3, "fetching_in_the_step": 3, "only_fetching_in_the_step": 4}
    assert whole.loop.global_step == (steps | {"twice_on_each": 12, "leaving_some_out": 4}).get(form, 6)
    assert len({each["drawn"] for each in whole.history if "drawn" in each}) == len(whole.rows())


@pytest.mark.every_engine
@on_engines("ddp", "fsdp1", "fsdp2", "single-fabric", "ddp-fabric", "fsdp2-fabric")
def test_each_engine_goes_on_to_the_bit_and_has_each_sample_once_an_epoch(engine, tmp_path):
    whole = check_every_safe_point(engine, tmp_path, every=3 if "fabric" in engine else 2)
    ranks = from_all_ranks((whole.rows(), whole.history[0]["drawn"]))
    first, second = (flattened(flattened(rows[at : at + 3]) for rows, _ in ranks) for at in (0, 3))
    assert sorted(first) == sorted(second) == list(range(12)) and first != second
    assert len({drawn for _, drawn in ranks}) == len(ranks)


@on_devices("cuda")
def test_fabric_moves_the_batches_to_the_card_whose_dropout_goes_on_to_the_bit(tmp_path):
    def train(until, start=None):
        torch.manual_seed(0)
        fabric = Fabric(accelerator="cuda", devices=1)
        network = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(5, 1))
        model, optimizer = fabric.setup(network, torch.optim.SGD(network.parameters(), 0.1))
        with lb.Loop(model, optimizer, [lb.ExactResume()], fabric=fabric, max_steps=until) as loop:
            loop.load(start)
            for batch in loop.batches(fabric.setup_dataloaders(shuffled(4, 0, 1)), epochs=2):
                assert batch["x"].is_cuda
                with loop.step():
                    loop.backward(model(batch["x"]).square().mean())
            loop.save(tmp_path / str(until))
        return network[1].weight.cpu()

    whole = train(6)
    assert not torch.equal(train(2), whole)
    assert torch.equal(train(6, tmp_path / "2"), whole)


DATA = {name: each for name, each in (LOADERS | STREAMS).items() if "loader" not in name and "endless" not in name}


@pytest.mark.parametrize("name", usually(DATA, "workers", "custom-sampler", "stream", "torchdata-stream"))
def test_any_data_goes_on_to_the_bit(name, tmp_path):
    check_every_safe_point("single", tmp_path, every=2 if "batch" not in name else 8, loader=DATA[name], size=6)


def sharded(size, *_):
    return DataLoader(lb.ShardedStream(six_rows, shards=2, shuffle=2), size)


def six_rows(shard, shards):
    return map(sample, range(shard, 12, shards))


@on_engines("single", "fsdp2-fabric")
def test_a_sharded_stream_goes_on_to_the_bit(engine, tmp_path):
    rows = check_every_safe_point(engine, tmp_path, every=2, loader=sharded).rows()
    assert sorted(flattened(flattened(from_all_ranks(rows[3:])))) == list(range(12))


def test_a_run_that_never_stops_is_a_plain_loop_on_its_batches():
    script, model = Script("single", [lb.ExactResume()], form="accumulating", network=steady).run(), steady()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer := make_optimizer("adamw", model), 0.9)
    for group in ([0, 1], [2], [3, 4], [5]):
        inputs = torch.tensor(flattened(script.history[number]["x"] for number in group))
        F.mse_loss(model(inputs), inputs.flip(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    assert_close(script.weights, dict(model.named_parameters()))


def own_rows(size, share, shares):
    data = Rows(12)
    return DataLoader(torch.utils.data.Subset(data, range(share, 12, shares)), size, shuffle=True)


def uneven_streams(size, share, _):
    return [{"row": torch.tensor([row]), "x": torch.full((1, 5), row / 3)} for row in range(2 + share)]


@on_engines("ddp")
def test_ranks_keep_their_own_data_even_if_their_epochs_differ_in_length(engine, tmp_path):
    rows = check_every_safe_point(engine, tmp_path / "own", every=4, loader=own_rows).rows()
    assert sorted(flattened(rows[:3])) == list(range(rank(), 12, 2))
    options = {"loader": uneven_streams, "form": "only_fetching_in_the_step"}
    rows = check_every_safe_point(engine, tmp_path / "uneven", **options).rows()
    assert flattened(rows) == [number % (2 + rank()) for number in range(8)]


def protected(engine, folder, *kills):
    """Each of `kills` is a step, a rank and a signal."""
    script = Script(engine, [lb.Protection(folder), lb.Checkpoints(folder, every_n_steps=2)])
    as_in_a_new_process()
    torch.manual_seed(3)

    def after_a_step():
        for step, victim, number in kills:
            if (step, victim) == (script.loop.global_step, rank()):
                die() if number == signal.SIGKILL else os.kill(os.getpid(), number)

    script.after_a_step = after_a_step
    try:
        script.run()
    except lb.Preempted as stop:
        return stop.code
    return script.weights, script.history


@pytest.mark.parametrize("engine", usually(["ddp", "fsdp2", "ddp-fabric"], "fsdp2"))
def test_a_script_survives_a_signal_and_a_kill_and_does_no_more_once_it_has_finished(engine, tmp_path):
    whole = on_ranks(2, protected, engine, tmp_path / "whole")
    assert on_ranks(2, protected, engine, tmp_path / "hit", (1, 1, signal.SIGTERM)) == [75, 75]
    with pytest.raises(RankFailure, match="rank 1 died with exit code -9"):
        on_ranks(2, protected, engine, tmp_path / "hit", (5, 1, signal.SIGKILL))
    last = on_ranks(2, protected, engine, tmp_path / "hit")
    for (weights, history), (expected, everything) in zip(last, whole, strict=True):
        assert_close(weights, expected, 0)
        assert 0 < len(history) < len(everything) and history == everything[-len(history) :]
    weights, history = on_ranks(2, protected, engine, tmp_path / "hit")[0]
    assert_close(weights, whole[0][0], 0)
    assert history == []


def accumulate_on(engine, folder, start=None):
    """The micro-batches have two samples, and a step has four."""
    saver = [] if start else [lb.Checkpoints(folder, every_n_steps=1, keep=100)]
    form, size = ("accumulating", 2) if engine == "single" else ("flat", 4)
    script = Script(engine, [lb.ExactResume(3), *saver], form=form, size=size, network=partial(Noisy, batch_norm=False))
    with logged_messages() as messages:
        script.run(start)
    assert not [message for message in messages if "global batch" in message or "started again" in message]
    return script.weights


@needs_fsdp2
def test_another_number_of_ranks_has_the_same_samples_and_dropout(tmp_path):
    whole = on_ranks(2, accumulate_on, "ddp", tmp_path / "two")[0]
    assert_close(accumulate_on("single", None, saved_in(tmp_path / "two")[1]), whole)
    assert_close(accumulate_on("single", tmp_path / "one"), whole)
    assert_close(on_ranks(2, accumulate_on, "fsdp2", None, saved_in(tmp_path / "one")[3])[0], whole)


class Lit(Noisy, LightningModule):
    """The same job for a Trainer."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def train_dataloader(self):
        return shuffled(4, 0, 1)

    def training_step(self, batch):
        self.rows.append(batch["row"].tolist())
        torch.rand(())
        return F.mse_loss(self(batch["x"]), batch["x"].flip(1))

    def configure_optimizers(self):
        optimizer = make_optimizer("adamw", self)
        by_step, by_epoch = (torch.optim.lr_scheduler.ExponentialLR(optimizer, factor) for factor in (0.9, 0.5))
        return [optimizer], [{"scheduler": by_step, "interval": "step"}, by_epoch]


def test_a_loop_and_a_trainer_go_on_at_each_others_position(tmp_path):
    whole = Script("single", [lb.ExactResume(3), lb.Checkpoints(tmp_path / "loop", every_n_steps=1, keep=9)]).run()
    for steps, path in enumerate(saved_in(tmp_path / "loop"), 1):
        fit_two_epochs(module := Lit(), [lb.ExactResume()], ckpt_path=path)
        assert module.rows == whole.rows()[steps:]
        assert_close(dict(module.named_parameters()), whole.weights)
    savers = [
        ModelCheckpoint(tmp_path / "trainer", "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(tmp_path / "trainer", "{step}-end", save_top_k=-1, save_on_train_epoch_end=True),
    ]
    fit_two_epochs(Lit(), [lb.ExactResume(3), *savers], enable_checkpointing=True)
    for path in saved_in(tmp_path / "trainer"):
        resumed = Script("single", [lb.ExactResume()], counts=False).run(path)
        assert resumed.rows() == whole.rows()[int(path.name[5]) :]
        assert_close(resumed.weights, whole.weights)


def test_without_a_saved_position_they_go_on_in_the_same_epoch(tmp_path):
    Script("single", [lb.Checkpoints(tmp_path / "loop", every_n_steps=1, keep=9)]).run()
    paths = saved_in(tmp_path / "loop")
    assert [len(Script("single", []).run(paths[steps - 1]).rows()) for steps in (2, 3, 4, 6)] == [6, 3, 3, 0]
    fit_two_epochs(module := Lit(), [lb.ExactResume()], ckpt_path=paths[3])
    assert len(module.rows) == 3
    saver = ModelCheckpoint(tmp_path / "trainer", "{step}", every_n_train_steps=1, save_top_k=-1)
    fit_two_epochs(Lit(), [saver], enable_checkpointing=True)
    paths = saved_in(tmp_path / "trainer")
    resumed = [Script("single", [lb.ExactResume()], counts=False).run(paths[steps - 1]) for steps in (2, 3, 4)]
    assert [len(script.rows()) for script in resumed] == [4, 3, 2]


@pytest.mark.parametrize("steps", [2, 3, 4], ids=["within", "at-its-end", "in-the-next"])
def test_max_steps_ends_the_batches_for_good_until_it_is_raised(steps, tmp_path):
    def script(**options):
        return Script("single", [lb.ExactResume(3), lb.Checkpoints(tmp_path)], form="flat", **options)

    whole, first = Script("single", [lb.ExactResume(3)], form="flat").run(), script(max_steps=steps).run()
    assert first.history == whole.history[:steps]
    assert not Script("single", [lb.ExactResume()], max_steps=steps).run(saved_in(tmp_path)[-1]).history
    second = script().run()
    assert len(second.history) == 6 - steps
    assert_goes_on_to_the_bit(second, whole)


def test_the_code_between_two_calls_changes_nothing_when_a_finished_script_starts_again(tmp_path):
    script = partial(Script, "single", form="in_stages", max_steps=3)
    first = script([lb.ExactResume(3), lb.Checkpoints(tmp_path)]).run()
    assert_goes_on_to_the_bit(script([lb.ExactResume()]).run(saved_in(tmp_path)[-1]), first)


@pytest.mark.parametrize("way", ["break before the step", "break after the step", "exception", "between two fetches"])
def test_a_batch_that_no_step_has_used_comes_again(way, tmp_path):
    whole, first = (Script("single", [lb.ExactResume(3)], form="flat") for _ in range(2))
    whole.run()
    with first.loop as loop:
        first.step([next(batches := loop.batches(first.loader, epochs=2))])
        if way != "break after the step":
            batch = next(batches)
        if way == "between two fetches":
            next(batches)
        elif way == "exception":
            with pytest.raises(TypeError) as caught:
                first.step([batch, None])
            assert f"{batch['row'][0]}" in str(getattr(caught.value, "__notes__", caught.value))
        batches.close()
        loop.save(tmp_path)
    resumed = Script("single", [lb.ExactResume()], form="flat").run(tmp_path)
    assert len(resumed.history) == 5
    assert_goes_on_to_the_bit(resumed, whole)


def test_a_save_of_the_users_at_an_epochs_end_and_a_loop_that_is_opened_again(tmp_path):
    whole, first = (Script("single", [lb.ExactResume(3)]) for _ in range(2))
    whole.run()
    validate, first.epochs = first.validate, 1
    first.validate = lambda epoch: validate(epoch) or first.loop.save(tmp_path)
    first.run()
    with Script("single", [lb.ExactResume()]).loop as loop:
        loop.load(tmp_path)
        assert (loop.epoch, loop.global_step) == (1, 3)
    first.epochs = 2
    assert first.run().history == whole.history


def test_an_incident_names_its_epoch_and_batch(tmp_path):
    model, loop = small_loop(lb.ExactResume(), lb.NonFiniteGuard(), log_folder=tmp_path)
    with loop:
        for batch in loop.batches([1.0, 1.0, 1.0], epochs=2):
            with loop.step():
                loop.backward(model(torch.tensor([math.nan if loop.global_step == 4 else batch])).sum())
    assert [(each["step"], each["epoch"], each["batch"]) for each in incidents(tmp_path)] == [(4, 1, 1)]


def test_without_exact_resume_the_sampler_is_told_the_epoch_and_a_loader_in_the_state_keeps_its_place(tmp_path):
    def train(start, until):
        loader, seen = stateful(range(4), sampler=DistributedSampler(range(4), 1, 0)), []
        model, loop = small_loop(state={"loader": loader}, max_steps=until)
        with loop:
            loop.load(start)
            for batch in loop.batches(loader, epochs=3):
                take_a_step(model, loop)
                seen.append((loop.epoch, loop.batch_index, int(batch)))
            loop.save(tmp_path)
        return seen

    orders = [torch.randperm(4, generator=torch.Generator().manual_seed(epoch)).tolist() for epoch in range(3)]
    expected = [(epoch, number, row) for epoch, order in enumerate(orders) for number, row in enumerate(order)]
    assert train(None, 6) + train(tmp_path, 8) + train(tmp_path, None) == expected


@pytest.mark.parametrize("callbacks", [list, lambda: [lb.ExactResume()]], ids=["alone", "with-exact-resume"])
def test_no_worker_outlives_a_loop_that_was_left_in_mid_epoch(callbacks):
    others, (_, loop) = set(multiprocessing.active_children()), small_loop(*callbacks())
    with loop:
        next(loop.batches(DataLoader(range(9), num_workers=1), epochs=1))
        assert len(set(multiprocessing.active_children()) - others) == 1
    assert set(multiprocessing.active_children()) <= others


def test_steps_between_two_calls_are_not_undone_after_a_restart(tmp_path):
    with small_loop()[1] as loop:
        list(loop.batches([1], epochs=2))
        loop.save(tmp_path)
    model, loop = small_loop()
    with loop:
        loop.load(tmp_path)
        assert not list(loop.batches([1], epochs=1))
        before = model.bias.item()
        take_a_step(model, loop)
        assert list(loop.batches([1], epochs=3)) == [1]
    assert model.bias.item() == pytest.approx(before - 0.1)


def test_data_that_is_longer_than_its_length_is_read_to_its_end():
    class Modest:
        def __len__(self):
            return 2

        def __iter__(self):
            return iter(range(3))

    with small_loop(lb.ExactResume())[1] as loop:
        assert list(loop.batches(Modest(), epochs=2)) == [0, 1, 2] * 2


def read_twice(loop, first, second):
    list(loop.batches([1], epochs=first))
    list(loop.batches([1], epochs=second))


def read_past_an_exception(loop, _):
    loader = DataLoader([1, None, 3])
    with pytest.raises(TypeError):
        list(loop.batches(loader, epochs=1))
    next(loop.batches(loader, epochs=1))


def read_across_a_load(loop, folder):
    loop.save(folder)
    for _ in loop.batches([1, 2], epochs=1):
        loop.load(folder)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda loop, _: loop.batches([1], epochs=0), "`epochs` must be a whole number, at least 1; got 0"),
        (lambda loop, _: loop.epochs([1], 2, accumulate=0.5), "`accumulate` must be a whole number"),
        (lambda loop, _: loop.batches([1], accumulate=2), "`accumulate=2` needs `epochs`"),
        (lambda loop, _: list(loop.batches(iter([1]), epochs=math.inf)), "list_iterator has no batch for epoch 1"),
        (lambda loop, _: read_twice(loop, 1, 1), "asked for 1 epochs, so this one, with 1, has none of its own"),
        (lambda loop, _: read_twice(loop, 3, 2), "count from the start of the run"),
        (read_past_an_exception, "has raised an exception in epoch 0"),
        (read_across_a_load, "from before `loop.load`"),
    ],
)
def test_a_wrong_call_is_refused(use, message, tmp_path):
    with small_loop(lb.ExactResume())[1] as loop, pytest.raises(lb.ConfigurationError, match=message):
        use(loop, tmp_path)


@pytest.mark.parametrize("through_the_loop", [False, True])
def test_a_step_on_data_with_no_counted_epochs_is_refused(through_the_loop):
    model, loop = small_loop(lb.ExactResume())
    before = model.weight.item()
    with pytest.raises(lb.ConfigurationError, match=r"loop.batches\(loader, epochs=n\)"), loop:
        for _ in loop.batches(range(2)) if through_the_loop else range(2):
            take_a_step(model, loop)
    assert (loop.global_step, model.weight.item()) == (0, before)


def test_protection_goes_on_without_exact_resume_if_no_epochs_are_counted(tmp_path):
    model, loop = small_loop(lb.Protection(tmp_path))
    with logged_messages() as messages, loop:
        for _ in loop.batches(range(3)):
            take_a_step(model, loop)
    assert loop.global_step == 3
    assert sum("goes on without ExactResume" in message for message in messages) == 1


def test_the_loader_may_not_be_in_the_state_too():
    loader = stateful(range(4))
    _, loop = small_loop(lb.ExactResume(), state={"data": loader})
    with loop, pytest.raises(lb.ConfigurationError, match=r"take `state\['data'\]` out"):
        next(loop.batches(loader, epochs=1))
