"""The report comes before the engine fails, and has no false findings."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import lightning_ballast as lb
from tests.support.faulty import Branching
from tests.support.models import Net, Ramp, TwoPlayers
from tests.support.releases import needs
from tests.support.running import (
    ALL_SETUPS,
    ENGINES,
    Metrics,
    assert_close,
    at,
    collectives_so_far,
    fit,
    full_weights,
    incidents,
    leftovers,
    logged_messages,
    on_engines,
    rank,
)


def of(*experts):
    return [f"experts.e{index}.{kind}" for index in experts for kind in ("weight", "bias")]


def two_experts(rank, batch):
    return (0, 1)


def by_rank(rank, batch):
    return (rank,)


def by_batch(rank, batch):
    return (batch % 2, 2)


def scattered(rank, batch):
    return ((rank + batch) % 2,) if batch % 3 else (0,)


def watch(engine, model, *, fails=None, callbacks=(), steps=1, action="warn", **options):
    watcher = lb.UnusedParameters(steps, action)
    if fails is None:
        fit(engine, model, [watcher, *callbacks], **options)
    else:
        with pytest.raises(lb.UnusedParametersError, match=f"(?s){fails}"):
            fit(engine, model, [watcher, *callbacks], **options)
    assert not leftovers(model.trainer)
    return watcher.report


@on_engines(*ALL_SETUPS)
def test_no_false_findings_with_tied_weights_accumulation_and_the_freezer(engine):
    freezer = lb.LayerFreezer({"net.blocks.0.up": 1, "net.blocks.1.gain": -1})
    with logged_messages() as messages:
        report = watch(engine, Net(4), callbacks=[freezer], steps=2, accumulate_grad_batches=2, num_sanity_val_steps=1)
    assert report == lb.UsageReport(frozen=["net.tokens.shift", "net.blocks.1.gain"])
    assert sum("all is well" in message for message in messages) == (rank() == 0)


@pytest.mark.parametrize(
    "options",
    [{"reentrant": True}, {"reentrant": False}, {"manual": True}],
    ids=["reentrant", "non-reentrant", "manual"],
)
@on_engines()
def test_no_false_findings_with_checkpointing_and_manual_optimization(engine, options):
    model = Branching(batches=2, **options)
    assert watch(engine, model, steps=2, action="raise") == lb.UsageReport()


@on_engines()
def test_a_dead_layer_is_named_before_ddp_fails(engine, tmp_path):
    metrics = Metrics()
    fails = "e2: weight, bias.*cannot go on.*action='fill'" if engine == "ddp" else None
    with logged_messages() as messages:
        report = watch(engine, Branching(two_experts), fails=fails, logger=metrics, default_root_dir=tmp_path)
    assert report == lb.UsageReport(never_used=of(2))
    assert ["experts.e2: weight, bias (it ran, but the loss" in message for message in messages] == [True] * (
        rank() == 0
    )
    assert not any("static" in message for message in messages)
    assert [each["never_used"] for each in incidents(tmp_path)] == [of(2)]
    assert metrics["incidents/unused_parameters"] == [2]


@on_engines("ddp")
def test_it_watches_again_after_a_resume(engine, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2)
    watch(engine, Branching(batches=2), callbacks=[saver], enable_checkpointing=True)
    options = {"ckpt_path": tmp_path / "step=2.ckpt", "max_epochs": 2}
    report = watch(engine, Branching(two_experts, run_all=False), fails="from step 2.*never called", **options)
    assert report.never_used == of(2)


@pytest.mark.parametrize("reentrant", [None, True])
@on_engines(*(engine for engine in ENGINES if engine not in ("single", "tp")))
def test_experts_that_differ_by_rank_are_named_before_the_hang(engine, reentrant):
    # Inside a reentrant checkpoint, only a difference in the calls can be seen beforehand. ZeRO-3 fails on that.
    if reentrant and engine == "zero3":
        model = Branching(by_rank, reentrant=False)
    else:
        model = Branching(by_rank, reentrant=reentrant, run_all=engine == "zero3")
    goes_on = engine in ("fsdp1", "zero0")
    report = watch(engine, model, fails=None if goes_on else r"e0: weight, bias \(rank 0\).*cannot go on")
    assert report.rank_dependent == dict.fromkeys(of(0), [0]) | dict.fromkeys(of(1), [1])  # noqa: RUF024
    assert report.never_used == (of(2) if goes_on or engine == "ddp" or not model.reentrant else [])
    assert model.trainer.global_step == (3 if goes_on else 0)


@on_engines("ddp", "fsdp1", "fsdp2")
def test_a_unit_that_only_one_ranks_loss_depends_on(engine):
    class Lopsided(Branching):
        def loss(self, rank, batch, device):
            x = self.experts(self.first(torch.ones(1, 5, device=device)), (0, 1, 2), True)
            return (x, self.last(x))[rank].sum()

    report = watch(engine, Lopsided(), fails="cannot go on without last.gain")
    assert set(map(tuple, report.rank_dependent.values())) == {(1,)}


@on_engines("ddp", pytest.param("fsdp2", marks=needs("torch", "2.13", "`set_reduce_scatter_unused_params`")))
def test_an_engine_that_is_set_up_for_it_goes_on(engine):
    pad = at("on_train_start", lambda _, module: module.set_reduce_scatter_unused_params(True))
    options = {"callbacks": [pad]} if engine == "fsdp2" else {"strategy_options": {"find_unused_parameters": True}}
    assert list(watch(engine, Branching(by_rank), **options).rank_dependent) == of(0, 1)


@on_engines("single", "fsdp1", "fsdp2", "zero2")
def test_use_in_some_steps_only(engine):
    assert watch(engine, Branching(by_batch), steps=2) == lb.UsageReport(step_dependent=of(0, 1))
    assert watch(engine, Branching(by_batch, 2), accumulate_grad_batches=2) == lb.UsageReport()


@on_engines("ddp")
def test_ddp_needs_every_parameter_in_the_micro_batch_that_it_reduces(engine):
    report = watch(engine, Branching(by_batch, 2), fails="without experts.e0.weight", accumulate_grad_batches=2)
    assert report == lb.UsageReport(step_dependent=of(0))


@on_engines("ddp")
def test_a_static_graph_that_changes(engine):
    options = {"strategy_options": {"static_graph": True}, "steps": 3}
    assert watch(engine, Branching(two_experts), **options).never_used == of(2)
    watch(engine, Branching(by_batch), fails="Remove `static_graph=True`", **options)


@pytest.mark.parametrize(
    ("accumulate", "model_options", "ddp_options"),
    [
        (1, {}, {"bucket_cap_mb": 1e-5}),
        (2, {}, {"gradient_as_bucket_view": True}),
        (2, {"reentrant": True}, {}),
        (1, {"manual": True}, {}),
    ],
    ids=str,
)
@on_engines("ddp")
def test_fill_equals_the_plain_loop(engine, accumulate, model_options, ddp_options):
    model = Branching(scattered, 6, run_all=False, **model_options)
    expected = copy.deepcopy(model)
    optimizer = expected.configure_optimizers()
    for step in range(6 // accumulate):
        optimizer.zero_grad()
        expected.first.requires_grad_(step != 1 or bool(model.reentrant))
        for batch in range(step * accumulate, (step + 1) * accumulate):
            ((expected.loss(0, batch) + expected.loss(1, batch)) / 2 / accumulate).backward()
        optimizer.step()
    options = {"accumulate_grad_batches": accumulate, "strategy_options": ddp_options}
    callbacks = [] if model.reentrant else [lb.LayerFreezer({"first": [1, 1]})]
    assert set(of(2)) <= set(watch(engine, model, action="fill", callbacks=callbacks, **options).never_used)
    assert_close(full_weights(model.trainer), dict(expected.named_parameters()))


@on_engines("ddp")
def test_fill_with_two_optimizers_and_a_sparse_embedding(engine):
    model = TwoPlayers()
    model.table = nn.Embedding(3, 2, sparse=True)
    report = watch(engine, model, action="fill")
    assert report == lb.UsageReport(never_used=["table.weight"], not_in_optimizer=["table.weight"])
    assert_close(model.generator.w.data, -4 * torch.tensor([3.0, 4.0]))


@on_engines("ddp")
def test_what_is_switched_off_for_one_backward_is_not_called_unused(engine):
    assert not watch(engine, TwoPlayers(), fails="^The engine cannot go on without critic.w.*switched off").never_used


@on_engines("ddp")
def test_it_watches_again_after_a_thaw(engine):
    report = watch(engine, Branching(two_experts), callbacks=[lb.LayerFreezer({"experts": 2})], fails="from step 2")
    assert report.never_used == of(2)


def test_a_manual_step_lasts_until_every_optimizer_has_stepped():
    class LateGenerator(TwoPlayers):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx + 1)

    assert watch("single", LateGenerator(generator_every=3)) == lb.UsageReport()


@pytest.mark.parametrize("reentrant", [True, False])
@on_engines("single", "fsdp1", "fsdp2", "zero2")
def test_a_frozen_input_silences_a_reentrant_checkpoint(engine, reentrant):
    with logged_messages() as messages:
        report = watch(engine, Branching(reentrant=reentrant), callbacks=[lb.LayerFreezer(["first"])])
    assert report.never_used == (["experts.shared", *of(0, 1, 2)] if reentrant else [])
    assert any("use_reentrant=False" in message for message in messages) == (reentrant and rank() == 0)


@on_engines("single", "fsdp2", "zero3")
def test_raise_stops_on_any_finding(engine):
    class Forgetful(Branching):
        def configure_optimizers(self):
            return torch.optim.AdamW([*self.first.parameters(), *self.experts.parameters(), self.last.gain])

    report = watch(engine, Forgetful(), action="raise", fails="in no optimizer.*last.up: weight, bias")
    assert report.not_in_optimizer == [
        f"last.{layer}.{kind}" for layer in ("up", "down") for kind in ("weight", "bias")
    ]


@pytest.mark.parametrize("automatic", [True, False])
def test_it_says_when_backward_never_ran(automatic):
    model = Ramp()
    model.automatic_optimization, model.training_step = automatic, lambda *_: None
    assert watch("single", model, action="raise", fails="Backward never ran") == lb.UsageReport(backward_ran=False)


def test_a_run_that_is_shorter_than_the_watch_and_a_compiled_model():
    model = Branching(two_experts)
    model.experts = torch.compile(model.experts, backend="aot_eager", fullgraph=True)
    assert watch("single", model, steps=100).never_used == of(2)


@on_engines("ddp", "fsdp1", "zero2")
def test_after_the_watch_it_costs_nothing(engine):
    def collectives_by_step(callbacks):
        seen = []
        look = at("on_train_batch_end", lambda trainer, _: seen.append((collectives_so_far(), len(leftovers(trainer)))))
        fit(engine, Net(4), [*callbacks, look])
        return seen[3][0] - seen[2][0], seen[1][1]

    assert collectives_by_step([lb.UnusedParameters()]) == collectives_by_step([lb.StepCallback()])
