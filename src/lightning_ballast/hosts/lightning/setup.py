"""Describes a Trainer's set-up to the strategy layer, and refuses one that Ballast cannot run."""

import multiprocessing
import os
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_ballast import log
from lightning_ballast.classes import is_a
from lightning_ballast.errors import ConfigurationError, UnsupportedError
from lightning_ballast.hosts.lightning.patches import check_lightning
from lightning_ballast.strategy import Adapter, Group, Setup, choose_adapter, collective_log
from lightning_ballast.strategy.choose import check_deepspeed_config
from lightning_ballast.strategy.store import store_lives_in_rank_0
from lightning_ballast.strategy.versions.of_torch import check_torch

_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy")
_WAY_OUT = f"Use {', '.join(_STRATEGIES)} or a subclass that wraps the model as they do, or remove Ballast's callbacks."
_STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step")


def check_strategy(trainer: Trainer) -> None:
    """Refuses an unknown strategy, a wrong launch or an unfit release. It needs no wrapped model."""
    strategy: Any = trainer.strategy
    if not is_a(strategy, *_STRATEGIES) or is_a(strategy, "XLAStrategy", "SingleDeviceXLAStrategy"):
        raise UnsupportedError(
            f"Ballast does not know where {type(strategy).__name__} keeps weights and gradients. {_WAY_OUT}"
        )
    _check_launcher(trainer)
    check_torch()
    check_lightning(trainer)
    if is_a(strategy, "DeepSpeedStrategy"):
        check_deepspeed_config(strategy.config)


def adapter_for(trainer: Trainer) -> Adapter:
    """Returns the adapter for the model as the Trainer has wrapped it now."""
    check_strategy(trainer)
    strategy: Any = trainer.strategy
    is_ddp = is_a(strategy, "DDPStrategy")
    setup = Setup(
        trainer.lightning_module,
        strategy.model,
        group_of(trainer),
        scaler=getattr(trainer.precision_plugin, "scaler", None),
        optimizers=lambda: trainer.optimizers,
        running_step=partial(_running_step, trainer),
        wrap_in_ddp_again=partial(_wrap_in_ddp_again, trainer) if is_ddp else None,
        ddp_comm_state=strategy._ddp_comm_state if is_ddp else None,
        saves_every_optimizer_state=True,
        steps_inside_forward=not trainer.lightning_module.automatic_optimization,
    )
    if (adapter := choose_adapter(setup)) is None:
        raise UnsupportedError(
            f"{type(strategy).__name__} wrapped the model in {type(strategy.model).__name__}, "
            f"and Ballast does not know where that keeps weights and gradients. {_WAY_OUT}"
        )
    return adapter


def engine_of(trainer: Trainer) -> str:
    """Names the way in which the strategy saves and loads. One device and DDP have the same."""
    kinds = {"DeepSpeedStrategy": "DeepSpeed", "FSDPStrategy": "FSDP", "ModelParallelStrategy": "ModelParallel"}
    return next((name for kind, name in kinds.items() if is_a(trainer.strategy, kind)), "plain")


def group_of(trainer: Trainer) -> Group:
    return Group(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)


def data_share(trainer: Trainer) -> tuple[int, int]:
    """This rank's share of a global batch, and the number of shares. A tensor-parallel group has one."""
    sampler = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    return sampler["rank"], sampler["num_replicas"]


def saves_folders(trainer: Trainer) -> bool:
    """Tells whether a checkpoint is a folder that every rank writes to."""
    strategy: Any = trainer.strategy
    if is_a(strategy, "FSDPStrategy"):
        return strategy._state_dict_type == "sharded"
    if is_a(strategy, "ModelParallelStrategy"):
        return strategy._save_distributed_checkpoint
    return is_a(strategy, "DeepSpeedStrategy")


def _running_step(trainer: Trainer) -> str | None:
    hook = trainer.lightning_module._current_fx_name
    return hook if trainer.state.status == "running" and hook in _STEP_METHODS else None


def _wrap_in_ddp_again(trainer: Trainer) -> nn.Module:
    strategy: Any = trainer.strategy
    strategy.model = trainer.lightning_module
    strategy.configure_ddp()
    return strategy.model


_LAUNCHERS = {"TorchElasticEnvironment": "torchrun", "LSFEnvironment": "jsrun", "MPIEnvironment": "MPI"}
_SWEEP_VARIABLES = ("WANDB_SWEEP_ID", "RAY_JOB_ID")
"""The trials of these tools inherit the variables of whatever launcher has started the tool."""


def _check_launcher(trainer: Trainer) -> None:
    """Refuses a `fit` that would train alone in each of a launcher's processes.

    Lightning compares its numbers with the launcher's only under a parallel strategy.
    """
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


def check_nodes(trainer: Trainer) -> None:
    """Refuses a `num_nodes` that is not the launcher's. Under FSDP, Lightning would take some ranks for all."""
    strategy: Any = trainer.strategy
    if is_a(strategy, "FSDPStrategy") and strategy.num_nodes * strategy.num_processes != trainer.world_size:
        raise ConfigurationError(
            f"The job has {trainer.world_size} ranks, but the Trainer has `devices={strategy.num_processes}` and "
            f"`num_nodes={strategy.num_nodes}`, so the global batch would be shared out wrongly. Give it the "
            'numbers of the launcher. Under torchrun, pass `num_nodes=int(os.environ["GROUP_WORLD_SIZE"])`.'
        )


def warn_of_stale_addresses(trainer: Trainer) -> None:
    """torchrun's agent keeps its store across restarts, where the new ranks may read the addresses of dead ones."""
    if trainer.world_size > 1 and _number("TORCHELASTIC_MAX_RESTARTS", 0) and not store_lives_in_rank_0():
        log.warning(
            "torchrun shares its store with the ranks, so they may hang or fail to connect after a restart. Start it "
            "with `TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1` and `--rdzv-backend c10d`."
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


def _number(variable: str, default: int = 1) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default
