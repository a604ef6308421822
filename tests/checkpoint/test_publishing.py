"""A kill at any moment of a save or a removal leaves the old checkpoint or the new one, on a disk and in a bucket."""

import errno
import itertools
import multiprocessing
import os
import random
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path
from time import sleep
from unittest import mock

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import SingleDeviceStrategy

import lightning_ballast as lb
from lightning_ballast.checkpoint import leftovers, publishing
from lightning_ballast.checkpoint.readers import read_checkpoint
from lightning_ballast.locations import Url, entries, files_below, locate
from lightning_ballast.testing import RankFailure
from tests.support.disk import disk_that_fills_up
from tests.support.killing import die, die_at_a_change
from tests.support.looping import Job
from tests.support.models import Ramp, filled
from tests.support.plugin import on_ranks
from tests.support.releases import needs_fsdp2
from tests.support.running import assert_close, at, fit, from_all_ranks, full_weights, on_engines, rank

SWAPS = [("nothing", "folder"), ("folder", "file"), ("file", "folder"), ("folder", "folder")]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Real checkpoints of steps 1 and 2, by their form and their step."""
    folder, model = tmp_path_factory.mktemp("samples"), torch.nn.Linear(1, 1)
    for step in (1, 2):
        fit("single", Ramp(step), [lb.StepTimer()]).save_checkpoint(folder / f"file-{step}")
        with lb.Loop(model, torch.optim.SGD(model.parameters())) as loop:
            for _ in range(step):
                with loop.step():
                    loop.backward(model(torch.ones(1)).sum())
            loop.save(folder / f"folder-{step}")
    return folder


def publish(sample, target):
    draft = publishing.Draft.begin(target, is_folder=sample.is_dir())
    pairs = [(file, draft.path / name) for name, file in files_below(sample)] or [(sample, draft.path)]
    for file, place in pairs:
        if isinstance(place, Path):
            place.parent.mkdir(parents=True, exist_ok=True)
        place.write_bytes(file.read_bytes())
    draft.publish()


def is_killed(moment, action, *args):
    """Runs it in a new process, which gets SIGKILL before its change number `moment` to a disk or a store."""

    def work():
        die_at_a_change(moment)
        action(*args)

    (process := multiprocessing.get_context("fork").Process(target=work)).start()
    process.join(60)
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def as_a_new_process():
    leftovers._PROCESS.begin()


def newest_step(folder):
    found = lb.latest_checkpoint(str(folder), verify=True)
    return found and read_checkpoint(locate(found)).contents["global_step"]


def names_in(folder):
    return sorted(entry.name for entry in entries(folder))


def check_a_killed_swap(samples, folder, old, new, moment, *, users_file=False):
    """Returns whether the save lasted until that moment."""
    target = folder / "last.ckpt"
    if old != "nothing":
        publish(samples / f"{old}-1", target)
    if users_file:
        (target / "notes.txt").write_bytes(b"mine")
    was_killed = is_killed(moment, publish, samples / f"{new}-2", target)
    assert newest_step(folder) in ({None if old == "nothing" else 1, 2} if was_killed else {2})
    as_a_new_process()
    publish(samples / f"{new}-2", target)
    assert (newest_step(folder), names_in(folder)) == (2, ["last.ckpt"])
    expected = {name for name, _ in files_below(samples / f"{new}-2")} | ({"notes.txt"} if users_file else set())
    assert {name for name, _ in files_below(target)} == expected
    return was_killed


@pytest.mark.slow(lane="alone")
@pytest.mark.parametrize(
    ("old", "new", "how"),
    [
        ("file", "file", "usual"),
        *(pytest.param(old, new, "usual", marks=pytest.mark.exhaustive) for old, new in SWAPS),
        pytest.param("folder", "file", "no exchange", marks=pytest.mark.exhaustive),
        ("folder", "folder", "no exchange"),
        *(
            pytest.param(old, "folder", "mounted", marks=pytest.mark.exhaustive)
            for old in ("nothing", "file", "folder")
        ),
        pytest.param("folder", "folder", "with a user's file", marks=pytest.mark.exhaustive),
    ],
)
def test_a_kill_at_each_moment_of_a_swap_on_a_disk(samples, tmp_path, monkeypatch, old, new, how):
    if how == "no exchange":
        monkeypatch.setattr(publishing, "exchange", lambda *_: False)
    if how == "mounted":
        monkeypatch.setattr(publishing, "_renames_folders", lambda _: False)
    for moment in itertools.count():
        options = {"users_file": how == "with a user's file"}
        if not check_a_killed_swap(samples, tmp_path / str(moment), old, new, moment, **options):
            break
    assert moment > 4


@pytest.mark.slow(lane="alone")
@pytest.mark.parametrize("every_moment", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("old", "new"), SWAPS)
def test_a_kill_in_a_swap_in_a_bucket(samples, bucket, old, new, every_moment):
    with bucket.reachable():
        for moment in itertools.count() if every_moment else [random.Random(old + new).randrange(1, 5)]:
            if not check_a_killed_swap(samples, Url(f"{bucket.url}/{moment}"), old, new, moment):
                break
    assert moment > 0


@pytest.mark.slow(lane="alone")
@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_half_removed_folder_is_no_checkpoint_and_is_cleared(samples, bucket, tmp_path, place):
    folder = tmp_path if place == "disk" else Url(bucket.url) / "run"
    with bucket.reachable():
        publish(samples / "folder-1", folder / "a.ckpt")
        assert is_killed(2, leftovers.remove_checkpoint, folder / "a.ckpt")
        assert names_in(folder) and newest_step(folder) is None
        as_a_new_process()
        publish(samples / "file-2", folder / "b.ckpt")
        assert names_in(folder) == ["b.ckpt"]


def test_the_draft_of_a_live_job_stays(samples, tmp_path):
    sleep(0.02)  # A disk's clock is coarse.
    live = publishing.Draft.begin(tmp_path / "a.ckpt", is_folder=False)
    leftovers._PROCESS.drafts.clear()  # To this process it is now another job's.
    leftovers.clear_leftovers(tmp_path)
    live.path.write_bytes((samples / "file-1").read_bytes())
    live.publish()
    assert newest_step(tmp_path) == 1


def test_a_draft_that_was_cleared_meanwhile_is_not_published(samples, tmp_path):
    publish(samples / "folder-1", tmp_path / "a.ckpt")
    draft = publishing.Draft.begin(tmp_path / "a.ckpt", is_folder=True)
    draft.discard()
    draft.path.mkdir(parents=True)
    with pytest.raises(lb.StorageError, match="another job has removed its draft"):
        draft.publish()
    assert newest_step(tmp_path) == 1


def test_all_is_durable_before_the_swap_and_the_swap_after_it(samples, tmp_path):
    target, synced = tmp_path / "a.ckpt", []
    with mock.patch("os.fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, target.exists()))):
        publish(samples / "folder-1", target)
    assert {(each.stat().st_ino, False) for each in (target, *target.rglob("*"))} <= set(synced)
    assert (tmp_path.stat().st_ino, True) in synced


def test_a_folder_of_the_users_keeps_its_files(samples, tmp_path):
    (tmp_path / "checkpoint").mkdir()
    for name in (mine := ["ballast.yaml", "meta.pt"]):
        (tmp_path / name).write_text("mine")
    for step in (1, 2):
        publish(samples / f"folder-{step}", tmp_path)
    assert names_in(tmp_path) == sorted(["checkpoint", *mine, *names_in(samples / "folder-2")])
    with pytest.raises(lb.StorageError, match=r"holds ballast\.yaml.*, which no checkpoint has"):
        publish(samples / "file-2", tmp_path)


def test_a_file_that_replaces_a_folder_leaves_the_users_files_beside_it(samples, tmp_path):
    publish(samples / "folder-1", target := tmp_path / "last.ckpt")
    (target / "notes.txt").write_text("mine")
    publish(samples / "file-2", target)
    assert target.is_file() and newest_step(tmp_path) == 2
    assert [file.read_text() for file in tmp_path.glob("last.ckpt.files-*/*")] == ["mine"]


def test_a_link_is_replaced_and_what_it_points_to_stays(samples, tmp_path):
    publish(samples / "folder-1", tmp_path / "a.ckpt")
    (tmp_path / "last.ckpt").symlink_to("a.ckpt")
    publish(samples / "folder-2", tmp_path / "last.ckpt")
    assert [read_checkpoint(tmp_path / name).contents["global_step"] for name in names_in(tmp_path)] == [1, 2]


def last_saver(folder):
    return ModelCheckpoint(folder, every_n_train_steps=1, save_last=True, save_top_k=0)


def go_on(engine, folder, steps, *others, **options):
    """Returns the step that it began at."""
    model, start = Ramp(9), from_all_ranks(lb.latest_checkpoint(folder))[0]
    options = {"max_steps": steps, "enable_checkpointing": True, "sharded_checkpoint": True} | options
    trainer = fit(
        engine, model, [lb.EMA(0.5), lb.ExactResume(0), last_saver(folder), *others], ckpt_path=start, **options
    )
    assert_close(full_weights(trainer)["body.w"], filled(steps))
    return steps - len(model.seen["train"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("first", "second"), [pytest.param("fsdp2", "ddp", marks=needs_fsdp2), ("ddp", "fsdp1"), ("fsdp1", "full fsdp1")]
)
def test_last_follows_a_change_of_engine(first, second, tmp_path):
    go_on(first, tmp_path, 1)
    options = {"sharded_checkpoint": not second.startswith("full")}
    assert [go_on(second.split()[-1], tmp_path, steps, **options) for steps in (2, 3)] == [1, 2]
    assert names_in(tmp_path) == ["last.ckpt"]


@needs_fsdp2
@on_engines("zero2", "zero3")
def test_no_file_of_another_engine_stays(engine, tmp_path):
    assert [go_on(each, tmp_path, steps) for steps, each in enumerate([engine, "fsdp2", engine], 1)] == [0, 1, 2]
    inside = [name for name in names_in(tmp_path / "last.ckpt") if not name.endswith(".py")]
    assert inside == ["ballast.EMA", "checkpoint", "latest"]
    assert (go_on("ddp", tmp_path, 4), names_in(tmp_path)) == (3, ["last.ckpt"])


@contextmanager
def a_mounted_bucket(*, renames_files):
    """It has neither hard links nor a way to rename a folder."""
    rename = os.replace

    def rename_if_it_can(source, target):
        if Path(source).is_dir() or not renames_files:
            raise OSError(errno.ENOSYS, "Function not implemented")
        rename(source, target)

    with (
        mock.patch.multiple(os, rename=rename_if_it_can, replace=rename_if_it_can),
        mock.patch.multiple(Path, rename=rename_if_it_can, replace=rename_if_it_can),
        mock.patch.object(os, "link", side_effect=OSError),
        mock.patch.object(publishing, "exchange", return_value=False),
    ):
        yield


@on_engines("single", "fsdp2", "zero2")
def test_a_job_saves_and_removes_in_a_mounted_bucket(engine, tmp_path):
    with a_mounted_bucket(renames_files=engine != "single"):
        go_on(
            engine, tmp_path, 3, ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, monitor="step", mode="max")
        )
    assert (names_in(tmp_path), newest_step(tmp_path)) == (["last.ckpt", "step=3.ckpt"], 3)


def test_a_users_strategy_removes_in_its_own_way(tmp_path):
    class Archiving(SingleDeviceStrategy):
        def remove_checkpoint(self, filepath):
            Path(filepath).rename(f"{filepath}.old")

    callbacks = [lb.StepTimer(), ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1)]
    Trainer(strategy=Archiving(), accelerator="cpu", callbacks=callbacks, max_epochs=1, logger=False).fit(Ramp(2))
    assert names_in(tmp_path) == ["step=1.ckpt.old", "step=2.ckpt"]


def test_a_loop_and_a_trainer_take_turns_at_one_path(tmp_path):
    for steps in (1, 3):
        fit("single", Ramp(steps), [lb.StepTimer()]).save_checkpoint(tmp_path / "last.ckpt")
        assert newest_step(tmp_path) == steps
        with (job := Job("single", [])).loop as loop:
            job.train(steps + 1)
            loop.save(tmp_path / "last.ckpt")
        assert (newest_step(tmp_path), names_in(tmp_path)) == (steps + 1, ["last.ckpt"])


def die_in_the_second_save(engine, bucket, folder, moment, victim):
    def arm(trainer, _):
        if (trainer.global_step, rank()) == (1, victim):
            die_at_a_change(moment)

    with bucket.reachable():
        go_on(engine, folder, 2, at("on_train_batch_start", arm))
    if rank() == victim:
        die()
    from_all_ranks(None)


def restart(engine, bucket, folder):
    with bucket.reachable():
        return go_on(engine, folder, 3), names_in(locate(folder))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "place", "seed"),
    [
        ("zero3", "disk", 0),
        ("fsdp2", "bucket", 0),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in itertools.product(["ddp", "fsdp1", "zero2"], ["disk", "bucket"], [1, 2])
        ),
    ],
)
def test_a_job_that_is_killed_at_a_seeded_moment_of_its_only_checkpoints_save_goes_on(
    engine, place, seed, bucket, tmp_path
):
    folder, choose = f"{tmp_path if place == 'disk' else bucket.url}/run", random.Random(f"{engine}{place}{seed}")
    with pytest.raises(RankFailure, match="died with exit code -9"):
        on_ranks(2, die_in_the_second_save, engine, bucket, folder, choose.randrange(6 if engine == "ddp" else 24), 0)
    start, names = on_ranks(2, restart, engine, bucket, folder)[0]
    assert start in (1, 2) and names == ["last.ckpt"]


@pytest.mark.parametrize("plugins", [lambda: [], lambda: [AsyncCheckpointIO()]])
def test_a_local_file_does_not_go_through_tmpdir(plugins, tmp_path):
    with mock.patch.object(tempfile, "mkstemp", side_effect=AssertionError):
        assert [go_on("single", tmp_path, steps, plugins=plugins()) for steps in (1, 2)] == [0, 1]


@on_engines("single", "ddp")
def test_a_full_disk_is_an_error_on_all_ranks_and_costs_no_checkpoint(engine, tmp_path):
    refused = pytest.raises(lb.StorageError, match=r"Cannot save .*last\.ckpt: File too large")
    with disk_that_fills_up(on_rank=0, at_step=1, size=lambda: 500) as filling, refused:
        go_on(engine, tmp_path, 2, filling)
    assert (newest_step(tmp_path), names_in(tmp_path)) == (1, ["last.ckpt"])


def test_an_old_checkpoint_stays_until_a_background_plugin_has_written_the_new(tmp_path):
    present = []

    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            sleep(0.1)
            present.append(names_in(tmp_path))
            super().save_checkpoint(*args, **kwargs)

    callbacks = [lb.StepTimer(), ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1)]
    fit("single", Ramp(3), callbacks, enable_checkpointing=True, plugins=[AsyncCheckpointIO(Slow())])
    assert [*present, names_in(tmp_path)] == [[], ["step=1.ckpt"], ["step=2.ckpt"], ["step=3.ckpt"]]


def test_a_users_plugin_gets_the_real_path_also_where_a_folder_lay(samples, tmp_path):
    class Own(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            super().save_checkpoint(*args, **kwargs)

    publish(samples / "folder-1", tmp_path / "last.ckpt")
    fit("single", Ramp(3), [lb.StepTimer()], plugins=[Own()]).save_checkpoint(tmp_path / "last.ckpt")
    assert (tmp_path / "last.ckpt").is_file() and newest_step(tmp_path) == 3


def save_with_a_disk_a_rank(tmp_path):
    (disk := tmp_path / f"disk-{rank()}").mkdir()
    before = Path.cwd()
    os.chdir(disk)
    try:
        fit("fsdp2", Ramp(1), [lb.EMA()], sharded_checkpoint=True).save_checkpoint("/proc/self/cwd/a.ckpt")
    finally:
        os.chdir(before)
    return names_in(disk), names_in(disk / "a.ckpt")


@needs_fsdp2
@pytest.mark.slow
def test_ranks_that_share_no_disk_each_publish_their_part(tmp_path):
    first, second = on_ranks(2, save_with_a_disk_a_rank, tmp_path)
    assert first == (["a.ckpt"], [".metadata", "__0_0.distcp", "ballast.EMA", "meta.pt"])
    assert second == (["a.ckpt"], ["__1_0.distcp", "ballast.EMA"])
