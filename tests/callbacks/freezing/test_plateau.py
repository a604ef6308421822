"""Thaws on a plateau, alone and beside Lightning's own watchers of a metric."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import lightning_ballast as lb
from lightning_ballast.rules import ThawOnPlateau
from tests.callbacks.freezing.tuning import Tuned, rate, train, until
from tests.support.looping import Job
from tests.support.plugin import on_ranks
from tests.support.releases import needs
from tests.support.running import assert_close, at, fit, full_weights, leftovers, logged_messages, on_engines, rank

SCORES = [5, 4, 3.75, 4, 3, 3.5, math.nan, 1]
"""With a patience of 2 and a least change of 0.5, the plateaus are complete after steps 4 and 7."""


def freezer(monitor="score", **options):
    rule = ThawOnPlateau("net.blocks.*", monitor, **{"patience": 2, "min_delta": 0.5} | options)
    return lb.LayerFreezer(thawing=rule, warmup_steps=2)


def part(engine, folder, resume_at=None, exact=True):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=0 if resume_at else -1, save_on_train_epoch_end=False)
    options = {"val_check_interval": 1, "num_sanity_val_steps": 1, "enable_checkpointing": True}
    callbacks, path = [freezer(), saver, *[lb.ExactResume()] * exact], resume_at and folder / f"step={resume_at}.ckpt"
    trainer = fit(engine, Tuned(8, SCORES), callbacks, ckpt_path=path, **options)
    assert not leftovers(trainer)
    assert_close(full_weights(trainer), train(range(8), frozen=until(4, 7), warmup=2))


@on_engines()
def test_the_ranks_decide_from_their_mean_and_a_resume_keeps_the_count(engine, tmp_path):
    part(engine, tmp_path)
    part(engine, tmp_path, resume_at=3)


def test_a_thaw_that_is_due_moves_to_one_device(tmp_path):
    on_ranks(2, part, "zero3", tmp_path)
    part("single", tmp_path, resume_at=4)


def test_a_stock_resume_does_not_count_a_validation_twice(tmp_path):
    def state(path=None):
        own = freezer(patience=9)
        saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=0 if path else -1, save_on_train_epoch_end=False)
        options = {"val_check_interval": 1, "enable_checkpointing": True, "max_steps": 5, "ckpt_path": path}
        fit("single", Tuned(9, [1] * 9), [own, saver], **options)
        return own.state_dict()["plateaus"]

    assert state() == state(tmp_path / "step=3.ckpt") == {"count": 0, "best": 1, "checks_since_best": 4}


class Level(Tuned):
    """Its score never improves."""

    def validation_step(self, batch, batch_idx):
        self.log("score", 1.0, batch_size=1)


@pytest.mark.parametrize("length", [{"max_epochs": 20}, {"val_check_interval": 1}], ids=["by-epoch", "by-batch"])
@on_engines("single", "ddp", "zero3")
def test_early_stopping_ends_the_run_only_on_the_plateau_after_the_last_thaw(engine, length):
    model = Level(1 if "max_epochs" in length else 20)
    stopper = EarlyStopping("score", patience=2, check_on_train_epoch_end="max_epochs" in length)
    trainer = fit(engine, model, [stopper, freezer()], **length)
    assert_close(full_weights(trainer), train(range(7), frozen=until(3, 5), warmup=2))


@pytest.mark.parametrize("step", [3, 4], ids=["in-an-epoch", "at-a-validation"])
@on_engines("single", "zero2")
def test_a_stop_on_request_moves_no_thaw_and_does_not_let_early_stopping_get_ahead(engine, step, tmp_path):
    def run(*more, **options):
        callbacks = [EarlyStopping("score", patience=2), freezer(), lb.ExactResume(), *more]
        return fit(engine, Level(2), callbacks, max_epochs=20, **options)

    stop = at("on_train_batch_end", lambda trainer, _: setattr(trainer, "should_stop", trainer.global_step == step))
    run(stop).save_checkpoint(tmp_path / "a.ckpt")
    resumed = run(ckpt_path=tmp_path / "a.ckpt")
    assert_close(full_weights(resumed), train(range(14), frozen=until(6, 10), warmup=2))


@on_engines("ddp")
def test_early_stopping_does_not_end_the_run_on_one_ranks_value_while_the_mean_improves(engine):
    class Uneven(Tuned):
        def validation_step(self, batch, batch_idx):
            self.log("score", -2.0 * min(self.global_step, 4) * rank(), batch_size=1)

    trainer = fit(engine, Uneven(1), [EarlyStopping("score", patience=2), freezer()], max_epochs=20)
    assert_close(full_weights(trainer), train(range(10), frozen=until(6, 8), warmup=2))


@needs("lightning", "2.6", "An interval in seconds")
@on_engines("ddp")
def test_an_interval_in_seconds_is_refused_on_several_ranks(engine):
    model = Level(2)
    with pytest.raises(lb.UnsupportedError, match=r"by its own clock.*in batches"):
        fit(engine, model, [freezer()], val_check_interval={"seconds": 5})
    assert model.trainer.global_step == 0


def test_early_stopping_with_less_patience_stops_first_and_draws_a_warning():
    with logged_messages() as messages:
        trainer = fit("single", Level(1), [EarlyStopping("score", patience=1), freezer()], max_epochs=20)
    assert trainer.global_step == 2
    assert sum("may stop before anything thaws" in message for message in messages) == 1


@pytest.mark.parametrize(("patience", "cuts"), [(1, [7]), (0, [2, 4, 6, 7])])
@on_engines("single", "fsdp1", "zero2")
def test_a_thaw_renews_the_patience_of_reduce_lr_on_plateau(engine, patience, cuts):
    class Reducing(Level):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience)
            return [optimizer], [{"scheduler": scheduler, "monitor": "score"}]

    def reduced(name, step):
        return rate(name, step) * 0.5 ** sum(step >= cut for cut in cuts)

    trainer = fit(engine, Reducing(1), [freezer()], max_epochs=8)
    assert_close(full_weights(trainer), train(range(8), frozen=until(3, 5), warmup=2, rate=reduced))


@on_engines("zero2")
def test_a_rank_with_no_validation_batches_follows_the_others(engine):
    class Uneven(Level):
        def val_dataloader(self):
            return range(1 - rank())

    model = Uneven(1)
    model.allow_zero_length_dataloader_with_multiple_devices = True
    trainer = fit(engine, model, [freezer(), lb.EMA(0.5)], max_epochs=4)
    assert_close(full_weights(trainer), train(range(4), frozen=until(3, 5), warmup=2))


@on_engines("single", "ddp")
def test_a_loop_observes_its_own_values(engine):
    own = lb.LayerFreezer(thawing=ThawOnPlateau("net.blocks.*", None, patience=2, min_delta=0.5, mode="max"))
    job = Job(engine, [own], optimizer="sgd")
    with job.loop:
        for step, score in enumerate(SCORES):
            job.train(step + 1)
            own.observe(None if job.rank else torch.tensor(-score))
    assert_close(job.weights(), train(range(8), frozen=until(4, 7), rate=lambda *_: 0.05))


@on_engines("single", "ddp")
def test_a_metric_that_never_comes_is_an_error_on_all_ranks(engine):
    with pytest.raises(lb.ConfigurationError, match=r"monitors 'scor'.*The metrics are 'score'"):
        fit(engine, Level(1), [freezer("scor")])
    with pytest.raises(lb.ConfigurationError, match="never validates"):
        fit(engine, Level(1), [freezer()], limit_val_batches=0)
    with pytest.raises(lb.ConfigurationError, match="`observe` needs"):
        freezer().observe(1.0)
