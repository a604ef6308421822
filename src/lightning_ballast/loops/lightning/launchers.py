"""Refuses a `fit` that would train alone in each of a launcher's processes."""

import multiprocessing
import os
from typing import Any

from lightning.pytorch import Trainer

from lightning_ballast.classes import is_a
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.strategy import collective_log

_LAUNCHERS = {"TorchElasticEnvironment": "torchrun", "LSFEnvironment": "jsrun", "MPIEnvironment": "MPI"}
_SWEEP_VARIABLES = ("WANDB_SWEEP_ID", "RAY_JOB_ID")
"""The trials of these tools inherit the variables of whatever launcher has started the tool."""


def check_launcher(trainer: Trainer) -> None:
    """Lightning compares its numbers with the launcher's only under a parallel strategy."""
    if trainer.state.fn != "fit" or trainer.world_size > 1 or _is_meant_to_train_alone(trainer):
        return
    launcher, processes = _launch(trainer)
    if processes > 1:
        raise ConfigurationError(
            f"{launcher} has started {processes} processes, but the Trainer is on one device. Each process would train "
            "alone, and all would write the same files. To train one model, give the Trainer a parallel `strategy`, "
            f"and `devices` and `num_nodes` whose product is {processes}. If this process is meant to train by itself, "
            "give it folders of its own, and the Trainer `plugins=[LightningEnvironment()]`, from "
            "`lightning.pytorch.plugins.environments`."
        )


def _is_meant_to_train_alone(trainer: Trainer) -> bool:
    connector: Any = trainer._accelerator_connector
    return (
        is_a(connector._cluster_environment_flag, "LightningEnvironment")  # It tells Lightning to ignore any launcher.
        or collective_log.ranks() > 1  # The ranks train together, and this is a side job, such as a linear probe.
        or multiprocessing.parent_process() is not None  # The launcher has started a pool's parent, and not this.
        or any(name in os.environ for name in _SWEEP_VARIABLES)
    )


def _launch(trainer: Trainer) -> tuple[str, int]:
    """The launcher's name, and the number of processes that it has started."""
    environment = trainer._accelerator_connector.cluster_environment
    for kind, launcher in _LAUNCHERS.items():
        if is_a(environment, kind):
            return launcher, environment.world_size()
    # A batch script has SLURM_NTASKS too, though it runs only once. So does what is typed into `srun --pty`'s shell.
    is_a_task = is_a(environment, "SLURMEnvironment") and "SLURM_PTY_PORT" not in os.environ
    if is_a_task and (tasks := _number("SLURM_STEP_NUM_TASKS")) > 1:
        return "srun", tasks
    # DeepSpeed's launcher and Kubeflow set both variables. Lightning's own leaves WORLD_SIZE behind, but sets no RANK.
    return "The launcher that has set RANK and WORLD_SIZE", _number("WORLD_SIZE") if "RANK" in os.environ else 1


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 1
