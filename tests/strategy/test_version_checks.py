"""A release that Ballast cannot work with stops its own engine at the start, with the tested range, and no other."""

import json
import re
import subprocess
import sys

import pytest
import pytorch_lightning
import torch

import lightning_ballast as lb
from lightning_ballast.strategy import versions
from tests.strategy.test_refusals import check_refused
from tests.support import ROOT
from tests.support.leaving_out import usually
from tests.support.models import Net, Ramp, filled
from tests.support.project import QUIET, Project
from tests.support.releases import is_before, obstacle_to
from tests.support.running import assert_close, fit, logged_messages, on_engines


def run_python(*arguments):
    job = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert job.returncode == 0, job.stderr
    return job.stdout


def train_after_renames(renames, *engines):
    output = run_python("-m", "tests.support.renaming", ",".join(map(":".join, renames)), *engines)
    return [json.loads(line) for line in output.splitlines() if line.startswith('{"engine"')]


def test_importing_ballast_imports_no_engines_adapter():
    code = "import sys, lightning_ballast; print(*sys.modules)"
    modules = run_python("-c", code).split()
    assert not {"deepspeed", "lightning_ballast.testing"} & set(modules)
    adapters = [name.rpartition(".")[2] for name in modules if name.startswith("lightning_ballast.strategy.adapters.")]
    assert adapters == []


RENAMES = [
    {
        "fsdp1": ("torch", "_register_pre_backward_hooks"),
        "fsdp2": ("torch", "_unsharded_param"),
        "zero2": ("deepspeed", "_hp_optimizer_states_linked"),
    },
    {
        "fsdp1": ("torch", "_local_shard"),
        "tp": ("lightning", "_save_distributed_checkpoint"),
        "zero1": ("deepspeed", "DeepSpeedZeRoOffload"),
    },
    {"fsdp1": ("lightning", "_state_dict_type"), "zero3": ("deepspeed", "_can_copy_back_from_cpu_adam")},
]
"""Renames that concern different engines share an interpreter."""


@pytest.mark.parametrize("renames", usually(RENAMES, RENAMES[0], RENAMES[1]), ids="-".join)
@pytest.mark.slow(lane="alone")
def test_a_rename_stops_its_engine_before_the_first_step_and_leaves_the_others_alone(renames):
    renames = {engine: rename for engine, rename in renames.items() if not obstacle_to(engine)}
    if is_before("deepspeed", "0.20"):  # ZeRO-3 has no copy-back shortcut there.
        renames.pop("zero3", None)
    single, ddp, *stopped = train_after_renames(renames.values(), "single", "ddp", *renames)
    assert [(run["steps"], run["refusal"]) for run in (single, ddp)] == [(2, None)] * 2
    for run, (package, name) in zip(stopped, renames.values(), strict=True):
        assert run["steps"] == 0
        assert re.search(rf"\b{name}\b.*You have torch 2.*tested range: .*{package}<", run["refusal"])


@pytest.mark.slow(lane="alone")
def test_a_rename_in_the_lightning_module_stops_every_engine():
    (run,) = train_after_renames([("lightning", "_current_fx_name")], "single")
    assert run["steps"] == 0
    assert re.search("no `_current_fx_name`.*tested range", run["refusal"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "attribute"),
    [
        ("ddp", "torch.nn.parallel.DistributedDataParallel._remove_autograd_hooks"),
        ("fsdp2", "torch.distributed.fsdp._fully_shard._fsdp_param_group.FSDPParamGroup._init_mp_dtypes"),
        ("zero2", "deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer.update_lp_params"),
    ],
)
def test_a_release_that_lacks_a_private_attribute(engine, attribute):
    fit(engine, Ramp(1))  # imports the engine for the CPU
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(attribute)
        check_refused(engine, rf"no `{attribute.rpartition('.')[2]}`.*You have torch 2.*tested range: .*torch<")


@on_engines("zero2")
def test_a_release_that_lacks_what_the_freezer_needs_as_the_engine_starts(engine):
    fit(engine, Ramp(1))  # imports the engine for the CPU
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("deepspeed.runtime.engine.DeepSpeedEngine._get_zero_frozen_param_attributes")
        freezer = lb.LayerFreezer("net.blocks.0")
        check_refused(engine, "no `_get_zero_frozen_param_attributes`.*tested range", Net(1), callback=freezer)


@on_engines("zero2")
def test_a_deepspeed_that_is_too_old_stops_zero_alone(engine):
    fit(engine, Ramp(1))  # imports the engine for the CPU
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("deepspeed.__version__", "0.18.9")
        check_refused(engine, r"deepspeed is too old.*deepspeed 0\.18\.9.*'deepspeed<0\.21,>=0\.19'")
        assert fit("ddp", Ramp(), [lb.EMA()]).global_step == 4


def test_the_package_of_the_trainer_counts_and_not_its_twin(monkeypatch):
    monkeypatch.setattr(pytorch_lightning, "__version__", "2.3.3")
    assert fit("single", Ramp(), [lb.EMA()]).global_step == 4
    model = type("Model", (Project, pytorch_lightning.LightningModule), {})()
    with pytest.raises(lb.UnsupportedError, match=r"pytorch_lightning is too old.*pytorch_lightning 2\.3\.3"):
        pytorch_lightning.Trainer(callbacks=[lb.EMA()], **QUIET).fit(model)


@pytest.mark.parametrize(("release", "warnings"), [("2.6.0a0+df5bbc0.nv24.12", 0), ("2.17.0.dev20270101+cpu", 1)])
def test_a_container_build_of_the_oldest_torch_and_an_untested_one_both_run(release, warnings, monkeypatch):
    monkeypatch.setattr(torch, "__version__", release)
    model = Ramp()
    with logged_messages() as messages:
        fit("single", model, [lb.EMA(0.5)]).validate(model, verbose=False)
    assert_close(model.seen["validate"], [filled(3.0625)] * 2, 0)
    assert sum("newer than any that Ballast was tested with" in message for message in messages) == warnings


def test_the_ranges_are_those_that_pip_installs_and_that_the_oldest_set_tests():
    declared = (ROOT / "pyproject.toml").read_text()
    oldest_set = (ROOT / "ci" / "sets" / "oldest.txt").read_text()
    for package, (oldest, untested) in versions.TESTED.items():
        assert f'"{package.removeprefix("pytorch_")}>={oldest},<{untested}"' in declared
        assert f"\n{package.replace('_', '-')}=={oldest}.0\n" in oldest_set


@pytest.mark.ranks(2)
def test_fsdp2_on_the_cpu_runs_or_is_refused():
    if obstacle_to("fsdp2"):
        check_refused("fsdp2", r"On the CPU, FSDP2 fails or reduces wrongly.*torch 2\.9 or later")
    else:
        assert fit("fsdp2", Ramp(), [lb.EMA()]).global_step == 4
