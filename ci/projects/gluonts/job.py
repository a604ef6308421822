"""GluonTS trains DeepAR on one endless stream of random windows, of which each epoch takes the next few batches."""

import lightning
import numpy as np
import pandas as pd
import torch
from gluonts.dataset.pandas import PandasDataset
from gluonts.model.predictor import Predictor
from gluonts.torch import DeepAREstimator

SERIES, LENGTH, HORIZON = 6, 100, 4


def train(callbacks, folder, ranks):
    lightning.seed_everything(0)
    hours = pd.period_range("2020", periods=LENGTH, freq="h")
    values = np.sin(np.arange(LENGTH) / 4) + np.random.normal(5, 0.2, (SERIES, LENGTH))
    tables = [pd.DataFrame({"target": each.astype(np.float32)}, hours) for each in values]
    training, validation = PandasDataset([each[:-HORIZON] for each in tables]), PandasDataset(tables)
    estimator = DeepAREstimator(
        freq="h",
        prediction_length=HORIZON,
        hidden_size=8,
        lags_seq=[1, 2, 24],
        batch_size=8,
        num_batches_per_epoch=8,
        trainer_kwargs={"max_epochs": 3, "accelerator": "cpu", "callbacks": list(callbacks)},
    )
    return estimator, estimator.train_model(training, validation), validation


def samples(batch):
    return batch["past_target"]


def scores(trained, folder):
    estimator, output, validation = trained
    (path := folder / "model").mkdir()
    output.predictor.serialize(path)
    loaded = Predictor.deserialize(path).network.eval()
    (batch,) = estimator.create_validation_data_loader(output.transformation.apply(validation), loaded)
    with torch.no_grad():
        return output.trainer.checkpoint_callback.best_model_score, loaded.validation_step(batch, 0)
