"""Two torchrun agents with two ranks each. The nodes share the checkpoint folder, and no other."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lightning_ballast as lb
from tests.support import plain_recovery
from tests.support.everything import STUDENT, TaughtNet, every_callback
from tests.support.faulty import NAN, SPIKE
from tests.support.programs import environment
from tests.support.releases import obstacle_to
from tests.support.running import assert_close, fit, full_weights

SETUPS = [setup for setup in ("ddp", "fsdp1-hybrid", "fsdp2-replicated", "fsdp2-with-tp") if not obstacle_to(setup)]


class Replicated(TaughtNet):
    def configure_model(self):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        for unit in (*self.net.blocks, self.teacher, self):
            fully_shard(unit, mesh=mesh)


def run_on_this_rank(engine, checkpoints):
    def run(*more, **options):
        if engine == "fsdp1-hybrid":
            options["strategy_options"] = {
                "sharding_strategy": "HYBRID_SHARD",
                "device_mesh": init_device_mesh("cpu", (2, 2)),
            }
        elif engine == "fsdp2-with-tp":
            options["strategy_options"] = {"data_parallel_size": 2, "tensor_parallel_size": 2}
        model = (Replicated if engine == "fsdp2-replicated" else TaughtNet)(7, faults={1: NAN, 5: SPIKE})
        callbacks = every_callback(
            freeze=4,
            rollback={"max_loss": 500, "snapshot_every": 2, "confirm_steps": 1, "folder": "snapshots"},
            posthoc={"folder": f"{engine}/posthoc", "snapshot_every": 2},
        )
        options |= {
            "num_nodes": 2,
            "devices": 2,
            "sharded_checkpoint": True,
            "default_root_dir": engine,
            "timeout": 90,
        }
        return fit(engine, model, [*callbacks, *more], **options)

    run(ModelCheckpoint(checkpoints, engine, every_n_train_steps=3), max_steps=3, enable_checkpointing=True)
    trainer = run(ckpt_path=checkpoints / f"{engine}.ckpt")
    frozen = {"frozen": lambda step: ["net.blocks.0"] * (step < 4)}
    expected = plain_recovery.train(7, **frozen, skipped=[1], rolled_back=[5], resumed_at=3, clip=True)
    teacher = {name.replace(STUDENT, "teacher"): mean for name, mean in expected.average.items() if STUDENT in name}
    assert_close(full_weights(trainer), expected.weights | teacher)
    assert_close(trainer.lightning_module.seen["validate"][-1], expected.output(averaged=True))


@pytest.mark.slow
def test_all_callbacks_on_two_nodes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    agents = []
    try:
        for node in range(2):
            (tmp_path / f"node{node}").mkdir()
            launch = f"--nnodes 2 --nproc-per-node 2 --node-rank {node} --master-addr 127.0.0.1 --master-port {port}"
            command = [sys.executable, "-m", "torch.distributed.run", *launch.split(), "-m", __name__, tmp_path]
            with (tmp_path / f"node{node}.log").open("w") as log:
                agents.append(
                    subprocess.Popen(command, cwd=tmp_path / f"node{node}", env=environment(), stdout=log, stderr=log)
                )
        codes = [agent.wait(240) for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
    assert codes == [0, 0], (tmp_path / "node0.log").read_text()[-6000:]
    for engine in SETUPS:
        assert [path.parts[-3] for path in tmp_path.glob(f"*/{engine}/ballast_incidents.jsonl")] == ["node0"]
        # Each node has its own ranks' snapshots. Together they rebuild one average, whatever the engine.
        for node in range(2):
            shutil.copytree(tmp_path / f"node{node}" / engine / "posthoc", tmp_path / engine, dirs_exist_ok=True)
    rebuilt = [
        lb.load_averaged(tmp_path / f"{e}.ckpt", sigma_rel=0.2, max_misfit=1, snapshots=tmp_path / e) for e in SETUPS
    ]
    assert_close(rebuilt[1:], [rebuilt[0]] * (len(SETUPS) - 1), 1e-4)


if __name__ == "__main__":
    for setup in SETUPS:
        run_on_this_rank(setup, Path(sys.argv[1]))
    dist.barrier()
    os._exit(0)  # gloo sometimes aborts in the interpreter's orderly exit
