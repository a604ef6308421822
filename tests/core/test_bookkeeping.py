"""A record that cannot be written costs one warning, and never the run."""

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
