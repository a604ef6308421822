"""A training script with every callback, as a launcher starts it, and the mishaps that it meets on each attempt."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ballast as lb
from tests.support.everything import ShuffledNet, every_callback
from tests.support.faulty import NAN
from tests.support.killing import IN_A_STEP, killer
from tests.support.running import at, fit, from_all_ranks, full_weights, incidents, rank
from tests.support.signalling import signalling

STEPS = 24


def hanging(step, victim):
    def hang(trainer, _):
        if (trainer.global_step, rank()) == (step, victim):
            time.sleep(1000)

    return at("on_before_backward", hang)


def mishaps(scenario):
    """The callbacks that disturb this attempt."""
    if scenario == "survival":
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        in_turn = [signalling("on_after_backward", 6, signal.SIGTERM), hanging(13, 0), killer(19, IN_A_STEP, 1)]
        return in_turn[attempt : attempt + 1]
    # Steps this slow outlast a job of one minute, and leave time to send a signal.
    is_slow = scenario == "slow" and "SLURM_RESTART_COUNT" not in os.environ
    return [at("on_train_batch_end", lambda *_: time.sleep(3))] * is_slow


def train(engine, folder, scenario, with_preemption):
    callbacks = every_callback(freeze=[3, 9], rollback={}, posthoc={"folder": folder / "posthoc", "snapshot_every": 3})
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=4, save_top_k=-1, enable_version_counter=False)
    survival = [lb.ExactResume(0), lb.Watchdog(floor=8), lb.ReplicaCheck(2), *[lb.Preemption(folder)] * with_preemption]
    trainer = fit(
        engine,
        ShuffledNet(STEPS // 2, faults={5: NAN}),
        [*callbacks, *survival, *mishaps(scenario), saver],
        ckpt_path=lb.latest_checkpoint(folder),
        default_root_dir=folder,
        enable_checkpointing=True,
        sharded_checkpoint=True,
        use_distributed_sampler=True,
        val_check_interval=2,
        max_epochs=2,
        timeout=120,
    )
    # The state of PostHocEMA has a random id, so what it rebuilds stands for it.
    states = [callback.state_dict() for callback in callbacks if not isinstance(callback, lb.PostHocEMA)]
    rebuilt = lb.load_averaged(folder / f"step={STEPS}.ckpt", sigma_rel=0.075)
    result = [full_weights(trainer), from_all_ranks(states)[0], rebuilt]
    if rank() == 0:
        torch.save(result, folder / "result.pt")


def command(engine, folder, scenario="healthy", *, with_preemption=True):
    """What follows the interpreter or torchrun."""
    return ["-m", "tests.support.launched_job", engine, str(folder), scenario, str(with_preemption)]


def result(folder):
    return torch.load(folder / "result.pt")


def stops(folder):
    """The kind and the step of each incident that ended an attempt."""
    return [(each["kind"], each["step"]) for each in incidents(folder) if each["kind"] in ("preemption", "hang")]


if __name__ == "__main__":
    engine, folder, scenario, with_preemption = sys.argv[1:]
    os.environ["BALLAST_TEST_FOLDER"] = folder
    train(engine, Path(folder), scenario, with_preemption == "True")
    dist.barrier()
    os._exit(0)  # gloo sometimes aborts in the interpreter's orderly exit
