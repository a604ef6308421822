"""On the same set-up, a resumed run equals the uninterrupted one to the bit."""

import os
import signal
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

import lightning_ballast as lb
from tests.callbacks.resume.running import assert_goes_on_to_the_bit, at_epoch_ends, checkpoints, run, saving
from tests.support.models import Sharding
from tests.support.regression import seeded
from tests.support.running import (
    assert_close,
    at,
    from_all_ranks,
    logged_messages,
    on_engines,
    saved_average,
    saving_on_exception,
)
from tests.support.shuffled import LOADERS, STREAMS, Job, shuffled

HOOKS = (
    *("on_train_epoch_start", "on_train_batch_start", "on_before_backward", "on_train_batch_end"),
    *("on_validation_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end"),
)


def strides(usual):
    """Each resume runs to the end, so a usual run takes only some checkpoints, which lie at different places."""
    return pytest.mark.parametrize("stride", [usual, pytest.param(1, marks=pytest.mark.exhaustive)])


def check(engine, make, folder, savers, others=list, *, chosen=slice(None), **options):
    whole = run(engine, make(), [*others(), *savers], enable_checkpointing=True, **options)
    for path in checkpoints(folder)[chosen]:
        assert_goes_on_to_the_bit(run(engine, make(), others(), path, **options), whole, path)
    return whole


def from_the_last(stride):
    return slice(None, None, -stride)


@strides(3)
@pytest.mark.parametrize("hook", [hook for hook in HOOKS if hook != "on_before_backward"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_from_every_moment(hook, accumulate, stride, tmp_path):
    """An epoch has four batches and two validations, so every third checkpoint still covers each of those."""
    options = {"accumulate_grad_batches": accumulate, "val_check_interval": 2}
    chosen = from_the_last(1 if "epoch" in hook else stride)
    check("single", partial(Job, size=6), tmp_path, [saving(tmp_path, hook)], chosen=chosen, **options)


def test_a_checkpoint_from_inside_a_step_or_an_accumulation_goes_back_to_its_start(tmp_path):
    whole = run("single", Job(), [saving(tmp_path, "on_before_backward")], accumulate_grad_batches=3, max_epochs=1)
    for number, path in list(enumerate(checkpoints(tmp_path)))[1::4]:
        resumed = run("single", Job(), [], path, accumulate_grad_batches=3, max_epochs=1)
        assert resumed.model.history[0]["batch"] == number - number % 3
        assert_goes_on_to_the_bit(resumed, whole, path)


@strides(2)
@pytest.mark.parametrize("sharded", [False, True], ids=["", "sharded"])
@on_engines()
@pytest.mark.every_engine
def test_on_every_engine(engine, sharded, stride, tmp_path):
    """The two forms of a checkpoint take turns at the moments."""
    savers = [
        saving(tmp_path, "on_train_batch_end", lambda trainer: len(trainer.lightning_module.history) in (3, 8)),
        saving(tmp_path, "on_validation_end", lambda trainer: trainer.current_epoch == 1),
        at_epoch_ends(tmp_path),
    ]
    options = {"accumulate_grad_batches": 2, "max_epochs": 2, "sharded_checkpoint": sharded}
    options["chosen"] = slice(sharded % stride, None, stride)
    make = partial(Job, size=4 if engine in ("single", "tp") else 2, plateau=sharded)
    check(engine, make, tmp_path, savers, lambda: [lb.EMA(0.5), lb.GradientClip()], **options)


ALSO_ELSEWHERE = {
    *("own-generator", "custom-sampler", "batch-sampler", "stream", "stateful-dataset"),
    *("torchdata-stream", "hugging-face", "hugging-face-in-torchdata"),
}
"""The random jobs and the table of packages have loaders like these."""


@pytest.mark.parametrize(
    ("name", "is_thorough"),
    [
        *((name, False) for name in LOADERS | STREAMS if name not in ALSO_ELSEWHERE),
        *(pytest.param(name, True, marks=pytest.mark.exhaustive) for name in LOADERS | STREAMS),
    ],
)
@on_engines("single", "ddp")
def test_with_every_kind_of_loader(engine, name, is_thorough, tmp_path):
    make = partial(Job, (LOADERS | STREAMS)[name], size=4 if engine == "single" else 2)
    limit = {"limit_train_batches": 6} if name == "endless-sampler" else {}
    steps, chosen = ((2, 6, 11), slice(None)) if is_thorough else ((11,), slice(1, None, 2))
    saver = saving(tmp_path, "on_train_batch_end", lambda trainer: trainer.global_step in steps)
    whole = check(engine, make, tmp_path, [saver, at_epoch_ends(tmp_path)], chosen=chosen, **limit)
    noise = [tuple(each) for batch in whole.model.history for each in batch["noise"]]
    everywhere = [each for own in from_all_ranks(noise) for each in own]
    assert len(set(everywhere)) > 0.9 * len(everywhere)


@on_engines("single", "ddp", "zero2")
def test_a_run_that_max_steps_has_stopped_goes_on_inside_its_epoch(engine, tmp_path):
    options = {"max_epochs": -1, "val_check_interval": 4, "check_val_every_n_epoch": None}
    make = partial(Job, size=4 if engine == "single" else 2, plateau=False)
    whole, path = run(engine, make(), max_steps=14, **options), None
    for steps in (3, 6, 8, 14):
        resumed = run(engine, make(), ckpt_path=path, max_steps=steps, **options)
        resumed.model.trainer.save_checkpoint(path := tmp_path / f"{steps}.ckpt")
        from_all_ranks(None)
    assert len(resumed.model.history) == 6
    assert_goes_on_to_the_bit(resumed, whole)


def test_so_does_a_second_fit_of_one_trainer():
    whole, model = run("single", Job(plateau=False), max_epochs=2), Job(plateau=False)
    trainer = run("single", model, max_steps=5).model.trainer
    trainer.fit_loop.epoch_loop.max_steps = 24
    trainer.fit(model)
    assert model.history == whole.model.history


@on_engines("single", "ddp", "fsdp1", "zero2")
def test_the_loss_scale_goes_on(engine, tmp_path):
    saver = saving(tmp_path, "on_train_batch_end", lambda trainer: trainer.global_step == 3)
    check(engine, partial(Job, plateau=False), tmp_path, [saver], loss_scale=2**20, max_epochs=1)


def test_a_stock_checkpoint_waits_for_the_modules_own_end_of_the_batch(tmp_path):
    class Shrinking(Job):
        def on_train_batch_end(self, *_):
            self.blocks[0].gain.data.mul_(0.9)

    check(
        "single",
        partial(Shrinking, size=6),
        tmp_path,
        [ModelCheckpoint(tmp_path, every_n_train_steps=3, save_top_k=-1)],
    )


def test_hooks_at_an_epochs_start_run_again_but_move_no_schedule_twice(tmp_path):
    class Manual(Job):
        def on_train_epoch_start(self):
            self.dropout = 0.1 * (self.current_epoch + 1)
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5
            self.rows.reset()

    saver = saving(tmp_path, "on_train_batch_end")
    check(
        "single",
        partial(Manual, size=6),
        tmp_path,
        [saver],
        lambda: [GradientAccumulationScheduler({1: 2})],
        chosen=from_the_last(3),
    )


def test_loaders_that_are_made_anew_in_each_epoch(tmp_path):
    class Growing(Job):
        def train_dataloader(self):
            return shuffled(4, rows=8 * (self.current_epoch + 1))

    savers = [saving(tmp_path, "on_train_batch_end"), at_epoch_ends(tmp_path)]
    check("single", Growing, tmp_path, savers, chosen=from_the_last(2), reload_dataloaders_every_n_epochs=1)


@pytest.mark.parametrize("name", ["shuffled", "torchdata-stream"])
def test_a_module_that_asks_for_the_number_of_steps_and_peeks_at_the_data(name, tmp_path):
    class Curious(Job):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 9
            return super().configure_optimizers()

        def on_train_batch_start(self, *_):
            assert isinstance(self.trainer.train_dataloader, DataLoader)
            if name == "shuffled":
                next(iter(self.trainer.train_dataloader))

    saver = saving(tmp_path, "on_train_batch_end", lambda trainer: trainer.global_step == 2)
    check("single", partial(Curious, (LOADERS | STREAMS)[name], size=4), tmp_path, [saver], max_steps=9)


def test_the_learning_rate_finder_leaves_the_order_alone():
    finding = Job(plateau=False)
    finding.lr = 0.01
    run("single", finding, [LearningRateFinder(num_training_steps=3, update_attr=False)], max_epochs=1)
    assert finding.history[3:] == run("single", Job(plateau=False), max_epochs=1).model.history


@pytest.mark.parametrize("hook", ["on_after_backward", "on_validation_batch_start"])
@on_engines("single", "ddp")
def test_after_an_exception_or_sigterm(engine, hook, tmp_path):
    def fail(trainer, _):
        if trainer.current_epoch == 1 and hook == "on_after_backward":
            os.kill(os.getpid(), signal.SIGTERM)
        elif trainer.current_epoch == 1:
            raise KeyError

    with pytest.raises((KeyError, SystemExit)):
        run(engine, Job(), [at(hook, fail), saving_on_exception(tmp_path, "last")], enable_checkpointing=True)
    assert_goes_on_to_the_bit(run(engine, Job(), [], checkpoints(tmp_path)[-1]), run(engine, Job()))


class LanguageModel(Sharding):
    def __init__(self):
        super().__init__()
        config = GPT2Config(
            vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
        )
        adapters = LoraConfig(r=2, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True)
        self.model = seeded(lambda: get_peft_model(GPT2LMHeadModel(config), adapters)).train()

    def train_dataloader(self):
        return DataLoader(seeded(lambda: torch.randint(50, (24, 8))), 2, shuffle=True, num_workers=1)

    def val_dataloader(self):
        return []

    def forward(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def training_step(self, tokens, _):
        return self(tokens.to(self.trainer.strategy.root_device))

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 0.01, eps=1e-4)


@on_engines("ddp", "fsdp2", "zero3")
def test_a_lora_fine_tune_with_dropout(engine, tmp_path):
    saver, emas = at("on_train_batch_end", lambda t, _: t.global_step == 9 and t.save_checkpoint(path)), []
    path, outcomes = tmp_path / "nine.ckpt", []
    for on, start in ((engine, None), (engine, path), ("zero2", path)):
        emas.append(lb.EMA(0.5))
        outcomes.append(run(on, LanguageModel(), [emas[-1], *[saver] * (start is None)], start, max_epochs=2))
    assert_close((outcomes[1].weights, saved_average(emas[1])), (outcomes[0].weights, saved_average(emas[0])), 0)
    assert_close((outcomes[2].weights, saved_average(emas[2])), (outcomes[0].weights, saved_average(emas[0])))


def test_the_epoch_in_which_weight_averaging_updates_batch_norm(tmp_path):
    """The hook of its start resets the statistics, and runs again for a resume."""

    def averaging():
        return StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1)

    saver = saving(tmp_path, "on_train_batch_end", lambda trainer: len(trainer.lightning_module.history) in (30, 36))
    with logged_messages() as messages:
        whole = run("single", Job(), [averaging(), saver], max_epochs=2)
    assert not messages
    for path in checkpoints(tmp_path):
        resumed = run("single", Job(), [averaging()], path, max_epochs=2)
        assert_close(resumed.model.state_dict(), whole.model.state_dict(), 0)


@on_engines("single", "ddp", "fsdp2", "zero2")
def test_what_a_hook_writes_to_the_weights_at_an_epochs_start_is_not_written_twice(engine, tmp_path):
    def shrinking():
        return at("on_train_epoch_start", lambda _, module: module.blocks[0].gain.data.mul_(0.5))

    saver = saving(tmp_path, "on_train_batch_end", lambda trainer: trainer.global_step == 2)
    whole = run(engine, Job(), [shrinking(), saver], max_epochs=1)
    assert_goes_on_to_the_bit(run(engine, Job(), [shrinking()], checkpoints(tmp_path)[0], max_epochs=1), whole)


@pytest.mark.parametrize("is_frozen", [True, False])
@pytest.mark.parametrize("is_saved", [True, False])
def test_a_teacher_that_such_a_hook_updates_is_kept_unless_no_checkpoint_holds_it(is_saved, is_frozen, tmp_path):
    class Teaching(Job):
        def __init__(self):
            super().__init__()
            self.teacher = torch.nn.Parameter(torch.zeros(()), requires_grad=not is_frozen)

        def on_train_epoch_start(self):
            self.teacher.data += 1

        def on_save_checkpoint(self, checkpoint):
            if not is_saved:
                del checkpoint["state_dict"]["teacher"]

        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"].setdefault("teacher", self.teacher)

    run("single", Teaching(), [saving(tmp_path, "on_train_batch_end")], max_steps=1)
    assert run("single", Teaching(), [], checkpoints(tmp_path)[0], max_steps=2).model.teacher == 1
