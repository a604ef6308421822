"""Epochs, fractions, gradual thaws, layer-wise rates and the warm-up."""

import sys
from functools import partial
from itertools import pairwise

import pytest
import pytorch_optimizer as zoo
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import lightning_ballast as lb
from lightning_ballast.rules import ThawGradually, ThawOnPlateau
from tests.callbacks.freezing.tuning import BOTTOM, TOP, Tuned, rate, train, until
from tests.callbacks.resume.running import assert_goes_on_to_the_bit, run, saving
from tests.support import shuffled
from tests.support.faulty import NAN, SPIKE, Backbone
from tests.support.looping import Job
from tests.support.models import Net, TwoPlayers, filled
from tests.support.plugin import on_ranks
from tests.support.running import ENGINES, assert_close, at, fit, full_weights, leftovers, logged_messages, on_engines


class Scheduled(Tuned):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


@on_engines(*ENGINES, "zero2-offload", "zero3-small-groups")
def test_a_gradual_thaw_by_epoch_with_a_warm_up_under_a_scheduler_across_a_resume(engine, tmp_path):
    def part(*more, **options):
        freezer = lb.LayerFreezer(thawing=ThawGradually("net.blocks.*", 1), unit="epoch", warmup_steps=3)
        options |= {"max_epochs": 3, "accumulate_grad_batches": 2, "limit_val_batches": 0}
        return fit(engine, Scheduled(4), [freezer, lb.ExactResume(), *more], **options)

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    expected = train(range(6), frozen=until(2, 4), warmup=3, accumulate=2, rate=lambda *at: rate(*at) * 0.9 ** at[1])
    assert_close(full_weights(part(saver, enable_checkpointing=True)), expected)
    assert_close(full_weights(resumed := part(ckpt_path=tmp_path / "step=3.ckpt")), expected)
    assert not leftovers(resumed)


@on_engines()
def test_fractions_and_a_warm_up_that_follows_skips_and_rollbacks(engine):
    # Step 3 is skipped. Step 6 goes back to the snapshot after step 4, from before the bottom thawed.
    freezer = lb.LayerFreezer({TOP: 0.2, BOTTOM: [0.1, 0.5]}, unit="fraction", warmup_steps=3)
    callbacks = [freezer, lb.NonFiniteGuard(), lb.SpikeRollback(500, snapshot_every=4, confirm_steps=0)]
    trainer = fit(engine, Tuned(5, faults={3: NAN, 6: SPIKE}), callbacks, max_epochs=2, limit_val_batches=0)
    expected = train(
        [0, 1, 2, 4, 7, 8, 9], warmup=3, frozen=lambda step: [TOP] * (step < 2) + [BOTTOM] * (0 < step < 5)
    )
    assert_close(full_weights(trainer), expected)


@pytest.mark.parametrize("engine", ["zero0", "zero2", "zero1-fp32-accumulation", "zero3"])
@pytest.mark.ranks(2)
def test_the_warm_up_reaches_deepspeeds_masters_in_bf16(engine):
    class Grouped(Backbone):
        def configure_optimizers(self):
            return torch.optim.SGD(lb.layerwise_groups(self, "backbone", lr=0.25, decay=0.5))

    trainer = fit(engine, Grouped(), [lb.LayerFreezer({"backbone": 1}, warmup_steps=2)], precision="bf16-mixed")
    assert_close(list(full_weights(trainer).values()), [filled(-0.625, 3), filled(-1, 3)], 0)


@pytest.mark.parametrize("kind", ["lookahead", "redundancy"])
@on_engines("ddp")
def test_the_warm_up_reaches_an_optimizer_inside_another(engine, kind):
    class Wrapping(Backbone):
        def configure_optimizers(self):
            groups = lb.layerwise_groups(self, "backbone", lr=0.25, decay=0.5)
            if kind == "lookahead":
                return zoo.Lookahead(torch.optim.SGD(groups), k=100)
            return ZeroRedundancyOptimizer(groups, torch.optim.SGD)

    trainer = fit(engine, Wrapping(), [lb.LayerFreezer({"backbone": 1}, warmup_steps=2)])
    assert_close(list(full_weights(trainer).values()), [filled(-0.625, 3), filled(-1, 3)], 0)


def frozen_by_epoch(engine, unit, path, save_to):
    schedule = {"blocks.0": 3, "blocks.1.up": 2} if unit == "epoch" else {"blocks.0": 0.75, "blocks.1.up": 0.5}
    freezer, seen = lb.LayerFreezer(schedule, unit=unit), {}
    look = at("on_before_backward", lambda t, _: seen.setdefault(t.current_epoch, set()).add(len(freezer.frozen)))
    trainer = fit(
        engine,
        shuffled.Job(size=4),
        [freezer, look, lb.ExactResume(), at("on_train_batch_end", lambda t, _: save(t, save_to))],
        max_epochs=4,
        use_distributed_sampler=True,
        ckpt_path=path,
    )
    return seen, trainer.global_step


def save(trainer, path):
    if path and trainer.global_step == 8:
        trainer.save_checkpoint(path)


@pytest.mark.parametrize("unit", ["epoch", "fraction"])
def test_thaws_stay_in_their_epochs_when_a_resume_doubles_the_global_batch(unit, tmp_path):
    assert frozen_by_epoch("single", unit, None, tmp_path / "a.ckpt") == ({0: {7}, 1: {7}, 2: {5}, 3: {0}}, 24)
    assert on_ranks(2, frozen_by_epoch, "ddp", unit, tmp_path / "a.ckpt", None)[0] == ({1: {7}, 2: {5}, 3: {0}}, 16)


@pytest.mark.parametrize("length", [{"max_epochs": 1}, {"max_epochs": -1, "max_steps": 8}], ids=["epochs", "steps"])
def test_a_fraction_with_two_optimizers(length):
    model = TwoPlayers()
    model.generator.extra = nn.Parameter(torch.zeros(2))
    model.generator.register_forward_hook(lambda part, _, output: output + part.extra)
    fit("single", model, [lb.LayerFreezer({"generator.extra": 0.5}, unit="fraction")], **length)
    assert_close(model.generator.extra.data, -2 * torch.tensor([3.0, 4.0]))


@on_engines("single", "fsdp1")
def test_a_gradual_thaw_by_fraction_in_a_loop(engine):
    freezer = lb.LayerFreezer(thawing=ThawGradually("net.blocks.*", 0.2, first=0.1), unit="fraction")
    job = Job(engine, [freezer], optimizer="sgd", max_steps=10)
    with job.loop:
        job.train(5)
    assert_close(job.weights(), train(range(5), frozen=until(1, 3), rate=lambda *_: 0.05))


def test_a_shuffled_job_with_dropout_resumes_to_the_bit_after_each_batch(tmp_path):
    def part(*more, path=None):
        freezer = lb.LayerFreezer({"blocks.0.up": "manual"}, thawing=ThawOnPlateau("blocks.1.*", "score", patience=1))
        # The hook of an epoch's start runs again in a resume, and must not undo the later call.
        calls = at("on_train_epoch_start", lambda *_: freezer.thaw("blocks.0.up"))
        later = at("on_after_backward", lambda trainer, _: trainer.global_step % 3 or freezer.freeze("blocks.0.up"))
        callbacks = [calls, later, *more, freezer, lb.GradientClip(lb.rules.PerTensorNorm(warmup_steps=2))]
        return run("single", shuffled.Job(size=8), callbacks, path, max_epochs=4)

    whole = part(saving(tmp_path, "on_train_batch_end"), saving(tmp_path, "on_validation_end"))
    for path in sorted(tmp_path.glob("*.ckpt")):
        assert_goes_on_to_the_bit(part(path=path), whole, path)


def thawing_order(model, parts, steps):
    freezer, seen = lb.LayerFreezer(thawing=ThawGradually(parts, 1)), []
    with lb.Loop(model, torch.optim.SGD(model.parameters()), [freezer]) as loop:
        for _ in range(steps):
            with loop.step():
                seen.append({name.rpartition(".")[0] for name in freezer.frozen})
    return [sorted(before - after) for before, after in pairwise(seen)]


def test_parts_thaw_in_the_models_order_and_one_with_nothing_to_train_takes_no_turn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = nn.Sequential(*(nn.ReLU() if place == 9 else nn.Linear(1, 1) for place in range(12)))
    blocks[8].requires_grad_(False)
    model = nn.ModuleDict({"a": nn.Linear(1, 1), "b": nn.Linear(1, 1), "blocks": blocks, "head": nn.Linear(1, 1)})
    expected = [[f"blocks.{place}"] for place in (11, 10, *range(7, -1, -1))]
    assert thawing_order(model, ["blocks.*", ["a", "b"]], 12) == [*expected, ["a", "b"]]


def test_the_tensors_of_one_module_are_in_the_order_of_their_registration():
    model = nn.ModuleDict({"gates": nn.ParameterList(torch.zeros(1) for _ in range(12))})
    groups = lb.layerwise_groups(model, "gates.*", lr=1)
    assert [group["name"] for group in groups] == [f"gates.{place}" for place in range(12)]


@pytest.mark.parametrize(("unit", "every"), [("step", 2), ("epoch", 1), ("fraction", 0.5)])
def test_a_part_whose_turn_comes_after_the_end_draws_a_warning(unit, every):
    freezer = lb.LayerFreezer(thawing=ThawGradually("net.blocks.*", every), unit=unit)
    with logged_messages() as messages:
        trainer = fit("single", Tuned(2), [freezer], max_epochs=2, max_steps=4)
    assert sum(f"before the turn of {BOTTOM} to thaw" in message for message in messages) == 1
    assert_close(full_weights(trainer), train(range(4), frozen=until(2, 9)))


@pytest.mark.parametrize("pattern", ["layers.{}", "layers.{}.*", "*.{}.bias"])
def test_the_work_of_a_start_grows_linearly_with_the_names(pattern):
    def calls(count):
        keys = [f"{place}_of_{count}" for place in range(count)]  # No pattern is compiled already.
        model = nn.ModuleDict({"layers": nn.ModuleDict({key: nn.Linear(1, 1) for key in [*keys, "head"]})})
        freezer, events = lb.LayerFreezer({pattern.format(key): place + 1 for place, key in enumerate(keys)}), []
        loop = lb.Loop(model, torch.optim.SGD(model.parameters()), [freezer])
        sys.setprofile(lambda *_: events.append(None))
        with loop, loop.step():
            sys.setprofile(None)
        assert len(freezer.frozen) == count * (1 if "bias" in pattern else 2)
        return len(events)

    assert calls(300) < 12 * calls(30)


def test_groups_put_a_tied_weight_with_the_lower_layer_and_leave_out_what_is_frozen():
    model = Net().net
    groups = lb.layerwise_groups(model, [["tokens.embed", "tokens.shift"], "blocks.*"], lr=1, decay=0.5)
    found = [(group["name"], group["lr"], len(group["params"])) for group in groups]
    assert found == [
        ("tokens.embed+tokens.shift", 0.125, 1),
        ("blocks.0", 0.25, 5),
        ("blocks.1", 0.5, 5),
        ("rest", 1, 1),
    ]
    assert groups[0]["params"][0] is model.tokens.head.weight


class Endless(Net):
    def train_dataloader(self):
        return iter(range(4))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Net, {"schedule": {TOP: 2}, "warmup_steps": 2}, "blocks.1.gain cannot warm up.*`lb.layerwise_groups`"),
        (Endless, {"schedule": {TOP: 0.5}, "unit": "fraction"}, "needs the planned length"),
        (Net, {"schedule": {"net": [1, -1]}, "unit": "epoch"}, "From epoch 1 on.*no parameter to train"),
        (Net, {"schedule": ["net.blocks"], "thawing": ThawGradually("net.blocks.*", 1)}, "where nothing can train"),
        (Net, {"thawing": ThawGradually("net.bloks.*", 1)}, "`parts` names 'net.bloks.*', which matches nothing"),
        (Net, {"schedule": {"net": "manual"}}, "In step 0, LayerFreezer would leave no parameter to train"),
    ],
)
@on_engines("single", "zero2")
def test_settings_that_do_not_fit_are_refused_with_nothing_changed(engine, model, options, message):
    model = model()
    with pytest.raises(lb.ConfigurationError, match=message):
        fit(engine, model, [lb.LayerFreezer(**options)], max_epochs=2)
    assert model.trainer.global_step == 0
    assert sum(not parameter.requires_grad for parameter in model.parameters()) == 1


def test_a_loop_refuses_a_monitor():
    loop = Job("single", [lb.LayerFreezer(thawing=ThawOnPlateau(TOP, "loss"))]).loop
    with pytest.raises(lb.UnsupportedError, match=r"no validation.*freezer.observe"), loop:
        pass


def test_a_loop_follows_the_epochs_that_it_counts(tmp_path):
    def changes(start=None, epochs=None, **options):
        model, changed = nn.Linear(1, 1), []
        callbacks = [lb.LayerFreezer({"bias": [1, 1]}, unit="epoch"), *[lb.ExactResume()] * bool(epochs)]
        with lb.Loop(
            model, torch.optim.SGD(model.parameters(), 0.1), callbacks, log_folder=tmp_path, **options
        ) as loop:
            loop.load(start)
            for x in loop.batches(list(torch.ones(2, 1)), epochs=epochs):
                before = model.bias.item()
                with loop.step():
                    loop.backward(model(x).sum())
                changed.append(model.bias.item() != before)
            loop.save(tmp_path / "saved")
        return changed

    assert changes(epochs=3, max_steps=3) + changes(tmp_path / "saved", 3) == [True, True, False, False, True, True]
    with pytest.raises(lb.ConfigurationError, match="counts its epochs"):
        changes()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(lb.LayerFreezer, {"a": 1}, unit="epochs"), "`unit` must be one of"),
        (partial(lb.LayerFreezer, {"a": 0.5}, unit="epoch"), "not made of epoch numbers"),
        (partial(lb.LayerFreezer, {"a": 50}, unit="fraction"), "not made of fractions from 0 to 1"),
        (partial(lb.LayerFreezer, {"a": [0.5, 0.5]}, unit="fraction"), "holds no step"),
        (partial(lb.LayerFreezer, {"a": "manaul"}), "or 'manual'"),
        (partial(lb.LayerFreezer, thawing="blocks.*"), "`thawing` must be"),
        (partial(lb.LayerFreezer, thawing=ThawGradually("a", 0.5)), "`every` must be a whole number; got 0.5"),
        (partial(lb.LayerFreezer, thawing=ThawGradually("a", 2), unit="fraction"), "`every` must be at most 1"),
        (partial(ThawGradually, {"a", "b"}, 1), "`parts` must be a name or a list"),
        (partial(ThawOnPlateau, ["a", []], "loss"), "`parts` must be a name or a list"),
        (partial(ThawOnPlateau, "a", "loss", patience=0), "`patience` must be"),
        (partial(lb.layerwise_groups, nn.Sequential(nn.ReLU()), "0", lr=1), "where nothing trains"),
        (partial(lb.layerwise_groups, nn.Linear(1, 1), "bias", lr=1, decay=2), "`decay` must be"),
    ],
)
def test_meaningless_settings(make, message):
    with pytest.raises(lb.ConfigurationError, match=message):
        make()
