"""An incident names the batch, the ranks and the modules, with no help from BlackBox."""

import math
import pickle

import pytest
import torch

import lightning_ballast as lb
from lightning_ballast.hosts.lightning import adapter_for
from tests.support.deep import Deep
from tests.support.models import Block
from tests.support.running import at, fit, from_all_ranks, incidents, on_engines

RULE = lb.rules.Outliers(warmup_steps=3, min_loss_spread=1, min_norm_spread=1)


def blocks_of(incident):
    return list(dict.fromkeys(int(module.split(".")[1]) for module in incident["modules"]))


@on_engines()
def test_the_batch_the_rank_and_the_block(engine, tmp_path):
    model = Deep(8, {8: "loss", 10: "backward", 13: "steep", 14: "spike"})
    callbacks = [lb.NonFiniteGuard(), lb.SpikeRollback(outliers=RULE)]
    fit(engine, model, callbacks, default_root_dir=tmp_path, accumulate_grad_batches=2, max_epochs=2)
    loss, backward, steep, spike = found = incidents(tmp_path)
    last, told_by_the_gradient = (0, [0]) if engine == "single" else (1, [])
    assert [(each["kind"], each["epoch"]) for each in found] == [("skip", 1)] * 2 + [("spike_skip", 1)] * 2
    assert (loss["batch"], loss["ranks"], loss["losses"]) == (0, [last], {str(last): "nan"})
    assert (spike["batch"], spike["ranks"]) == (6, [last])
    assert spike["losses"] == {str(last): pytest.approx(sum(from_all_ranks(model.losses)[-1][-2:]) / 2, rel=1e-5)}
    for each in (backward, steep):
        assert (each["ranks"], blocks_of(each)) == (told_by_the_gradient, [2, 1, 0])


@on_engines("ddp")
def test_a_bad_weight_comes_before_the_gradients_that_it_spoils(engine, tmp_path):
    def spoil(trainer, module):
        if trainer.global_rank and trainer.global_step == 2:
            module.blocks[13].up.weight.data[0, 0] = math.nan

    with pytest.raises(lb.NonFiniteError, match="It came with batch 2 of epoch 0, on rank 1") as raised:
        callbacks = [lb.NonFiniteGuard("raise"), at("on_train_batch_start", spoil)]
        fit(engine, Deep(depth=16), callbacks, default_root_dir=tmp_path)
    error, (incident,) = pickle.loads(pickle.dumps(raised.value)), incidents(tmp_path)
    assert error.modules[0] == "blocks.13.up"
    assert all(getattr(error, name) == incident[name] for name in ("step", "epoch", "batch", "ranks", "modules"))
    assert (list(error.losses), error.module) == ([1], None)


@on_engines()
def test_weights_that_have_blown_up_come_first_in_a_spike(engine, tmp_path):
    """This weight saturates its activation, so its own gradient is among the smallest."""

    def blow_up(trainer, module):
        if trainer.global_step == 5:
            adapter = adapter_for(trainer)
            with adapter.edit_weights():
                shard = adapter.weights["blocks.3.up.weight"]
                if trainer.is_global_zero or not shard.layout.replicated:
                    shard.read().data.mul_(1e3)

    callbacks = [lb.SpikeRollback(outliers=RULE), at("on_train_batch_start", blow_up)]
    fit(engine, Deep(6, {5: "spike"}, depth=8), callbacks, default_root_dir=tmp_path)
    assert incidents(tmp_path)[0]["modules"][0] == "blocks.3.up"


def test_a_plain_loop_has_no_epoch(tmp_path):
    model, rollback = Block(), lb.SpikeRollback(100, max_rollbacks=1)
    loop = lb.Loop(model, torch.optim.SGD(model.parameters()), [rollback], log_folder=tmp_path)
    with pytest.raises(lb.DivergenceError, match=r"It came with batch 2\.") as raised, loop:
        for offset in (0, 0, 1000):
            with loop.step():
                loop.backward(model(torch.zeros(5)).sum() * 0 + offset)
    assert (raised.value.epoch, raised.value.batch, raised.value.losses) == (None, 2, {0: 1000})
