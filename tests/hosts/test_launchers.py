"""A Trainer on one device must not train alone in each of a launcher's processes, unless that is meant."""

import pytest
from lightning.pytorch.plugins.environments import LightningEnvironment

import lightning_ballast as lb
from tests.support.models import Ramp
from tests.support.running import fit, logged_messages, make_trainer, on_engines, rank

TORCH = {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2}
TORCHRUN = TORCH | {"TORCHELASTIC_RUN_ID": "none", "GROUP_RANK": 0, "LOCAL_WORLD_SIZE": 2}
BATCH_SCRIPT = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 2, "SLURM_NTASKS_PER_NODE": 2, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
SRUN = BATCH_SCRIPT | {"SLURM_STEP_NUM_TASKS": 2}


@pytest.fixture
def launch(monkeypatch):
    return lambda variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        (TORCHRUN, "torchrun"),
        (SRUN, "srun"),
        (TORCH, "RANK and WORLD_SIZE"),
        (SRUN | TORCHRUN, "torchrun"),
        (SRUN | TORCHRUN | {"SLURM_PTY_PORT": 40000}, "torchrun"),
    ],
)
def test_it_is_refused_before_anything_is_written(variables, name, launch, tmp_path):
    launch(variables)
    model = Ramp()
    with pytest.raises(lb.ConfigurationError, match=rf"{name} has started 2 processes.*LightningEnvironment\(\)"):
        fit("single", model, [lb.GradientClip(), lb.Preemption(tmp_path / "saved")], default_root_dir=tmp_path)
    assert (list(model.seen["train"]), list(tmp_path.iterdir())) == ([], [])


@pytest.mark.parametrize("variables", [TORCHRUN, SRUN, TORCH])
def test_the_way_to_say_that_it_is_meant(variables, launch):
    launch(variables)
    assert fit("single", Ramp(), [lb.GradientClip()], plugins=[LightningEnvironment()]).global_step == 4


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param(TORCHRUN | {"RANK": 0, "WORLD_SIZE": 1}, id="torchrun with one process"),
        pytest.param(BATCH_SCRIPT, id="a batch script with no srun"),
        pytest.param(SRUN | {"SLURM_STEP_NUM_TASKS": 1}, id="one of several steps"),
        pytest.param(SRUN | {"SLURM_STEP_NUM_TASKS": 1, "SLURM_NTASKS": 1, "SLURM_ARRAY_TASK_ID": 3}, id="an array"),
        pytest.param(SRUN | {"SLURM_JOB_NAME": "bash"}, id="Lightning's way to ignore SLURM"),
        pytest.param(SRUN | {"SLURM_JOB_NAME": "zsh", "SLURM_PTY_PORT": 40000}, id="a shell from srun --pty"),
        pytest.param(SRUN | {"WANDB_SWEEP_ID": "abc"}, id="a sweep's agents"),
        pytest.param({"WORLD_SIZE": 2, "LOCAL_RANK": 0}, id="after Lightning's own launcher"),
    ],
)
def test_healthy_jobs_run(variables, launch):
    launch(variables)
    assert fit("single", Ramp(), [lb.GradientClip()]).global_step == 4


def test_one_process_may_evaluate(launch):
    launch(TORCHRUN)
    trainer, model = make_trainer("single", [lb.GradientClip()]), Ramp()
    trainer.validate(model, verbose=False)
    trainer.test(model, verbose=False)
    assert model.seen["validate"]
    assert model.seen["test"]


@on_engines("ddp")
def test_ranks_that_train_together_may_each_run_a_side_job(engine):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("multiprocessing.parent_process", lambda: None)  # A launcher's ranks are no pool's children.
        assert fit("single", Ramp(), [lb.GradientClip()]).global_step == 4


@on_engines("fsdp1")
def test_a_global_batch_is_not_shared_among_fewer_nodes_than_there_are(engine):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"TORCHELASTIC_RUN_ID": "none", "LOCAL_RANK": "0", "GROUP_RANK": str(rank())}.items():
            patch.setenv(name, value)
        with pytest.raises(lb.ConfigurationError, match=r"2 ranks, but .* `num_nodes=1`.*GROUP_WORLD_SIZE"):
            fit(engine, Ramp(), [lb.GlobalBatch(2, micro_batch_size=1)], devices=1, num_nodes=1)


@on_engines("ddp")
def test_the_first_attempt_warns_of_a_store_that_would_spoil_the_next(engine):
    for restarts, is_shared, warns in (("3", "True", True), ("0", "True", False), ("3", "False", False)):
        with pytest.MonkeyPatch.context() as patch, logged_messages() as messages:
            patch.setenv("TORCHELASTIC_MAX_RESTARTS", restarts)
            patch.setenv("TORCHELASTIC_USE_AGENT_STORE", is_shared)
            fit(engine, Ramp(), [lb.GradientClip()])
        assert sum("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in each for each in messages) == (warns and rank() == 0)
