import re
import shutil
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ballast as lb
from lightning_ballast.checkpoint import shard_files
from lightning_ballast.cli import main
from tests.support.faulty import SPIKE, FaultyRamp
from tests.support.models import Net, Ramp, filled
from tests.support.running import assert_close, at, fit, from_all_ranks, full_weights, logged_messages, on_engines


def power_average(history, sigma_rel):
    """Of the weights after each step, in a plain loop."""
    gamma = np.roots([1, 7, 16 - sigma_rel**-2, 12 - sigma_rel**-2]).real.max()
    average = 0
    for step, weights in enumerate(history, 1):
        average = average + (1 - (1 - 1 / step) ** (gamma + 1)) * (weights - average)
    return average


def steps_in(folder):
    from_all_ranks(None)
    return sorted({int(path.name.split("-")[2]) for path in folder.iterdir() if any(path.iterdir())})


def test_a_rebuilt_width_matches_one_that_was_tracked(tmp_path):
    history, name = [], "net.blocks.0.up.weight"
    callbacks = [
        lb.PostHocEMA(tmp_path / "snapshots", snapshot_every=10),
        lb.EMA(lb.rules.PowerDecay(0.15), name="wide", evaluate=False),
        lb.EMA(lb.rules.PowerDecay(0.075)),
        lb.LayerFreezer({"net.blocks.1": 25}),
        at("on_train_batch_end", lambda trainer, _: history.append(full_weights(trainer)[name])),
    ]
    fit("single", Net(205), callbacks).save_checkpoint(path := tmp_path / "last.ckpt")
    for width, tracked in ((0.075, lb.load_averaged(path)), (0.15, lb.load_averaged(path, name="wide"))):
        assert_close(tracked[name], power_average(history, width))
        rebuilt, nearest = (lb.load_averaged(path, sigma_rel=sigma_rel) for sigma_rel in (width, 0.1))
        for key in (name, "net.blocks.1.up.weight"):
            assert (rebuilt[key] - tracked[key]).norm() < 0.02 * (nearest[key] - tracked[key]).norm()
    assert main(["export", str(path), str(tmp_path / "out.safetensors"), "--sigma-rel", "0.15"]) == 0
    assert_close(safetensors.torch.load_file(tmp_path / "out.safetensors"), rebuilt, 0)
    assert main(["inspect", str(path)]) == 0


@on_engines()
def test_snapshots_of_undone_steps_are_dropped(engine, tmp_path):
    folder, seen = tmp_path / "snapshots", []

    def run(*more, **options):
        rollback = lb.SpikeRollback(10, snapshot_every=4, confirm_steps=0, outliers=None)
        look = at("on_train_batch_start", lambda *_: seen.append(steps_in(folder) if folder.exists() else []))
        callbacks = [lb.PostHocEMA(folder, snapshot_every=2), rollback, look, *more]
        trainer = fit(engine, FaultyRamp(11, faults={7: SPIKE}), callbacks, sharded_checkpoint=True, **options)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return lb.load_averaged(tmp_path / "last.ckpt", sigma_rel=0.075)["body.w"]

    first = run(ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1), enable_checkpointing=True)
    assert (seen[7], seen[8], steps_in(folder)) == ([2, 4, 6], [2, 4], [2, 4, 6])
    assert_close(first, filled(power_average(range(1, 8), 0.075)), 0.02)
    seen.clear()
    assert_close(run(ckpt_path=tmp_path / "step=4.ckpt"), first, 0)
    assert seen[0] == [2, 4, 6]  # A resume removes nothing.


@on_engines("single", "fsdp2")
def test_branches_and_rollbacks_leave_every_checkpoint_its_snapshots(engine, tmp_path):
    at_the_time = {}

    def run(name, faults, **options):
        def save(trainer, _):
            if trainer.global_step > 3:
                trainer.save_checkpoint(path := tmp_path / f"{name}-{trainer.global_step}.ckpt")
                from_all_ranks(None)
                at_the_time[path] = lb.load_averaged(path, sigma_rel=0.07)

        rollback = lb.SpikeRollback(10, snapshot_every=4, confirm_steps=0, outliers=None)
        callbacks = [lb.PostHocEMA(tmp_path / "snapshots", snapshot_every=1), rollback, at("on_train_batch_end", save)]
        fit(engine, FaultyRamp(10, faults=faults), callbacks, sharded_checkpoint=True, **options)

    run("first", {7: SPIKE})
    run("branch", {}, ckpt_path=tmp_path / "first-4.ckpt")
    assert len(at_the_time) == 13
    with logged_messages() as messages:
        assert_close({path: lb.load_averaged(path, sigma_rel=0.07) for path in at_the_time}, at_the_time, 0)
    assert messages == []


def test_a_run_that_changes_its_folder_finds_the_earlier_snapshots(tmp_path):
    def run(folder, steps, start=None):
        callbacks = [lb.PostHocEMA(tmp_path / folder, snapshot_every=1), lb.ExactResume(0)]
        trainer = fit("single", Ramp(9), callbacks, max_steps=steps, ckpt_path=start)
        trainer.save_checkpoint(path := tmp_path / f"{folder}.ckpt")
        return path

    expected = lb.load_averaged(run("whole", 9), sigma_rel=0.12)
    with logged_messages() as messages:
        assert_close(lb.load_averaged(run("c", 9, run("b", 6, run("a", 3))), sigma_rel=0.12), expected, 0)
    assert not any("snapshots" in message for message in messages)


@on_engines("single", "ddp")
def test_a_snapshot_that_fails_in_any_way_is_left_out(engine, tmp_path):
    write = shard_files.write

    def fail_on_the_last_rank(average, root, described):
        is_due = re.search(r"step-0+[46]-width-0.1-", described["files"]["folder"])
        if is_due and average.group.rank == average.group.size - 1:
            raise MemoryError
        write(average, root, described)

    with mock.patch.object(shard_files, "write", fail_on_the_last_rank), logged_messages() as messages:
        trainer = fit(engine, Ramp(40), [lb.PostHocEMA(tmp_path / "snapshots", snapshot_every=2)])
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert ["MemoryError" in message for message in from_all_ranks(messages)[0]] == [True]
    assert steps_in(tmp_path / "snapshots") == [2, *range(8, 41, 2)]
    rebuilt = lb.load_averaged(tmp_path / "last.ckpt", sigma_rel=0.13)["body.w"]
    assert_close(rebuilt, filled(power_average(range(1, 41), 0.13)), 0.02)


def test_snapshots_that_have_moved_or_are_cut_short(tmp_path):
    fit("single", Ramp(7), [lb.PostHocEMA(tmp_path / "old", snapshot_every=2)]).save_checkpoint(
        path := tmp_path / "a.ckpt"
    )
    expected = lb.load_averaged(path, sigma_rel=0.075)
    shutil.move(tmp_path / "old", tmp_path / "new")
    with pytest.raises(lb.CheckpointError, match=r"None of the 6 snapshots.*name it with `snapshots`"):
        lb.load_averaged(path, sigma_rel=0.075)
    assert_close(lb.load_averaged(path, sigma_rel=0.075, snapshots=tmp_path / "new"), expected, 0)
    min((tmp_path / "new").rglob("*.safetensors")).write_bytes(b"cut")
    with logged_messages() as messages:
        assert_close(lb.load_averaged(path, sigma_rel=0.075, snapshots=tmp_path / "new"), expected, 1e-3)
    assert "1 of 6 snapshots" in messages[0]
    for file in (tmp_path / "new").glob("*-step-000000006-*/*"):
        file.unlink()
    with pytest.raises(lb.CheckpointError, match=r"cannot give the width 0.15: .* 3 of 6 snapshots are not whole"):
        lb.load_averaged(path, sigma_rel=0.15, snapshots=tmp_path / "new")
    with pytest.raises(lb.ConfigurationError, match=r"at most 0.2887; got 0.5"):
        lb.load_averaged(path, sigma_rel=0.5)
    with pytest.raises(lb.CheckpointError, match=r"tracked `sigma_rels=\[0.05, 0.1\]`"):
        fit("single", Ramp(), [lb.PostHocEMA(tmp_path, [0.2])], ckpt_path=path)


@on_engines("single", "ddp", "zero3")
def test_of_several_averages_one_evaluates(engine):
    model, other = Ramp(), lb.EMA(0, name="live", evaluate=False)
    fit(engine, model, [other, lb.EMA(0.5), lb.EMA(0.9, name="slow", evaluate=False)])
    assert_close(model.seen["validate"], [filled(3.0625)], 0)
    assert other.num_updates == 4
    with pytest.raises(lb.ConfigurationError, match="Give all but one `evaluate=False`"):
        fit(engine, Ramp(), [lb.EMA(), lb.EMA(name="second")])


def test_the_profiles_of_a_long_run_do_not_overflow():
    from lightning_ballast.rules.decay import exponent, mixture

    profiles = [(step, exponent(width)) for step in range(10**5, 10**7 + 1, 10**5) for width in (0.05, 0.1)]
    assert_close(torch.tensor(mixture(profiles, profiles[-1])), torch.eye(200)[-1], 1e-4)


def test_a_width_that_the_snapshots_cannot_give_is_refused(tmp_path):
    fit("single", Ramp(20), [lb.PostHocEMA(tmp_path)]).save_checkpoint(path := tmp_path / "last.ckpt")
    with pytest.raises(lb.CheckpointError, match=r"cannot give the width 0\.25") as refusal:
        lb.load_averaged(path, sigma_rel=0.25)
    offered = float(re.search(r"do give is (0\.\d+)", str(refusal.value))[1])
    assert offered > 0.1
    assert_close(lb.load_averaged(path, sigma_rel=offered)["body.w"], filled(power_average(range(1, 21), offered)), 0.2)
    command = ["export", str(path), str(tmp_path / "out.ckpt"), "--sigma-rel", "0.25"]
    assert (main(command), (tmp_path / "out.ckpt").exists(), main([*command, "--max-misfit", "9"])) == (1, False, 0)


@on_engines("single", "fsdp2")
def test_a_late_thaw_is_rebuilt_as_well_as_the_rest(engine, tmp_path):
    def thaw(trainer, module):
        module.net.blocks[0].requires_grad_(trainer.global_step >= 50)

    widths = lb.PostHocEMA(tmp_path, snapshot_every=2), lb.EMA(lb.rules.PowerDecay(0.2))
    by_hand = at("on_train_start", thaw), at("on_train_batch_start", thaw)
    trainer = fit(engine, Net(60), [*widths, lb.LayerFreezer({"net.blocks.1": 50}), *by_hand])
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    rebuilt, tracked, live = lb.load_averaged(path, sigma_rel=0.2), lb.load_averaged(path), full_weights(trainer)
    for name in ("net.blocks.0.up.weight", "net.blocks.1.up.weight"):
        assert (rebuilt[name] - tracked[name]).norm() < 0.01 * (live[name] - tracked[name]).norm()
    from_all_ranks(None)
    for file in tmp_path.glob("*-initial-*/*"):
        file.unlink(missing_ok=True)
    with pytest.raises(lb.CheckpointError, match="began to train late cannot give"):
        lb.load_averaged(path, sigma_rel=0.2)


@on_engines("single", "ddp")
def test_a_rebuild_forgets_what_a_tensor_was_before_the_user_edited_it(engine, tmp_path):
    def run(model, **options):
        model.register_buffer("running_shift", filled(1))
        fit(engine, model, [lb.PostHocEMA(tmp_path, snapshot_every=2)], **options).save_checkpoint(tmp_path / "a.ckpt")
        from_all_ranks(None)
        return tmp_path / "a.ckpt"

    edited = Ramp(20)
    edited.on_load_checkpoint = lambda checkpoint: [each.fill_(-50) for each in checkpoint["state_dict"].values()]
    rebuilt = lb.load_averaged(run(edited, max_epochs=2, ckpt_path=run(Ramp(20))), sigma_rel=0.2)
    expected = power_average([-50] * 20 + list(range(-49, -29)), 0.2)
    assert_close((rebuilt["body.w"], rebuilt["running_shift"]), (filled(expected), filled(-50)), 0.05)


def test_with_no_ema_a_width_must_be_given(tmp_path):
    fit("single", Ramp(), [lb.PostHocEMA(tmp_path)]).save_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(lb.CheckpointError, match="Give a width as `sigma_rel`"):
        lb.load_averaged(tmp_path / "last.ckpt")
