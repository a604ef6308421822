"""A full disk costs nothing that was written before."""

import json
import re
import resource

import lightning_ballast as lb
from tests.support.disk import disk_that_fills_up
from tests.support.faulty import NAN, FaultyRamp
from tests.support.models import Ramp, filled
from tests.support.running import (
    assert_close,
    at,
    fit,
    from_all_ranks,
    logged_messages,
    on_engines,
)


@on_engines("ddp")
def test_a_full_disk_keeps_the_earlier_incidents(engine, tmp_path):
    def run(*more):
        fit(engine, FaultyRamp(faults={1: NAN, 3: NAN}), [lb.NonFiniteGuard(), *more], default_root_dir=tmp_path)

    path = tmp_path / "ballast_incidents.jsonl"
    with disk_that_fills_up(on_rank=0, at_step=3, size=lambda: path.stat().st_size + 9) as fill:
        run(fill)
    run()
    from_all_ranks(None)
    first, cut, *later = path.read_text().splitlines()
    assert (len(cut), [json.loads(line)["step"] for line in (first, *later)]) == (9, [1, 1, 3])


@on_engines("fsdp2")
def test_a_full_disk_keeps_the_earlier_posthoc_snapshots(engine, tmp_path):
    """One rank has no room for the snapshots of steps 3 and 4."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def make_room(trainer, _):
        if trainer.global_step == 4:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    callbacks = [lb.PostHocEMA(tmp_path / "snapshots", 0.1, snapshot_every=1), at("on_train_batch_start", make_room)]
    with disk_that_fills_up(on_rank=1, at_step=2, size=lambda: 64) as fill, logged_messages() as messages:
        trainer = fit(engine, Ramp(6), [*callbacks, fill], sharded_checkpoint=True)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    (warning,) = from_all_ranks(messages)[0]
    assert re.search(r"Cannot write the average to .*step-0+3.*File too large.*The run goes on", warning)
    steps = sorted(int(file.parent.name.split("-")[2]) for file in tmp_path.glob("snapshots/*/*"))
    assert steps == [1, 1, 2, 2, 5, 5, 6, 6]
    average = 0
    for step in range(1, 7):
        average = step + (1 - 1 / step) ** 7.9372 * (average - step)
    assert_close(lb.load_averaged(tmp_path / "last.ckpt", sigma_rel=0.1)["body.w"], filled(average))
