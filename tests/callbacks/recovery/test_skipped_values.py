"""A skipped step reaches no mean, no metric and no monitor."""

import math

import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.optim.lr_scheduler import ReduceLROnPlateau

import lightning_ballast as lb
from lightning_ballast.state.metrics import MetricState
from tests.support.faulty import NAN, FaultyNet
from tests.support.running import Metrics, at, fit, leftovers, on_engines


def summing(kind=tm.SumMetric):
    return kind(nan_strategy="ignore")


class Counting(FaultyNet):
    """Each batch adds its number to all that can add up, so that the results tell which batches have counted."""

    def __init__(self, **options):
        super().__init__(**options)
        self.mean, self.listed, self.called = summing(tm.MeanMetric), summing(tm.CatMetric), summing(tm.CatMetric)
        self.group = tm.MetricCollection({"a": summing(), "b": summing()})
        self.hidden, self.epochs = {"sum": summing()}, []

    def training_step(self, batch, index):
        number = torch.tensor(float(self.batch_number), device=self.trainer.strategy.root_device)
        self.log("number", number, on_step=True, on_epoch=True, batch_size=1)
        self.log("largest", number, on_step=False, on_epoch=True, reduce_fx="max")
        self.mean(number)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        self.called(number)
        for metric in (self.listed, self.group, self.hidden["sum"].to(number.device)):
            metric.update(number)
        return super().training_step(batch, index)

    def on_train_batch_end(self, *_):
        self.log("late", float(self.batch_number), on_step=False, on_epoch=True, reduce_fx="sum")

    def on_train_epoch_end(self):
        logged = [self.trainer.callback_metrics[name].item() for name in ("number_epoch", "mean", "largest", "late")]
        sums = [each.sum_value.item() for each in (*self.group.values(), self.hidden["sum"])]
        lists = [[item.item() for item in each.value] for each in (self.listed, self.called)]
        self.epochs.append((logged, sums, lists))
        for metric in (self.listed, self.called, self.group, self.hidden["sum"]):
            metric.reset()


def results_of(numbers):
    mean = pytest.approx(sum(numbers) / len(numbers))
    return [mean, mean, max(numbers), sum(numbers)], [sum(numbers)] * 3, [numbers] * 2


@pytest.mark.every_engine
@on_engines()
def test_no_batch_of_a_skipped_step_is_counted(engine):
    model, seen = Counting(batches=6, faults={0: NAN, 11: NAN}), []
    look = at("on_train_batch_end", lambda trainer, _: seen.append(trainer.callback_metrics["number_step"].item()))
    trainer = fit(engine, model, [look, lb.NonFiniteGuard()], accumulate_grad_batches=2, max_epochs=2)
    assert model.epochs == [results_of([2, 3, 4, 5]), results_of([6, 7, 8, 9])]
    assert seen[-1] == 9
    assert not leftovers(trainer)


def test_long_lists_are_cut_back_and_the_loggers_still_see_the_step():
    model, logger = Counting(batches=70, faults={68: NAN}), Metrics()
    fit("single", model, [lb.NonFiniteGuard()], logger=logger)
    assert model.epochs == [results_of([*range(68), 69])]
    assert logger["number_step"] == list(range(70))


def test_a_copy_does_not_grow_with_the_epoch():
    class Unread(list):
        def __iter__(self):
            raise AssertionError("The list was read.")

    metric = summing(tm.CatMetric)
    state = MetricState(metric)
    metric.value = Unread([torch.ones(1)] * 1000)
    mark = state.mark()
    metric.update(2.0)
    state.rewind(mark)
    assert metric.compute().tolist() == [1] * 1000


@pytest.mark.parametrize("step", [3, 4])
def test_a_resume_near_a_skip_counts_the_same_batches(step, tmp_path):
    def run(**options):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        callbacks = [saver, lb.ExactResume(0), lb.NonFiniteGuard()]
        fit("single", model := Counting(batches=6, faults={3: NAN}), callbacks, enable_checkpointing=True, **options)
        return model.epochs[0]

    run()
    logged, _, lists = run(ckpt_path=tmp_path / f"step={step}.ckpt")
    assert (logged, lists) == results_of([0, 1, 2, 4, 5])[::2]


def test_a_collection_does_not_group_its_metrics_by_a_bad_batch():
    class Classifying(FaultyNet):
        def training_step(self, batch, index):
            self.group.update(torch.tensor([0.5]) * self.factor(), torch.tensor([1]))
            return super().training_step(batch, index)

    model = Classifying(batches=3, faults={0: NAN})
    model.group = tm.MetricCollection({str(each): tm.Accuracy("binary", threshold=each / 10) for each in (3, 7)})
    fit("single", model, [lb.NonFiniteGuard()], accelerator="cpu")
    assert model.group.compute() == {"3": 1, "7": 0}


def test_a_window_and_a_callbacks_metric_go_back():
    def update(_, module):
        for metric in (module.window, counter.metric):
            metric.update(float(module.batch_number))

    model, counter = FaultyNet(batches=5, faults={3: NAN}), at("on_train_batch_end", update)
    model.window, counter.metric = tm.wrappers.Running(summing(), window=2), summing()
    fit("single", model, [lb.NonFiniteGuard(), counter], accelerator="cpu")
    assert (model.window.compute(), counter.metric.compute()) == (2 + 4, 0 + 1 + 2 + 4)


def test_a_reset_in_a_skipped_step_is_kept():
    def update(trainer, module):
        if trainer.global_step == 3:
            module.total.reset()
        module.total.update(float(trainer.global_step))

    (model := FaultyNet(batches=6, faults={3: NAN})).total = summing()
    fit("single", model, [lb.NonFiniteGuard(), at("on_before_backward", update)], accelerator="cpu")
    assert model.total.compute() == 4 + 5


class Monitored(FaultyNet):
    def __init__(self, on_step, **options):
        super().__init__(**options)
        self.on_step, self.validations = on_step, summing()

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.log("loss", loss * 0 - self.batch_number, on_step=self.on_step, on_epoch=not self.on_step, batch_size=1)
        return loss

    def on_validation_epoch_end(self):
        self.validations.update(1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        scheduler = {"scheduler": ReduceLROnPlateau(optimizer, threshold=0), "monitor": "loss"}
        return [optimizer], [scheduler | {"interval": "step" if self.on_step else "epoch"}]


@pytest.mark.parametrize("on_step", [True, False])
@pytest.mark.parametrize("faults", [[3], [0, 1]], ids=["an epoch's last step", "the whole first epoch"])
def test_the_monitors_see_no_nan_and_miss_no_key(faults, on_step, tmp_path):
    model = Monitored(on_step, batches=2, faults=dict.fromkeys(faults, NAN))
    saver = ModelCheckpoint(tmp_path, monitor="loss", save_top_k=-1, save_on_train_epoch_end=True)
    stopper = EarlyStopping("loss", check_on_train_epoch_end=True)
    read = at("on_train_epoch_end", lambda trainer, _: trainer.callback_metrics["loss"])
    trainer = fit("single", model, [lb.NonFiniteGuard(), saver, stopper, read], max_epochs=3, enable_checkpointing=True)
    scores = {(3, True): [-1, -2, -5], (3, False): [-0.5, -2, -4.5], (0, True): [-3, -5], (0, False): [-2.5, -4.5]}
    assert list(saver.best_k_models.values()) == scores[faults[0], on_step]
    assert (trainer.global_step, stopper.wait_count) == (6, 0)
    scheduler = trainer.lr_scheduler_configs[0].scheduler
    assert scheduler.last_epoch == (3 - (faults[0] == 0)) * (1 + on_step)
    assert math.isfinite(scheduler.best)


def test_a_validation_in_the_middle_of_a_bad_step_stops_nothing_and_stays_counted():
    model = Monitored(on_step=True, batches=6, faults={2: NAN})
    callbacks = [lb.NonFiniteGuard(), EarlyStopping("loss", patience=9, check_on_train_epoch_end=False)]
    trainer = fit("single", model, callbacks, accumulate_grad_batches=2, val_check_interval=1)
    assert (trainer.global_step, model.validations.compute()) == (3, 6)


def test_a_loop_puts_back_the_metrics_of_its_model_and_its_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, other = torch.nn.Linear(1, 1), summing()
    model.total = summing()
    with lb.Loop(model, torch.optim.SGD(model.parameters()), [lb.NonFiniteGuard()], state={"other": other}) as loop:
        for number, factor in enumerate([1, 1, NAN, 1]):
            with loop.step():
                for metric in (model.total, other):
                    metric.update(number)
                loop.backward(model(torch.ones(1)).sum() * factor)
    assert model.total.compute() == other.compute() == 0 + 1 + 3
