"""The faults of older engines are mended or refused, so each release gives the same result."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_ballast as lb
from tests.support import plain
from tests.support.models import Net, Ramp, Sharding, filled
from tests.support.releases import is_before
from tests.support.running import assert_close, at, fit, full_weights, make_trainer, on_engines, rank


@on_engines("tp")
def test_a_full_checkpoint_of_uneven_tensor_parallel_shards_resumes(engine, tmp_path):
    saver = ModelCheckpoint(tmp_path, "stop", every_n_train_steps=3)
    fit(engine, Net(), [lb.EMA(0.5), saver], max_steps=3, enable_checkpointing=True)
    trainer = fit(engine, Net(), [lb.EMA(0.5)], ckpt_path=tmp_path / "stop.ckpt")
    assert_close(full_weights(trainer), plain.train(6).weights)


@on_engines("tp")
def test_a_full_checkpoint_that_would_load_scrambled_is_refused_with_nothing_changed(engine, tmp_path):
    path, name = tmp_path / "stop.ckpt", "net.blocks.0.down.weight"
    fit(engine, Net(3), [lb.EMA(0.5)]).save_checkpoint(path)

    def rewrite(change):
        if rank() == 0:
            contents = torch.load(path)
            contents["state_dict"][name] = change(contents["state_dict"][name])
            torch.save(contents, path)
        torch.distributed.barrier()

    rewrite(lambda weight: nn.functional.pad(weight, (0, 1))[:, :-1])  # This is how torch 2.12 saves it.
    trainer = make_trainer(engine, [lb.EMA(0.5)])
    with pytest.raises(lb.CheckpointError, match=r"shape \(5, 7\) that is not contiguous.*tensor\.contiguous\(\)"):
        trainer.fit(Net(3), ckpt_path=path)
    assert_close(full_weights(trainer), plain.train(0).weights, 0)
    rewrite(torch.Tensor.contiguous)
    assert_close(full_weights(fit(engine, Net(3), [lb.EMA(0.5)], ckpt_path=path)), plain.train(3).weights)


def test_compiled_code_trains_what_the_freezer_has_given_back():
    model = Net(2)
    model.net.blocks[1] = torch.compile(model.net.blocks[1], backend="aot_eager")
    fit("single", model, [lb.LayerFreezer(["net.blocks.1.up"])], limit_val_batches=0)
    before = model.net.blocks[1].up.weight.detach().clone()
    fit("single", model, limit_val_batches=0)
    assert not torch.equal(model.net.blocks[1].up.weight, before)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient * weight, gradient * x


def test_a_custom_function_inside_a_checkpoint_counts_as_use():
    class Fused(Ramp):
        def forward(self):
            return checkpoint(lambda x: Product.apply(x, self.body.w), torch.ones(5), use_reentrant=False)

    watcher = lb.UnusedParameters(2, action="raise")
    trainer = fit("single", Fused(), [watcher])
    assert watcher.report == lb.UsageReport()
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)


def test_a_cache_in_one_compiled_graph_works_or_names_the_way_out():
    model, seen = Net(1), []
    model.net.blocks[1] = torch.compile(model.net.blocks[1], backend="aot_eager", fullgraph=True)
    look = at("on_before_backward", lambda _, module: seen.extend(module.embedding_cache))
    callbacks = [lb.EmbeddingCache("net.blocks.1.up"), look]
    if is_before("torch", "2.7"):
        with pytest.raises(RuntimeError, match=r"Remove `fullgraph=True`, or upgrade torch"):
            fit("single", model, callbacks)
    else:
        fit("single", model, callbacks)
        assert seen == ["net.blocks.1.up"]


@pytest.mark.parametrize("is_exact", [False, True], ids=["stock", "exact"])
@pytest.mark.parametrize("validation", [0, 1], ids=["no-validation", "validation"])
@pytest.mark.parametrize("stop", [2, 4], ids=["in-mid-epoch", "at-its-last-batch"])
def test_a_resume_repeats_no_batch_and_a_scheduler_is_right(stop, validation, is_exact, tmp_path):
    def ours():
        return [lb.EMA(), *[lb.ExactResume(0)] * is_exact]

    class Scheduled(Ramp):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=stop, save_top_k=-1)
    options = {"max_epochs": 2, "limit_val_batches": validation}
    fit("single", Scheduled(), [*ours(), saver], enable_checkpointing=True, **options)
    trainer = fit("single", Scheduled(), ours(), ckpt_path=tmp_path / f"step={stop}.ckpt", **options)
    assert trainer.global_step == 8
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.25


@on_engines("zero0")
def test_a_weight_that_the_user_froze_stays_still_in_16_bit(engine):
    trainer = fit(engine, Net(optimizer="sgd"), [lb.EMA()], precision="bf16-mixed")
    initial = plain.train(0).weights["net.tokens.shift"].bfloat16()
    assert_close(full_weights(trainer)["net.tokens.shift"], initial, 0)


@on_engines("tp")
def test_the_test_engines_keep_a_frozen_layer_frozen(engine):
    class Unsharded(Sharding):
        def __init__(self):
            super().__init__(2)
            self.sharded = True  # This leaves the splitting to `engine_trainer`.
            self.frozen, self.trained = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)

        def training_step(self, batch, batch_idx):
            return self.trained(self.frozen(torch.ones(1, 2))).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1.0)

    torch.manual_seed(0)
    model = Unsharded()
    before = model.frozen.weight.clone()
    assert_close(full_weights(fit(engine, model, limit_val_batches=0))["frozen.weight"], before, 0)
