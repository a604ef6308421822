"""Callbacks that are given to a second run, or that cannot work, say so at its start."""

import pytest
from torch.utils.data import DataLoader

import lightning_ballast as lb
from tests.support.regression import PlainRun, Regression
from tests.support.running import assert_close, at, fit, logged_messages, make_trainer, on_engines, saved_average


def test_a_normalizer_fits_again_for_a_new_model_and_not_for_the_same_one():
    class WithData(Regression):
        level = 0.0

        def train_dataloader(self):
            return DataLoader([{"x": self.level + offset} for offset in (-1.0, 1.0)])

    normalizer, model, other = lb.InputNormalizer({"x": {"mean": "fit"}}), WithData(), WithData()
    means = []
    with logged_messages() as messages:
        for each, level in ((model, 3.0), (model, 5.0), (other, 7.0)):
            each.level = level
            fit("single", each, [normalizer], limit_val_batches=0)
            means.append(normalizer.transform["x"].mean.item())
    assert means == [3, 3, 7]
    assert sum("last used with another model" in message for message in messages) == 1


def test_a_normalizer_that_joins_at_a_resume_says_so(tmp_path):
    fit("single", Regression()).save_checkpoint(path := tmp_path / "a.ckpt")
    with logged_messages() as messages:
        fit("single", Regression(), [lb.InputNormalizer({"x": 2}, optional="x")], max_epochs=2, ckpt_path=path)
    assert ["no state for ballast.InputNormalizer" in message for message in messages] == [True]


@on_engines("single", "ddp")
def test_an_unusable_folder_for_snapshots_fails_before_the_first_step(engine, tmp_path):
    (tmp_path / "file").touch()
    model = Regression()
    with pytest.raises(lb.StorageError, match=r"PostHocEMA cannot write to .*file/snapshots"):
        fit(engine, model, [lb.PostHocEMA(tmp_path / "file" / "snapshots")])
    assert model.trainer.global_step == 0


def test_a_second_trainer_during_fit_is_refused_and_the_first_goes_on():
    ema = lb.EMA(0.5)

    def nested(*_):
        with pytest.raises(lb.ConfigurationError, match="EMA is in use in a run that has not ended"):
            make_trainer("single", [ema]).validate(Regression(), verbose=False)

    fit("single", Regression(), [ema, at("on_train_batch_end", nested)])
    assert_close(saved_average(ema), PlainRun().train(range(8)).average)
