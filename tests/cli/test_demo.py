import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn import functional as F

from lightning_ballast.cli import main
from lightning_ballast.cli.demo.job import Job, train, train_until_preempted
from lightning_ballast.cli.demo.model import GLOBAL_BATCH, ByteTransformer, read_text, split
from tests.support import ROOT, plain
from tests.support.leaving_out import usually
from tests.support.plugin import quietly
from tests.support.running import DEVICE, ENGINES, on_engines

STEPS = 6


def job_on(engine, folder, **options):
    return Job(engine, DEVICE, read_text(None), STEPS, 12, folder, **options)


@pytest.fixture(scope="module")
def plain_perplexities(tmp_path_factory):
    """Live and averaged, from a plain loop with no dropout over the batches that one undisturbed process gets."""
    batches, text = [], read_text(None)
    listener = LambdaCallback(on_train_batch_start=lambda trainer, module, batch, index: batches.append(batch.cpu()))
    quietly(train, {}, (job_on("single", tmp_path_factory.mktemp("order")), listener))
    torch.manual_seed(0)
    model, windows = ByteTransformer(text, dropout=0), split(text)[1]
    optimizer, threshold = model.configure_optimizers(), plain.adaptive()
    average = [parameter.detach().clone() for parameter in model.parameters()]

    def loss(batch):
        return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    for step, batch in enumerate(torch.cat(batches).split(GLOBAL_BATCH)):
        optimizer.zero_grad()
        loss(batch).backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        torch.nn.utils.clip_grad_norm_(model.parameters(), threshold(norm.item()))
        optimizer.step()
        for mean, parameter in zip(average, model.parameters(), strict=True):
            mean += (1 - (1 + step) / (10 + step)) * (parameter.detach() - mean)
    with torch.no_grad():
        live = loss(windows).exp().item()
        for mean, parameter in zip(average, model.parameters(), strict=True):
            parameter.copy_(mean)
        return live, loss(windows).exp().item()


@on_engines(*usually(ENGINES, "single", "fsdp2", "zero2"))  # The installed command runs DDP and FSDP1.
def test_perplexity_after_a_resume_is_the_plain_loops_on_every_engine(engine, tmp_path, plain_perplexities):
    job = job_on(engine, tmp_path, dropout=0)
    train_until_preempted(job, STEPS // 2)
    result = train(job)
    assert len(result.losses) == STEPS // 2
    assert (result.live, result.averaged) == pytest.approx(plain_perplexities, rel=1e-5)


def wheel(folder):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the files as they are now."""
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    for command in (["init"], ["add", "."], ["-c", "user.name=tests", "-c", "user.email=", "commit", "-m", "."]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return f"git+{folder.as_uri()}"


def install(source, site):
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    files = [site / "bin" / "ballast", *site.glob("lightning_ballast/**/*.*")]
    return {file.relative_to(site): file.read_bytes() for file in files}


@pytest.mark.slow
def test_a_wheel_and_a_git_url_install_a_command_that_runs_anywhere_without_deepspeed(tmp_path):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    elsewhere.mkdir()
    assert install(wheel(tmp_path / "wheel"), site) == install(git_url(tmp_path / "git"), tmp_path / "other-site")
    (site / "sitecustomize.py").write_text("import sys; sys.modules['deepspeed'] = None")  # as if not installed
    assert (site / "lightning_ballast" / "py.typed").exists()

    command = [site / "bin" / "ballast", "demo", "--steps", str(STEPS), "--cpu"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    run = subprocess.run(command, cwd=elsewhere, env=environment, capture_output=True, text=True, timeout=180)
    assert (run.returncode, run.stderr) == (0, "")
    assert "ddp, 2 ranks, CPU" in run.stdout
    assert "SIGTERM reached rank 1 in step 3" in run.stdout
    assert "goes on with fsdp1, 4 ranks, CPU" in run.stdout
    live, averaged = re.findall(r"Validation perplexity, \w+: +([\d.]+), and undisturbed ([\d.]+)", run.stdout)
    assert [float(live[0]), float(averaged[0])] == pytest.approx([float(live[1]), float(averaged[1])], rel=1e-5)
    assert float(re.search(r"weights end (\S+) of their norm", run.stdout)[1]) < 1e-5
    assert re.search(r"has finished at step 6, after .* and 1 restart\..* preemption +3 +0 ", run.stdout, re.DOTALL)
    assert not list(elsewhere.iterdir())


@pytest.mark.slow
def test_under_faults_the_protected_run_ends_near_the_clean_one(tmp_path, capfd):
    assert main(["demo", "--faults", "--cpu", "--plot", str(tmp_path / "curves.png")]) == 0
    printed = capfd.readouterr().out
    clean, unprotected, protected = map(float, re.findall(r"Validation loss, \w+: +([\d.]+|nan)", printed))
    assert protected == pytest.approx(clean, rel=0.02)
    assert not unprotected < 1.2 * clean
    assert "after 3 skips and 1 rollback" in printed
    assert re.search(r"194 .* rollback +\d+ +1 +blocks\.\d\.mlp", printed)
    assert len(re.findall(r" skip +1 +1 +embed +same", printed)) == 3
    assert re.search(r"skipped or rolled back .* \d+\n.*Incidents: 3 skip, 1 rollback", printed, re.DOTALL)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--steps", "1"], "`--steps` must be a whole number, at least 2; got '1'"),
        (["--faults", "--steps", "50"], "at least 200; got '50'"),
        (["--faults", "--plot", "missing/a.png"], "Cannot write --plot missing/a.png"),
        (["--ranks", "5"], "5 ranks cannot share a batch of 24"),
        (["--resume-ranks", "5"], "Set --resume-ranks to 1, 2, 3"),
        (["--faults", "--resume-engine", "ddp"], "--faults does not preempt the run"),
        (["--ranks", "two"], "got 'two'"),
        (["--engine", "single", "--ranks", "2"], "'single' has one rank"),
        (["--data", "missing.txt"], "Cannot read --data missing.txt: No such file"),
        (["--data", "."], "Is a directory"),
        (["--data", "short.txt"], "has 5 bytes. Give a file of at least 7,920"),
    ],
)
def test_bad_options_get_one_line(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("short.txt").write_text("short")
    assert main(["demo", *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_shortest_file_has_a_validation_batch_that_training_never_sees():
    text = b"".join(bytes([passage]) * 132 for passage in range(60))
    training_bytes, windows = split(text)
    assert windows.shape == (24, 33)
    assert set(windows.flatten().tolist()).isdisjoint(training_bytes.tolist())
