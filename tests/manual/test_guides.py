"""Runs the code of the README, the start page and the guides as a reader would, in one process and an empty folder."""

import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.utilities.seed import isolate_rng
from safetensors.torch import load_file

import lightning_ballast as lb
from lightning_ballast.cli import main
from tests.support import ROOT
from tests.support.models import Ramp
from tests.support.programs import environment
from tests.support.releases import needs, needs_fsdp2
from tests.support.running import fit, incidents


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", {**os.environ})  # `seed_everything` writes to it
    with isolate_rng():
        torch.manual_seed(0)
        yield


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def script_of(page):
    """Runs the page's Python as one script, and returns its variables."""
    Path("page.py").write_text("\n\n".join(blocks(page, "python")))
    return runpy.run_path("page.py")


def commands_of(page):
    return [shlex.split(line, comments=True) for line in "".join(blocks(page, "bash")).splitlines()]


def run_commands_of(page):
    """Runs the page's `ballast` commands but the demo."""
    for program, *words in commands_of(page):
        if program == "ballast" and words != ["demo"]:
            assert main(words) == 0


def follow(page):
    variables = script_of(page)
    run_commands_of(page)
    return variables


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def test_every_guide_is_followed_here():
    pages = [path.relative_to(ROOT).as_posix() for path in (ROOT / "docs" / "guides").glob("*.md")]
    assert pages
    assert [page for page in pages if f'"{page}"' not in Path(__file__).read_text()] == []


def test_the_readme_survives_its_nan_and_fits_the_line():
    page = follow("README.md")
    assert (page["model"].line.weight.item(), page["model"].line.bias.item()) == pytest.approx((3, 1), abs=1e-3)
    assert [each["kind"] for each in incidents(Path("runs/line"))] == ["skip", "skip"]


def test_the_start_is_stopped_and_ends_with_the_same_weights(capsys):
    train = script_of("docs/start.md")["train"]
    train.__globals__["sleep"] = lambda _: None
    train("runs/calm")
    steps = count()
    train.__globals__["sleep"] = lambda _: next(steps) == 30 and signal.raise_signal(signal.SIGTERM)
    with pytest.raises(lb.Preempted):
        train("runs/rough")
    train("runs/rough")
    calm, rough = map(float, re.findall(r"Sum of the weights: (.*)", capsys.readouterr().out))
    assert calm == rough
    run_commands_of("docs/start.md")
    assert "2 skip" in capsys.readouterr().out
    assert same(load_file("model.safetensors"), averaged_part(lb.latest_checkpoint("runs/calm"), "net."))


def averaged_part(checkpoint, prefix, **options):
    weights = lb.load_averaged(checkpoint, **options)
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def requeues_of_the_slurm_script(srun, *, state="RUNNING", starts=1):
    """Runs it against mock commands, and returns its last exit code and how often it has requeued the job."""
    (script,) = (each for each in blocks("docs/guides/restarts.md", "bash") if "#SBATCH" in each)
    mocks = f'srun() {{ {srun}; }}; squeue() {{ echo {state}; }}; scontrol() {{ echo "$@"; }}'
    log = Path("slurm-7.out")
    for _ in range(starts):
        with log.open("a") as output:
            command = ["bash", "-c", f"{mocks}; SLURM_JOB_ID=7 SLURM_RESTART_COUNT=30\n{script}"]
            code = subprocess.run(command, stdout=output, stderr=output, check=False).returncode
    return code, log.read_text().count("requeue 7\n")


@pytest.mark.parametrize(
    ("code", "state", "requeues"),
    [
        (1, "RUNNING", 1),
        (lb.Watchdog.EXIT_CODE, "RUNNING", 1),
        (0, "RUNNING", 0),
        (lb.Preemption.EXIT_CODE, "RUNNING", 0),
        (1, "COMPLETING", 0),
    ],
)
def test_the_slurm_script_requeues_only_after_a_crash(code, state, requeues):
    assert requeues_of_the_slurm_script(f"return {code}", state=state) == (code, requeues)


def test_the_slurm_script_limits_the_crashes_however_often_the_job_was_preempted():
    assert requeues_of_the_slurm_script("return 1", starts=22) == (1, 20)


@pytest.mark.parametrize("code", [lb.CrashLoop.EXIT_CODE, 128 + signal.SIGKILL])
def test_the_slurm_script_gives_up_with_ballast_even_if_srun_has_killed_the_slower_ranks(code):
    report = f"echo srun: error: node1: task 3: Exited with exit code {lb.CrashLoop.EXIT_CODE} >&2"
    assert requeues_of_the_slurm_script(f"{report}; return {code}") == (code, 0)


def test_the_kubernetes_job_goes_by_ballasts_exit_codes():
    (job,) = map(yaml.safe_load, blocks("docs/guides/restarts.md", "yaml"))
    rules = job["spec"]["podFailurePolicy"]["rules"]
    actions = {rule["action"]: rule["onExitCodes"]["values"] for rule in rules if "onExitCodes" in rule}
    assert actions == {"FailJob": [lb.CrashLoop.EXIT_CODE], "Ignore": [lb.Preemption.EXIT_CODE]}


on_the_scripts_for_any_engine = pytest.mark.parametrize(
    ("page", "folder"),
    [("docs/guides/changing-the-engine.md", "runs/moving"), ("docs/guides/pretraining.md", "runs/llama")],
)


@on_the_scripts_for_any_engine
def test_a_script_for_any_engine_resumes_in_mid_epoch(page, folder):
    train = script_of(page)["train"]
    train("single", 1, 2)
    Path(folder).rename("undisturbed")
    train("single", 1, 1)
    train("single", 1, 2)
    assert same(last_weights(folder), last_weights("undisturbed"))


@pytest.mark.exhaustive
@pytest.mark.slow
@needs_fsdp2
@on_the_scripts_for_any_engine
def test_a_run_that_moves_ends_as_one_that_does_not(page, folder):
    train, stages = script_of(page)["train"], []
    Path("page.py").rename("train.py")
    for _, *arguments in commands_of(page):
        subprocess.run([sys.executable, *arguments], env=environment(), check=True)
        stages.append(last_weights(folder))
    Path(folder).rename("moved")
    train("single", 1, int(arguments[-1]))
    (early, _, moved), unmoved = stages, last_weights(folder)
    apart, learned = (max((each[name] - unmoved[name]).abs().max() for name in unmoved) for each in (moved, early))
    print(f"The weights are {apart:.2g} apart, and the steps after the first move have changed them by {learned:.2g}.")
    assert apart < 1e-5 < 1e-2 < learned


def last_weights(folder):
    lb.save_averaged(lb.latest_checkpoint(folder), "weights.safetensors", live=True, force=True)
    return {name: value.clone() for name, value in load_file("weights.safetensors").items()}


def test_the_nan_is_traced_to_its_module_and_sample(capsys):
    page = follow("docs/guides/finding-a-nan.md")
    output = capsys.readouterr().out
    assert "The same sample: 41 (3 times)" in output
    assert "The same module: features (3 times)" in output
    assert page["loss"].isnan()


def test_the_adapter_and_the_merged_model_have_learned_the_same():
    page = follow("docs/guides/lora.md")
    base, tokens = page["AutoModelForCausalLM"].from_pretrained(page["BASE"]), page["tokens"]
    with torch.no_grad():
        before, adapted, merged = (
            model(tokens, labels=tokens).loss.item() for model in (base, page["adapted"], page["merged"])
        )
    assert merged == pytest.approx(adapted, abs=1e-5)
    assert adapted < before - 0.01


def test_the_diffusion_model_exports_the_chosen_width():
    page = follow("docs/guides/diffusion.md")
    assert all(samples.isfinite().all() for samples in (page["samples"], *page["candidates"].values()))
    exported, last = load_file("unet.safetensors"), lb.latest_checkpoint("runs/diffusion")
    assert same(exported, averaged_part(last, "unet.", sigma_rel=0.08))
    assert not same(exported, averaged_part(last, "unet."))


def test_the_own_loop_fits_and_the_own_callback_skips():
    page = follow("docs/guides/own-loop.md")
    assert (page["model"].weight.item(), page["model"].bias.item()) == pytest.approx((3, 1), abs=1e-3)
    assert page["skipper"].skipped == 1


def test_the_testing_guide_finds_the_forgotten_parameter_and_trains():
    page = follow("docs/guides/testing.md")
    assert page["report"].not_updated == {"forgotten": "no gradient"}
    assert page["final_loss"]("single") < 0.5


@needs("lightning", "2.6", "`EMAWeightAveraging`")
def test_switching_in_mid_run_takes_over_the_average():
    page = follow("docs/guides/switching.md")
    old = torch.load("before.ckpt", weights_only=True)["state_dict"]["layer.bias"]
    page["after"].save_checkpoint("after.ckpt")
    new, live = lb.load_averaged("after.ckpt")["layer.bias"], page["after"].lightning_module.layer.bias
    assert (new - old).norm() < 0.2 * (live - old).norm()


def test_the_architectures_feature_counts_under_both_hosts():
    kind = follow("docs/how-it-works/architecture.md")["AppliedSteps"]
    fit("single", Ramp(), [first := kind()])
    (second := kind()).load_state_dict(first.state_dict())
    model = torch.nn.Linear(1, 1)
    with lb.Loop(model, torch.optim.SGD(model.parameters()), [second]) as loop:
        with loop.step():
            loop.backward(model(torch.ones(1)).sum())
        loop.save("saved")
        second.count = 0
        loop.load("saved")
    assert (first.count, second.count) == (4, 5)
