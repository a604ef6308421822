"""Checkpoints, snapshots and incidents in a bucket of moto's S3 server."""

import io
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO

import lightning_ballast as lb
from lightning_ballast.cli import main
from tests.support import plain
from tests.support.faulty import NAN, FaultyRamp
from tests.support.leaving_out import usually
from tests.support.looping import Job
from tests.support.models import Net, Ramp, Vector
from tests.support.plugin import on_ranks
from tests.support.releases import obstacle_to
from tests.support.running import (
    assert_close,
    at,
    fit,
    from_all_ranks,
    full_weights,
    leftovers,
    logged_messages,
    on_engines,
    rank,
)
from tests.support.signalling import signalling

FORMS = [(engine, True) for engine in ("single", "ddp", "fsdp1", "fsdp2", "tp", "zero2", "zero3")]
FORMS += [("fsdp1", False), ("fsdp2", False)]


def restart(engine, url, steps, *others, **options):
    saver = ModelCheckpoint(url, "{step}", every_n_train_steps=2, monitor="step", mode="max", save_top_k=1)
    model, start = Net(4), lb.latest_checkpoint(url)
    options |= {"max_steps": steps, "enable_checkpointing": True, "ckpt_path": start}
    return model, fit(engine, model, [lb.EMA(0.5), saver, *others], **options), start


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "sharded"), usually(FORMS, ("single", True), ("fsdp2", True), ("zero3", True), ("fsdp1", False))
)
def test_a_job_restarts_itself_from_a_bucket(engine, sharded, bucket):
    url, expected = f"{bucket.url}/run", plain.train(4)
    with bucket.reachable() as store:
        assert restart(engine, url, 2, sharded_checkpoint=sharded)[2] is None
        from_all_ranks(None)
        model, trainer, start = restart(engine, url, 4, sharded_checkpoint=sharded)
        assert set(from_all_ranks(start)) == {f"{url}/step=2.ckpt"}
        assert_close(model.seen["validate"][-1], expected.output(averaged=True))
        assert_close(full_weights(trainer), {name: each.data for name, each in expected.model.named_parameters()})
        assert not leftovers(trainer) and not Path("s3:").exists()
        if rank() == 0:
            assert [name.rpartition("/")[2] for name in store.ls(url, refresh=True)] == ["step=4.ckpt"]
            stored = lb.load_averaged(f"{url}/step=4.ckpt")
            assert_close({name: stored[name] for name in expected.average}, expected.average)


@on_engines(*usually(["ddp", "fsdp2"], "ddp"))
def test_a_preempted_job_saves_to_a_bucket(engine, bucket):
    url, expected = f"{bucket.url}/run", plain.train(4)
    with bucket.reachable():
        with pytest.raises(lb.StorageError, match="'misspelled' does not exist"):
            restart(engine, url, 4, lb.Preemption("s3://misspelled/run"))
        with pytest.raises(lb.Preempted):
            stopping = [lb.Preemption(url), lb.ExactResume(0), signalling("on_after_backward", 2)]
            restart(engine, url, 4, *stopping, sharded_checkpoint=True)
        model, _, start = restart(engine, url, 4, lb.ExactResume(0), sharded_checkpoint=True)
    assert start == f"{url}/preempted-step=3.ckpt"
    assert_close(model.seen["validate"][-1], expected.output(averaged=True))


def run_exactly(bucket, engine, steps):
    with bucket.reachable():
        return restart(engine, f"{bucket.url}/run", steps, lb.ExactResume(0), sharded_checkpoint=True)[0].seen


MOVES = [("zero2", "fsdp2"), ("fsdp2", "ddp"), ("ddp", "zero3"), ("zero3", "zero3")]


@pytest.mark.parametrize(("first", "second"), [move for move in MOVES if not any(map(obstacle_to, move))])
def test_exact_resume_takes_any_engines_checkpoint_from_a_bucket(first, second, bucket):
    on_ranks(2, run_exactly, bucket, first, 2)
    seen = on_ranks(2, run_exactly, bucket, second, 4)[0]
    assert_close(seen["validate"][-1], plain.train(4).output(averaged=True))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "file", "how"),
    [
        ("ddp", "new.ckpt", "refused"),
        ("ddp", "new.ckpt", "gone"),
        ("fsdp2", "__1_0.distcp", "refused"),
        ("zero2", "rank-00001.safetensors", "gone"),
    ],
)
def test_a_failed_upload_is_an_error_on_all_ranks_and_never_the_latest(engine, file, how, bucket):
    with bucket.reachable():
        fit(engine, Ramp(1), [lb.EMA()], sharded_checkpoint=True).save_checkpoint(f"{bucket.url}/old.ckpt")
        trainer = fit(engine, Ramp(2), [lb.EMA()], sharded_checkpoint=True)
        if rank() == 0:
            bucket.fail("PUT", file, how=how)
        with pytest.raises(lb.StorageError, match=r"Cannot write s3://.*new\.ckpt"):
            trainer.save_checkpoint(f"{bucket.url}/new.ckpt")
        if how == "gone":
            with pytest.raises(lb.StorageError, match="Check that the store is up"):
                lb.latest_checkpoint(bucket.url)
        from_all_ranks(None)
        bucket.recover()
        assert lb.latest_checkpoint(bucket.url) == f"{bucket.url}/old.ckpt"
        from_all_ranks(None)
        trainer.save_checkpoint(f"{bucket.url}/new.ckpt")
        assert lb.latest_checkpoint(bucket.url) == f"{bucket.url}/new.ckpt"


@on_engines("fsdp2")
def test_a_failed_upload_over_a_folder_leaves_it_as_it_was(engine, bucket):
    with bucket.reachable() as store:
        fit(engine, Ramp(1), [lb.StepTimer()], sharded_checkpoint=True).save_checkpoint(url := f"{bucket.url}/a.ckpt")
        trainer = fit(engine, Ramp(2), [lb.StepTimer()], sharded_checkpoint=True)
        bucket.fail("PUT", "__1_0.distcp", how="refused")
        with pytest.raises(lb.StorageError):
            trainer.save_checkpoint(url)
        from_all_ranks(None)
        assert lb.latest_checkpoint(bucket.url, verify=True) == url
        assert len(store.ls(bucket.url, refresh=True)) == 1


class Wide(Ramp):
    def __init__(self, batches=2):
        super().__init__(batches)
        self.wide = Vector(500_000, 1.0)

    def forward(self):
        return super().forward() + 0 * self.wide(self.one()).sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


@on_engines("fsdp1", "fsdp2", "zero3")
def test_the_ranks_together_read_a_folder_once(engine, bucket):
    with bucket.reachable() as store:
        fit(engine, Wide(), [lb.EMA()], sharded_checkpoint=True).save_checkpoint(url := f"{bucket.url}/a.ckpt")
        if rank() == 0:
            bucket.served()
        fit(engine, Wide(3), [lb.EMA()], sharded_checkpoint=True, ckpt_path=url)
        if rank() == 0:
            assert 0.9 < sum(size for _, _, size in bucket.served()) / store.du(url) < 1.35


@on_engines("fsdp2", "zero3")
def test_damage_in_a_bucket_stops_every_rank(engine, bucket):
    with bucket.reachable() as store:
        fit(engine, Wide(), [lb.EMA()], sharded_checkpoint=True).save_checkpoint(url := f"{bucket.url}/a.ckpt")
        if rank() == 0:
            file = next(name for name in store.find(url) if "__1_0" in name or "rank_1_mp_rank_00_optim" in name)
            data = bytearray(store.cat(file))
            data[len(data) // 2] ^= 1
            store.pipe(file, bytes(data))
        with pytest.raises(lb.CheckpointError, match=r"s3://.*it is damaged"):
            fit(engine, Wide(3), [lb.EMA()], sharded_checkpoint=True, ckpt_path=url)


def test_one_file_is_read_in_the_ranges_that_are_needed(bucket, capsys):
    with bucket.reachable() as store:
        fit("single", Wide(), [ema := lb.EMA(0.5)]).save_checkpoint(url := f"{bucket.url}/a.ckpt")
        size = store.du(url)
        bucket.served()
        assert (lb.latest_checkpoint(bucket.url), main(["inspect", url])) == (url, 0)
        assert sum(size for _, _, size in bucket.served()) < 0.1 * size
        out = f"{bucket.url}/out/model.safetensors"
        assert main(["export", url, out]) == 0
        assert sum(size for _, _, size in bucket.served()) < 0.35 * size  # The average is a quarter of it.
        assert_close(safetensors.torch.load(store.cat(out)), ema.state_dict()["average"]["tensors"], 0)
        assert main(["export", url, out]) == 1
        assert main(["inspect", url, "--verify"]) == 0
    assert "All checksums match" in capsys.readouterr().out


def checkpoint_of(step):
    contents = {"pytorch-lightning_version": "2.6.0", "global_step": step, "callbacks": {}, "loops": {}}
    torch.save(contents, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("name", ["epoch=0-step={}.ckpt", "epoch={}-loss_step=0.5.ckpt"])
def test_the_requests_of_the_search_do_not_grow_with_older_checkpoints(name, bucket):
    counts = []
    with bucket.reachable() as store:
        for folder, older in (("few", 3), ("many", 30)):
            url = f"{bucket.url}/{folder}"
            files = {f"{url}/{name.format(step)}": checkpoint_of(step) for step in range(100, 99 - older, -1)}
            store.pipe(files | {f"{url}/best.ckpt": checkpoint_of(99), f"{url}/{name.format(101)}": b"PK"})
            bucket.served()
            with logged_messages() as messages:
                assert lb.latest_checkpoint(url) == f"{url}/{name.format(100)}"
            counts.append(len(bucket.served()))
            assert len(messages) == 1
    assert counts[0] == counts[1]


def test_names_that_tell_no_order_still_give_the_highest_step(bucket):
    with bucket.reachable() as store:
        for step, name in enumerate(["loss=0.9", "loss=0.2", "last", "loss=0.5"]):
            store.pipe(f"{bucket.url}/v0/{name}.ckpt", checkpoint_of(step))
        assert lb.latest_checkpoint(f"{bucket.url}/") == f"{bucket.url}/v0/loss=0.5.ckpt"


def test_a_store_that_cannot_be_used_is_an_error_and_no_fresh_start(bucket):
    with bucket.reachable() as store:
        with pytest.raises(lb.StorageError, match="'misspelled' does not exist"):
            lb.latest_checkpoint("s3://misspelled/run")
        with pytest.raises(lb.ConfigurationError, match="Give the URL as a string"):
            lb.latest_checkpoint(Path(bucket.url))
        with pytest.raises(lb.ConfigurationError, match="fsspec cannot open nothing://run"):
            lb.latest_checkpoint("nothing://run")
        with pytest.raises(lb.StorageError, match="'misspelled' does not exist"):
            fit("single", Ramp(), [lb.PostHocEMA("s3://misspelled/posthoc")])
        store.pipe(f"{bucket.url}/a.ckpt", checkpoint_of(1))
        for method in ("HEAD", "GET"):
            bucket.fail(method, "a.ckpt", how="refused")
            with pytest.raises(lb.StorageError, match=r"a\.ckpt"):
                lb.latest_checkpoint(bucket.url)


@on_engines("fsdp2")
def test_snapshots_in_a_bucket_rebuild_what_local_ones_do(engine, bucket, tmp_path):
    def rebuilt(folder):
        for steps, start in ((3, None), (5, f"{folder}/step=2.ckpt")):  # Each run has a snapshot of step 3.
            saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_top_k=-1)
            callbacks = [lb.PostHocEMA(f"{folder}/posthoc", snapshot_every=1), saver]
            fit(engine, Net(steps), callbacks, sharded_checkpoint=True, enable_checkpointing=True, ckpt_path=start)
        return lb.load_averaged(f"{folder}/step=4.ckpt", sigma_rel=0.075)

    with bucket.reachable() as store:
        assert_close(rebuilt(bucket.url), rebuilt(tmp_path), 0)
        store.invalidate_cache()
        assert len(store.find(f"{bucket.url}/posthoc")) == (3 + 3) * 2 * 2


def test_no_incident_is_lost(bucket):
    with bucket.reachable() as store:
        for _ in range(2):
            fit("single", FaultyRamp(4, faults={1: NAN, 2: NAN}), [lb.NonFiniteGuard()], default_root_dir=bucket.url)
        files = sorted(store.find(f"{bucket.url}/ballast_incidents"))
        assert [json.loads(store.cat(file))["count"] for file in files] == [1, 2, 1, 2]


@on_engines("fsdp2")
def test_a_loop_saves_to_a_bucket_and_goes_on(engine, bucket):
    with bucket.reachable() as store:
        for steps in (2, 4):
            job = Job(engine, [ema := lb.EMA(0.5)])
            with job.loop as loop:
                loop.load(lb.latest_checkpoint(bucket.url))
                job.train(steps)
                loop.save(f"{bucket.url}/last.ckpt")
        assert (loop.global_step, ema.num_updates) == (4, 4)
        expected, stored = plain.train(4).average, lb.load_averaged(f"{bucket.url}/last.ckpt")
        assert_close({name: stored[name] for name in expected}, expected)
        from_all_ranks(None)
        assert len(store.ls(f"{bucket.url}/last.ckpt", refresh=True)) == 4  # Nothing of the first save is left.


def test_a_plugin_that_saves_in_the_background_gets_the_url(bucket):
    with bucket.reachable():
        for steps in (2, 4):
            model, _, start = restart("single", bucket.url, steps, plugins=[AsyncCheckpointIO()])
        assert start == f"{bucket.url}/step=2.ckpt"
        assert_close(model.seen["validate"][-1], plain.train(4).output(averaged=True))


@on_engines("fsdp2")
def test_a_store_with_real_folders_works_too(engine, tmp_path):
    url, model = f"file://{tmp_path}/run", Net(4)
    saver = at("on_train_batch_end", lambda trainer, _: trainer.save_checkpoint(f"{url}/last.ckpt"))
    fit(engine, Net(4), [lb.EMA(0.5), saver], sharded_checkpoint=True, max_steps=2)
    fit(engine, model, [lb.EMA(0.5)], sharded_checkpoint=True, ckpt_path=lb.latest_checkpoint(url))
    assert lb.latest_checkpoint(url) == f"{url}/last.ckpt" and not Path("file:").exists()
    assert_close(model.seen["validate"][-1], plain.train(4).output(averaged=True))


class Hidden:
    """An object of the user's that reads its tensor as it is unpickled."""

    def __init__(self, values):
        self.values = values

    def __setstate__(self, state):
        self.values = state["values"].clone()


def test_no_tensor_of_a_file_in_a_bucket_is_left_unread(bucket):
    sparse, shared = torch.eye(3).to_sparse(), torch.arange(1.0, 5.0)
    extra = {"sparse": sparse, "view": shared[1:3], "list": [shared], "object": Hidden(shared + 1)}
    writer = Callback()
    writer.on_save_checkpoint = lambda _, __, checkpoint: checkpoint["state_dict"].update(extra)
    with bucket.reachable(), torch.serialization.safe_globals([Hidden]):
        fit("single", Ramp(), [lb.EMA(0.5), writer]).save_checkpoint(url := f"{bucket.url}/a.ckpt")
        weights = lb.load_averaged(url)
    assert_close([weights["sparse"], weights["view"], *weights["list"]], [sparse, shared[1:3], shared], 0)
    assert_close(weights["object"].values, shared + 1, 0)
