"""The module holds the validated average when a Trainer returns, and training still goes on from the live weights."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelPruning
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.utils import prune

import lightning_ballast as lb
from tests.support import plain, small
from tests.support.models import VOCABULARY, Net, Ramp, filled
from tests.support.running import (
    ENGINES,
    assert_close,
    at,
    fit,
    held_weights,
    leftovers,
    logged_messages,
    make_trainer,
    on_engines,
    rank,
)

AVERAGE = filled(3.0625)


@on_engines(*ENGINES, "zero3-small-groups")
def test_the_module_computes_what_was_validated(engine):
    model, ends = Net(3), []
    trainer = fit(engine, model, [at("on_train_end", lambda t, _: ends.append(held_weights(t))), lb.EMA(0.5)])
    expected = plain.train(3).average
    for weights in (*ends, held_weights(trainer)):
        assert_close(
            {name: weights[name] for name in weights.keys() & expected},
            {n: expected[n] for n in weights.keys() & expected},
        )
    trainer.strategy.model.eval()
    with torch.no_grad():
        assert_close(trainer.strategy.model(torch.arange(VOCABULARY)), model.seen["validate"][-1], 0)
    assert not leftovers(trainer)


@on_engines()
@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_a_checkpoint_after_fit_resumes_to_the_bit(engine, precision, tmp_path):
    ends = []
    for after_fit in ("average", "live"):
        trainer = fit(engine, Net(2), [lb.EMA(0.5, after_fit=after_fit)], precision=precision)
        before = held_weights(trainer)
        trainer.save_checkpoint(path := tmp_path / f"{after_fit}.ckpt")
        assert_close(held_weights(trainer), before, 0)
        ends.append(held_weights(fit(engine, Net(2), [lb.EMA(0.5)], precision=precision, max_epochs=2, ckpt_path=path)))
    assert_close(*ends, 0)


@on_engines(*(engine for engine in ENGINES if engine != "fsdp1"))
@pytest.mark.parametrize("callback", [lb.EMA, lb.StepTimer])
def test_a_second_fit_with_new_callbacks_goes_on_from_the_live_weights(engine, callback):
    fit(engine, model := Ramp(), [lb.EMA(0.5)])
    fit(engine, model, [callback()])
    assert_close(model.seen["train"], [filled(step) for step in range(8)], 0)


@on_engines("single", "ddp", "fsdp2", "zero2")
def test_a_test_in_between_changes_neither(engine):
    trainer = fit(engine, model := Ramp(), [ema := lb.EMA(0.5)], inference_mode=False)
    trainer.test(model, verbose=False)
    assert_close([*model.seen["test"], held_weights(trainer)["body.w"]], [AVERAGE] * 2, 0)
    trainer = fit(engine, model, [ema])
    assert_close(model.seen["train"], [filled(step) for step in range(8)], 0)
    assert_close(held_weights(trainer)["body.w"], filled(7 + 0.5**8), 0)


@on_engines("single", "fsdp1", "zero3")
@pytest.mark.parametrize("exact", [False, True])
def test_a_finished_run_that_is_started_again_holds_the_average_too(engine, exact, tmp_path):
    fit(engine, Ramp(), [lb.EMA(0.5), *[lb.ExactResume()] * exact]).save_checkpoint(tmp_path / "a.ckpt")
    trainer = fit(engine, model := Ramp(), [lb.EMA(0.5), *[lb.ExactResume()] * exact], ckpt_path=tmp_path / "a.ckpt")
    assert not model.seen["train"]
    assert_close(held_weights(trainer)["body.w"], AVERAGE, 0)


def test_a_checkpoint_that_was_tested_leaves_its_average_in_the_module(tmp_path):
    fit("single", Ramp(), [lb.EMA(0.5)]).save_checkpoint(tmp_path / "a.ckpt")
    make_trainer("single", [lb.EMA(0.5)]).test(model := Ramp(), ckpt_path=tmp_path / "a.ckpt", verbose=False)
    assert_close(model.body.w.data, AVERAGE, 0)


def write_last_element(trainer):
    """In each engine's own way. On the sharded ones it changes one rank's part alone."""
    w, wrapped = trainer.lightning_module.body.w, trainer.strategy.model
    if hasattr(w, "ds_id"):
        import deepspeed

        with deepspeed.zero.GatheredParameters(w, modifier_rank=0):
            w.data[-1] = 9
    elif isinstance(wrapped, FullyShardedDataParallel):
        with FullyShardedDataParallel.summon_full_params(wrapped):
            trainer.lightning_module.body.w.data[-1] = 9
    elif not hasattr(w, "to_local") or rank() == dist.get_world_size() - 1:
        getattr(w, "_local_tensor", w).data[-1] = 9


@on_engines("single", "ddp", "fsdp2", "tp", "zero2", "zero3")
def test_after_a_write_evaluation_and_training_go_on_from_what_the_module_holds(engine):
    trainer = fit(engine, model := Ramp(), [ema := lb.EMA(0.5)], inference_mode=False)
    write_last_element(trainer)
    fit(engine, model, [ema], num_sanity_val_steps=1, inference_mode=False)
    written = torch.tensor([3.0625] * 4 + [9])
    assert_close([model.seen["train"][4], *model.seen["validate"][1:]], [written, written, written + AVERAGE], 0)


@on_engines("single", "ddp", "fsdp1", "fsdp2")
def test_after_a_write_a_checkpoint_holds_what_the_module_holds(engine, tmp_path):
    write_last_element(trainer := fit(engine, Ramp(), [lb.EMA(0.5)]))
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    dist.is_initialized() and dist.barrier()
    for weights in (torch.load(path)["state_dict"], lb.load_averaged(path)):
        assert_close(weights["body.w"], torch.tensor([3.0625] * 4 + [9]), 0)


@pytest.mark.parametrize(
    "write",
    [
        lambda model, ema, path: ema.copy_to(),
        lambda model, ema, path: lb.load_averaged(path, into=model),
        lambda model, ema, path: model.load_state_dict(lb.load_averaged(path)),
        lambda model, ema, path: model.add_module("head", nn.Linear(1, 1)),
    ],
    ids=["copy_to", "into", "load_state_dict", "new-layer"],
)
def test_a_write_that_changes_no_value_counts_too(write, tmp_path):
    trainer = fit("single", model := Ramp(), [ema := lb.EMA(0.5)])
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    write(model, ema, path)
    trainer.save_checkpoint(path)
    assert_close(torch.load(path)["state_dict"]["body.w"], AVERAGE, 0)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.load_state_dict(small.Small().state_dict(), assign=True),
        lambda model: model.net.add_module("4", nn.Linear(8, 1)),
        lambda model: model.net.add_module("4", nn.Linear(8, 3)),
        lambda model: model.net.add_module("2", nn.Identity()),
        lambda model: model.add_module("net", nn.Sequential(model.net)),
        lambda model: prune.l1_unstructured(model.net[0], "weight", 0.5),
    ],
    ids=["assign", "new-head", "wider-head", "removed", "wrapped", "pruned"],
)
def test_a_model_whose_parameters_were_replaced_or_renamed_is_saved_and_validated_as_it_stands(edit, tmp_path):
    trainer = small.fit(model := small.Small(), [lb.EMA()])
    edit(model)
    edited = small.state_of(model)
    for weights_only in (True, False):
        trainer.save_checkpoint(path := tmp_path / "a.ckpt", weights_only=weights_only)
        assert_close(dict(torch.load(path, "cpu")["state_dict"]), edited, 0)
        assert_close(lb.load_averaged(path), edited, 0)
    trainer.validate(model, small.data(2), verbose=False)
    assert_close(small.state_of(model), edited, 0)


@pytest.mark.parametrize("callback", [lb.EMA, lb.StepTimer])
def test_a_trainer_that_has_no_average_tests_and_saves_what_the_module_holds(callback, tmp_path):
    first = fit("single", model := Ramp(), [lb.EMA(0.5)])
    other = make_trainer("single", [callback()])
    for weights_only in (True, False):
        other.test(model, verbose=False)
        other.save_checkpoint(path := tmp_path / "a.ckpt", weights_only=weights_only)
        assert_close([model.seen["test"][-1], torch.load(path)["state_dict"]["body.w"]], [AVERAGE] * 2, 0)
    first.save_checkpoint(path)
    assert_close(torch.load(path)["state_dict"]["body.w"], filled(4), 0)


@pytest.mark.parametrize(("choice", "expected"), [(None, AVERAGE), ("live", filled(4))])
def test_a_module_that_makes_a_new_callback_for_each_run_is_saved_alike(choice, expected, tmp_path):
    class Configuring(Ramp):
        def configure_callbacks(self):
            return lb.EMA(0.5, weights_only=choice)

    trainer = fit("single", model := Configuring(), [])
    trainer.test(model, verbose=False)
    for weights_only, weights in ((True, expected), (False, filled(4))):
        trainer.save_checkpoint(path := tmp_path / "a.ckpt", weights_only=weights_only)
        assert_close(torch.load(path)["state_dict"]["body.w"], weights, 0)


def test_an_average_that_was_loaded_by_hand_does_not_cost_the_live_weights(tmp_path):
    trainer = fit("single", model := Ramp(), [ema := lb.EMA(0.5)])
    ema.load_state_dict(ema.state_dict())
    trainer.test(model, verbose=False)
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    assert_close([model.body.w.data, torch.load(path)["state_dict"]["body.w"]], [AVERAGE, filled(4)], 0)


@pytest.mark.parametrize("ckpt_path", [None, "missing.ckpt"])
def test_a_test_that_fails_leaves_the_average(ckpt_path, tmp_path):
    trainer = fit("single", model := Ramp(), [lb.EMA(0.5), at("on_test_batch_end", lambda *_: 1 / 0)])
    with pytest.raises(FileNotFoundError if ckpt_path else ZeroDivisionError):
        trainer.test(model, ckpt_path=ckpt_path and tmp_path / ckpt_path, verbose=False)
    trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    assert_close([model.body.w.data, torch.load(path)["state_dict"]["body.w"]], [AVERAGE, filled(4)], 0)


def test_a_forward_that_moves_a_buffer_does_not_cost_the_live_weights(tmp_path):
    trainer = fit("single", model := Net(3), [lb.EMA(0.5)])
    model.train()(torch.arange(VOCABULARY))
    level = model.net.tokens.level.clone()
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    saved, live = torch.load(tmp_path / "a.ckpt")["state_dict"], plain.train(3).weights
    assert_close({name: saved[name] for name in live}, live)
    assert_close([saved["net.tokens.level"], model.net.tokens.level], [level, level], 0)


def test_pruning_that_is_made_permanent_is_kept_and_exported(tmp_path):
    model = Net(3)
    pruning = ModelPruning(
        "l1_unstructured", [(model.net.blocks[0].up, "weight")], amount=0.4, use_lottery_ticket_hypothesis=False
    )
    fit("single", model, [pruning, lb.EMA(0.5)], max_epochs=2).save_checkpoint(tmp_path / "a.ckpt")
    weight = model.net.blocks[0].up.weight.data
    assert (weight == 0).sum() > 14
    assert_close(lb.load_averaged(tmp_path / "a.ckpt")["net.blocks.0.up.weight"], weight, 0)


@pytest.mark.parametrize("validates", [False, True])
def test_an_average_that_is_mostly_the_initial_weights_is_not_kept(validates, tmp_path):
    with logged_messages() as messages:
        trainer = fit("single", model := Ramp(), [lb.EMA(0.99)], limit_val_batches=int(validates))
        trainer.save_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    assert_close([model.body.w.data, torch.load(tmp_path / "a.ckpt")["state_dict"]["body.w"]], [filled(4)] * 2, 0)
    assert ["96% of the average" in each and "leaves the live weights" in each for each in messages] == [True]


def test_the_default_decay_warms_up():
    with logged_messages() as messages:
        fit("single", model := Ramp(), [lb.EMA()])
    expected = 0.0
    for step, decay in enumerate((1 / 10, 2 / 11, 3 / 12, 4 / 13), start=1):
        expected = decay * expected + (1 - decay) * step
    assert_close([model.body.w.data, *model.seen["validate"]], [filled(expected)] * 2, 1e-6)
    assert not messages


@pytest.mark.parametrize("options", [{"after_fit": "live"}, {"evaluate": False}, {"start_step": 100}])
def test_the_live_weights_stay(options):
    fit("single", model := Ramp(), [lb.EMA(0.5, **options)])
    assert_close(model.body.w.data, filled(4), 0)


def test_a_run_that_fails_leaves_the_live_weights():
    with pytest.raises(ZeroDivisionError):
        fit("single", model := Ramp(), [lb.EMA(0.5), at("on_validation_end", lambda *_: 1 / 0)])
    assert_close(model.body.w.data, filled(4), 0)


def test_a_copy_of_the_module_has_the_average_and_nothing_of_ballast():
    fit("single", model := Ramp(), [lb.EMA(0.5)])
    pickled = pickle.dumps(model)
    assert b"lightning_ballast" not in pickled
    for other in (pickle.loads(pickled), copy.deepcopy(model)):
        fit("single", other, [lb.EMA(0.5)])
        assert_close(other.seen["train"][4], AVERAGE, 0)


def test_the_live_weights_do_not_keep_the_module_alive():
    fit("single", model := Ramp(), [ema := lb.EMA(0.5)])
    reference = weakref.ref(model)
    del model, ema
    gc.collect()
    assert reference() is None


def test_a_hook_that_exports_beside_each_checkpoint_can_ask_for_the_average(tmp_path):
    class Exporting(Ramp):
        def on_save_checkpoint(self, checkpoint):
            with ema.averaged():
                exported.append(self.body.w.detach().clone())

    ema, exported, path = lb.EMA(0.5), [], tmp_path / "a.ckpt"
    fit("single", model := Exporting(), [ema, at("on_validation_end", lambda t, _: t.save_checkpoint(path))])
    assert_close([*exported, torch.load(path)["state_dict"]["body.w"]], [AVERAGE, filled(4)], 0)
    assert_close(model.body.w.data, AVERAGE, 0)
