"""Runs the code of the README, the start page and the guides as a reader would, in one process and an empty folder."""

import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from safetensors.torch import load_file

import lightning_ballast as lb
from lightning_ballast.cli import main
from tests.support import ROOT
from tests.support.models import Ramp
from tests.support.programs import environment
from tests.support.releases import needs, obstacle_to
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


def follow(page):
    """Runs the page's Python as one script, and then its `ballast` commands. Returns the script's variables."""
    Path("page.py").write_text("\n\n".join(blocks(page, "python")))
    variables = runpy.run_path("page.py")
    for line in "".join(blocks(page, "bash")).splitlines():
        if line.startswith("ballast ") and not line.startswith("ballast demo"):
            assert main(shlex.split(line, comments=True)[1:]) == 0
    return variables


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def test_every_guide_is_followed_here():
    pages = [path.relative_to(ROOT).as_posix() for path in (ROOT / "docs" / "guides").glob("*.md")]
    assert pages
    assert [page for page in pages if f'follow("{page}")' not in Path(__file__).read_text()] == []


def test_the_readme_survives_its_nan_and_fits_the_line():
    page = follow("README.md")
    assert (page["model"].line.weight.item(), page["model"].line.bias.item()) == pytest.approx((3, 1), abs=1e-3)
    assert [each["kind"] for each in incidents(Path("runs/line"))] == ["skip", "skip"]


def test_the_start_resumes_to_the_bit_and_exports(capsys):
    follow("docs/start.md")
    output = capsys.readouterr().out
    assert "Equal to the bit: True" in output
    assert " skip " in output
    assert same(load_file("model.safetensors"), averaged_part("undisturbed/step=60.ckpt", "net."))


def averaged_part(checkpoint, prefix, **options):
    weights = lb.load_averaged(checkpoint, **options)
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def test_the_job_saves_on_sigterm_and_goes_on():
    page = follow("docs/guides/restarts.md")
    undisturbed = page["train"]("undisturbed", 12)

    def preempt(self, *_):
        if self.global_step == 5:
            signal.raise_signal(signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(page["Model"], "on_train_batch_start", preempt)
        with pytest.raises(lb.Preempted) as stop:
            page["train"]("checkpoints", 12)
    assert (stop.value.code, Path(stop.value.checkpoint).name) == (75, "ballast-0001-step=6.ckpt")
    assert same(page["train"]("checkpoints", 12).state_dict(), undisturbed.state_dict())


def test_the_script_for_another_engine_resumes_in_mid_epoch():
    train = follow("docs/guides/changing-the-engine.md")["train"]
    train("single", 1, 20)
    Path("checkpoints").rename("undisturbed")
    train("single", 1, 10)
    train("single", 1, 20)
    assert same(lb.load_averaged("checkpoints/step=20.ckpt"), lb.load_averaged("undisturbed/step=20.ckpt"))


def test_the_pretraining_script_resumes_in_mid_epoch():
    train = follow("docs/guides/pretraining.md")["train"]
    train("single", 1, 2)
    Path("checkpoints").rename("undisturbed")
    train("single", 1, 1)
    train("single", 1, 2)
    assert same(live_weights("checkpoints/step=2.ckpt"), live_weights("undisturbed/step=2.ckpt"))


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.impossible(reason=obstacle_to("fsdp2"))
def test_the_pretraining_run_moves_from_four_ranks_to_three_to_one():
    guide = follow("docs/guides/pretraining.md")
    Path("page.py").rename("train.py")
    for line in "".join(blocks("docs/guides/pretraining.md", "bash")).splitlines():
        subprocess.run([sys.executable, *shlex.split(line, comments=True)[1:]], env=environment(), check=True)
    Path("checkpoints").rename("moved")
    guide["train"]("single", 1, 15)
    moved, unmoved, early = map(live_weights, ("moved/step=15.ckpt", "checkpoints/step=15.ckpt", "moved/step=5.ckpt"))
    apart, learned = (max((each[name] - unmoved[name]).abs().max() for name in unmoved) for each in (moved, early))
    print(f"The weights are {apart:.2g} apart, and the last 10 steps have moved them by {learned:.2g}.")
    assert apart < 1e-5 < 1e-2 < learned


def live_weights(checkpoint):
    return torch.load(checkpoint, weights_only=True)["state_dict"]


def test_the_nan_is_traced_to_its_module_and_sample():
    page = follow("docs/guides/finding-a-nan.md")
    fault = page["fault"]
    assert (fault.module, fault.reproducible, len(fault.samples)) == ("features", True, 4)
    assert 41 in fault.samples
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
    exported = load_file("unet.safetensors")
    assert same(exported, averaged_part("last.ckpt", "unet.", sigma_rel=0.08))
    assert not same(exported, averaged_part("last.ckpt", "unet."))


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
