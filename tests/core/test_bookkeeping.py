"""A record that cannot be written costs one warning, and never the run."""

import torch

import lightning_ballast as lb
from tests.support.faulty import NAN, FaultyRamp
from tests.support.models import filled
from tests.support.running import Metrics, assert_close, fit, full_weights, logged_messages, on_engines, rank


class Offline(Metrics):
    def log_metrics(self, metrics, step=None):
        if rank() == 0 and any(name.startswith("incidents/") for name in metrics):
            raise ConnectionResetError("The tracking server is down")


@on_engines("single", "ddp")
def test_a_run_outlives_its_incident_file_its_curves_and_its_logger(engine, tmp_path):
    for name in ("ballast_incidents.jsonl", "ballast_curves.jsonl"):
        (tmp_path / name).mkdir(exist_ok=True)
    model = FaultyRamp(6, faults={1: NAN, 3: NAN})
    with logged_messages() as messages:
        trainer = fit(engine, model, [lb.NonFiniteGuard()], default_root_dir=tmp_path, logger=Offline())
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)
    for cause in ("ballast_incidents.jsonl", "ballast_curves.jsonl", "The tracking server is down"):
        assert sum(cause in message for message in messages) == (rank() == 0)


def test_recordings_that_cannot_be_written_give_one_warning(tmp_path):
    (tmp_path / "ballast_recordings").touch()
    callbacks = [lb.NonFiniteGuard(), lb.BlackBox()]
    with logged_messages() as messages:
        fit("single", FaultyRamp(faults={1: NAN, 3: NAN}), callbacks, default_root_dir=tmp_path)
    assert sum("will lack their recording" in message for message in messages) == 1


def test_a_hyperparameter_that_contains_itself_is_saved(tmp_path):
    trainer, circle = fit("single", model := FaultyRamp(), [lb.StepTimer()]), []
    circle.append(circle)
    model.hparams["circle"] = circle
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    saved = torch.load(tmp_path / "a.ckpt", weights_only=False)["hyper_parameters"]["circle"]
    assert saved[0] is saved
