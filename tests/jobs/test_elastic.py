"""Two real torchrun agents with `--nnodes=1:2`. The second node dies, the job goes on alone, and the node returns."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import lightning_ballast as lb
from tests.callbacks.global_batch.language import SIZE, Language, Plain, steps_of, texts, train
from tests.support.programs import environment
from tests.support.running import assert_close, at, full_weights

ROWS, DIES_AT, RETURNS_AT, STEPS = 53, 3, 7, 10
_SECONDS = 150


def run(engine, folder, *more):
    """The job as a user writes it."""
    model = Language(texts(ROWS, empty=range(0, ROWS, 3)), shuffle=True)
    callbacks = [
        lb.GlobalBatch(SIZE, weight="causal_labels"),
        lb.ExactResume(0),
        lb.Checkpoints(folder / "checkpoints", every_n_steps=2),
    ]
    options = {"num_nodes": int(os.environ.get("GROUP_WORLD_SIZE", "1")), "devices": 1, "timeout": _SECONDS}
    return train(engine, model, [*callbacks, *more], max_epochs=2, default_root_dir=folder, **options)


def meet_the_mishaps(trainer, folder, node):
    step, ranks = trainer.global_step, trainer.world_size
    if trainer.is_global_zero:
        with (folder / "steps").open("a") as record:
            print(ranks, step, trainer.accumulate_grad_batches, file=record)
    if (node, step) == ("second", DIES_AT):
        while lb.latest_checkpoint(folder / "checkpoints") is None:
            time.sleep(0.05)
        for process in (os.getppid(), os.getpid()):  # The node's agent, and then its rank.
            os.kill(process, signal.SIGKILL)
    if (ranks, step) == (1, RETURNS_AT) and not (folder / "alone").exists():
        # A real job would be long enough to be still running when its agent stops it for the new node.
        is_told, handler = threading.Event(), signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, lambda *args: (handler(*args), is_told.set()))
        (folder / "alone").touch()
        while not is_told.is_set():
            time.sleep(0.05)


def start_agent(engine, folder, node, port):
    settings = f"is_host={node == 'first'},last_call_timeout=4,keep_alive_interval=1,keep_alive_max_attempt=4"
    launch = (
        "--nnodes 1:2 --nproc-per-node 1 --max-restarts 3 --rdzv-backend c10d --rdzv-id elastic "
        f"--rdzv-endpoint 127.0.0.1:{port} --local-addr 127.0.0.1 --rdzv-conf {settings}"
    )
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split(), "-m", __name__, engine, folder, node]
    variables = environment() | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with (folder / f"{node}.log").open("w") as log:
        return subprocess.Popen(command, env=variables, stdout=log, stderr=log)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "zero3"])
def test_the_job_shrinks_and_grows_and_ends_as_if_undisturbed(kind, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    agents, deadline = [start_agent(kind, tmp_path, node, port) for node in ("first", "second")], time.time() + _SECONDS
    try:
        while not (tmp_path / "alone").exists():
            assert agents[0].poll() is None, (tmp_path / "first.log").read_text()[-6000:]
            assert time.time() < deadline, (tmp_path / "first.log").read_text()[-6000:]
            time.sleep(0.1)
        agents.append(start_agent(kind, tmp_path, "returned", port))
        codes = [agent.wait(_SECONDS) for agent in agents]
    finally:
        for agent in agents:
            agent.terminate()
            agent.wait()
    assert codes == [0, -signal.SIGKILL, 0], (tmp_path / "first.log").read_text()[-6000:]
    record = [tuple(map(int, line.split())) for line in (tmp_path / "steps").read_text().splitlines()]
    attempts = [(split, next(lines)[1]) for split, lines in itertools.groupby(record, lambda line: line[::2])]
    # The kill costs the step since the last save, and the growth costs none.
    assert attempts == [((2, 3), 0), ((1, 6), DIES_AT - 1), ((2, 3), RETURNS_AT + 1)]
    undisturbed = run("single", tmp_path / "undisturbed")
    assert undisturbed.global_step == STEPS
    assert_close(weights := torch.load(tmp_path / "weights.pt"), full_weights(undisturbed))
    assert_close(weights, Plain(undisturbed.lightning_module.rows, steps_of(undisturbed.lightning_module)).weights)


if __name__ == "__main__":
    engine, folder, node = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    os.environ["BALLAST_TEST_FOLDER"] = str(folder)
    trainer = run(engine, folder, at("on_train_batch_start", lambda each, _: meet_the_mishaps(each, folder, node)))
    weights = full_weights(trainer)
    if trainer.is_global_zero:
        torch.save(weights, folder / "weights.pt")
    dist.barrier()
    os._exit(0)  # gloo sometimes aborts in the interpreter's orderly exit
