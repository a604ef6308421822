"""With any callback on, a signal to any one rank takes effect on all of them, where the state is whole."""

import os
import signal
from datetime import timedelta

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

import lightning_ballast as lb
from tests.support import plain
from tests.support.models import Net, Ramp, filled
from tests.support.releases import needs
from tests.support.running import (
    assert_close,
    at,
    fit,
    from_all_ranks,
    full_weights,
    make_trainer,
    on_engines,
    rank,
    saved_average,
    saving_on_exception,
)
from tests.support.signalling import in_a_slurm_job, signalling


@pytest.mark.parametrize("others", [[], [lb.GradientClip()]], ids=["alone", "on-the-norms-all-reduce"])
@on_engines()
def test_sigterm_to_one_rank_stops_all_at_one_step(engine, others, tmp_path):
    stopping = [signalling("on_before_backward", 2), saving_on_exception(tmp_path, "stopped")]
    trainer = make_trainer(engine, [lb.EMA(0.5), *others, *stopping], enable_checkpointing=True)
    with pytest.raises(SIGTERMException):
        trainer.fit(Net(6))
    assert set(from_all_ranks((trainer.global_step, trainer.received_sigterm))) == {(3, True)}
    assert lb.latest_checkpoint(tmp_path) == tmp_path / "stopped.ckpt"


class Requeueing(SLURMEnvironment):
    """The ranks are running already, so only the signal is SLURM's."""

    main_address, main_port = "127.0.0.1", 0


@pytest.mark.parametrize("moment", ["forward", "swap"])
@on_engines("ddp", "fsdp2", "zero2")
def test_slurms_requeue_signal_gives_one_checkpoint_with_the_live_weights(engine, moment, tmp_path):
    class Signalling(torch.overrides.TorchFunctionMode):
        """It signals when some of the weights have been exchanged with their averages."""

        copies = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.copies += "copy_" in function.__name__
            if self.copies == 2 and rank() == 1:
                self.copies += 1
                os.kill(os.getpid(), signal.SIGUSR1)
            return function(*args, **kwargs or {})

    mode = Signalling()
    senders = {
        "forward": [signalling("on_train_batch_start", 1, signal.SIGUSR1)],
        "swap": [
            at("on_train_batch_end", lambda trainer, _: trainer.global_step == 2 and mode.__enter__()),
            at("on_validation_batch_start", lambda trainer, _: trainer.global_step == 2 and mode.__exit__(*[None] * 3)),
        ],
    }
    job = {"NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": rank(), "LOCALID": rank(), "NODEID": 0}
    with in_a_slurm_job(tmp_path, **job) as calls:
        options = {"plugins": [Requeueing()], "default_root_dir": tmp_path, "val_check_interval": 2}
        trainer = fit(engine, Net(4), [ema := lb.EMA(0.5), *senders[moment]], limit_val_batches=1, **options)
        assert calls() == ["requeue 7"]
    expected = plain.train(4)
    assert_close((full_weights(trainer), saved_average(ema)), (expected.weights, expected.average))
    (path,) = tmp_path.glob("hpc_ckpt_*")
    resumed = fit(engine, Net(4), [ema := lb.EMA(0.5)], ckpt_path=path, max_steps=4)
    assert_close((full_weights(resumed), saved_average(ema)), (expected.weights, expected.average))


class UnevenRamp(Ramp):
    def val_dataloader(self):
        return iter(range(1 + 3 * rank()))


@on_engines("ddp")
def test_ranks_with_different_numbers_of_validation_batches_still_agree(engine):
    model = UnevenRamp(6)
    last = at("on_validation_batch_end", lambda *_: len(model.seen["validate"]) == 3 and os.kill(os.getpid(), 15))
    trainer = make_trainer(engine, [lb.EMA(0.5), last], val_check_interval=2)
    with pytest.raises(SIGTERMException):
        trainer.fit(model)
    assert from_all_ranks((trainer.global_step, len(model.seen["validate"]))) == [(2, 1), (2, 4)]


class Scoring(Ramp):
    def __init__(self, lengths, *, sync):
        super().__init__()
        self.lengths, self.sync = lengths, sync
        self.allow_zero_length_dataloader_with_multiple_devices = True

    def val_dataloader(self):
        return [torch.utils.data.DataLoader(range(length)) for length in self.lengths[rank()]]

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("score", float(rank()), sync_dist=self.sync, batch_size=1)

    test_dataloader, test_step = val_dataloader, validation_step


@pytest.mark.parametrize(
    ("lengths", "sync"),
    [([[1], [3]], True), ([[2, 1], [2, 3]], True), ([[1, 3], [3, 1]], True), ([[0], [2]], False)],
    ids=["one-loader", "the-second-loader", "both-loaders", "no-batches"],
)
@on_engines("ddp")
def test_uneven_evaluation_runs_as_without_callbacks(engine, lengths, sync):
    def go(*callbacks):
        trainer = fit(engine, model := Scoring(lengths, sync=sync), callbacks, val_check_interval=2)
        return full_weights(trainer), trainer.test(model, verbose=False)

    assert_close(go(lb.GradientClip(100)), go(), 0)


@pytest.mark.parametrize("lengths", [[[0], [1]], [[1], [0]]], ids=["first", "last"])
@on_engines("ddp", "zero2")
def test_a_rank_with_no_validation_batches_still_lends_its_part_of_the_average(engine, lengths):
    model = Scoring(lengths, sync=False)
    model.validation_step = model.test_step = lambda *_: model._record("validate")
    trainer = fit(engine, model, [lb.EMA(0.5)], val_check_interval=2)
    trainer.test(model, verbose=False)
    assert_close(model.seen["validate"], [filled(1.25), filled(3.0625), filled(3.0625)] * lengths[rank()][0], 0)
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)


@needs("lightning", "2.6", "An interval in seconds")
@on_engines("ddp")
def test_ranks_may_validate_at_different_steps_by_their_own_clocks(engine):
    interval = timedelta(microseconds=1) if rank() else timedelta(hours=1)
    trainer = fit(engine, model := Ramp(), [lb.GradientClip(100)], val_check_interval=interval)
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)
    assert bool(model.seen["validate"]) == bool(rank())


@on_engines("single", "ddp")
def test_sigterm_ends_a_test_run_and_keeps_the_live_weights(engine):
    model = Ramp()
    model.test_dataloader = lambda: range(5)
    trainer = fit(engine, model, [lb.EMA(0.5), signalling("on_test_batch_end", 4)])
    with pytest.raises(SIGTERMException):
        trainer.test(model)
    assert len(model.seen["test"]) == 1
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)


def test_the_users_own_handler_still_runs_and_the_exception_is_of_the_trainers_package():
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, *_):
            return self.w * 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    class Signalling(lb.StepCallback):
        def before_update(self, step):
            os.kill(os.getpid(), signal.SIGTERM)

    heard, model = [], Old()
    earlier = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    try:
        with pytest.raises(pytorch_lightning.utilities.exceptions.SIGTERMException):
            pytorch_lightning.Trainer(callbacks=[Signalling()], accelerator="cpu", barebones=True).fit(model, range(5))
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert (heard, model.w.item()) == ([signal.SIGTERM], -1)
