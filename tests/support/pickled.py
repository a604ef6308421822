"""A project that passes its callbacks to `save_hyperparameters`. It uses only what every release has made public.

As a script, it writes the fixture of the release that is on the path: `python -m tests.support.pickled FILE`.
"""

import copy
import inspect
import pickle
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

import lightning_ballast as lb
from lightning_ballast import rules

STEPS = 6
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
ANY_OBJECT = {"weights_only": False} if "weights_only" in inspect.signature(Trainer.fit).parameters else {}


class Project(LightningModule):
    """Its loss is a NaN in step 2, and far too high in step 5."""

    def __init__(self, extras=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        torch.manual_seed(0)
        self.stem, self.student, self.head = nn.Linear(2, 3), nn.Linear(3, 3), nn.Linear(3, 1)
        self.teacher = nn.Linear(3, 3).requires_grad_(False)

    def forward(self, x):
        return self.head(self.student(self.stem(x)))

    def training_step(self, batch, batch_idx):
        return (self(batch["x"]) - batch["y"]).square().mean() * {2: torch.nan, 5: 1e4}.get(self.global_step, 1)

    def configure_optimizers(self):
        return torch.optim.SGD([{"params": each} for name, each in self.named_parameters() if "teach" not in name], 0.1)

    def train_dataloader(self):
        return DataLoader([{"x": torch.tensor([row % 5, 1.0 + row % 2]), "y": torch.ones(1)} for row in range(32)])


class TaggedEMA(lb.EMA):
    """It has a constructor of its own, and attributes of which one has a name that another callback has used."""

    def __init__(self, tag):
        super().__init__(0.25, name=tag, evaluate=False)
        self.tag, self._counts = tag, [1, 2]


def given(cls, *args, **options):
    """Leaves out the options that this release lacks."""
    return cls(*args, **{name: options[name] for name in options.keys() & inspect.signature(cls).parameters.keys()})


def make_callbacks(folder):
    """Each of the callbacks that this release has, with as few defaults as can run together."""
    is_first_release = not hasattr(lb, "Loop")
    guard = lb.NonFiniteGuard(max_consecutive=4)
    guard.max_consecutive = 7.5  # The constructor would refuse it.
    schedule = {"stem": [[0, 1], [4, -1]]} | ({} if is_first_release else {"head.bias": "manual"})
    thawing = None if is_first_release else rules.ThawOnPlateau("head.weight", None, patience=2)
    outliers = rules.Outliers(sigmas=50, window=4, warmup_steps=2)
    callbacks = [
        given(
            lb.EMA,
            rules.HalfLife(2),
            every_n_steps=2,
            start_step=1,
            device="cpu",
            pin_memory=False,
            placement="rank0",
            buffers="copy",
            exclude="head.bias",
            weights_only="average",
        ),
        TaggedEMA("tagged"),
        lb.PostHocEMA(folder, (0.07, 0.2), snapshot_every=3, every_n_steps=3, exclude="stem"),
        lb.EMATeacher(decay=0.5, final_decay=0.9, buffers="copy"),
        given(lb.GradientClip, rules.ZScoreNorm(warmup_steps=2, max_norm=1), joint=True),
        given(lb.LayerFreezer, schedule, eval_mode=False, warmup_steps=2, thawing=thawing),
        lb.UnusedParameters(2),
        guard,
        lb.SpikeRollback(snapshot_every=2, confirm_steps=1, outliers=outliers, lr_factor=0.5),
        lb.StepTimer(2, slow_laps=5, batch_size=len),
        lb.EmbeddingCache("student", False, detach=True, calls="first"),
        lb.InputNormalizer({"x": {"mean": "fit", "std": "fit", "min_std": 0.1}, "y": 2, "z": [1, 2]}, optional="z"),
    ]
    if is_first_release:
        return callbacks
    return [
        *callbacks,
        lb.BlackBox("memory://pickled", max_recordings=0, rerun=False),
        lb.ExactResume(7, strict=False),
        lb.LayerStats(3, depth=1),
        lb.Preemption("memory://pickled", requeue=False),
        lb.ReplicaCheck(5, exclude="head"),
        lb.Watchdog(900, floor=800),
        *([lb.GlobalBatch(1, micro_batch_size=1)] if hasattr(lb, "GlobalBatch") else []),
    ]


class AfterStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            self.action(trainer)


def train(callbacks, folder, *more, model=None, steps=STEPS, ckpt_path=None, **options):
    options = {"accelerator": "cpu", "default_root_dir": folder, "max_steps": steps, **QUIET, **options}
    trainer = Trainer(callbacks=[*callbacks, *more], **options)
    trainer.fit(model or Project(), ckpt_path=ckpt_path, **ANY_OBJECT)
    return trainer


def pickle_shares(trainer):
    """Each rank writes its average as it stands in mid-run, and rank 0 the whole of it as well."""
    ema = trainer.callbacks[0]
    torch.save({"ema": ema, "state": ema.state_dict()}, Path(trainer.default_root_dir, f"{trainer.global_rank}.pt"))


def fail(trainer):
    raise ValueError("The run has failed.")


def others(folder):
    """Public objects that are no callbacks, and callbacks in rare states."""
    found = {
        "scaler": lb.BatchScaler({"x": lb.FieldScaler([1, 2], 2)}),
        "decoder": lb.OneHotDecoder(0),
        "rule": rules.PowerDecay(0.1),
        "error": lb.ConfigurationError("wrong"),
    }
    if hasattr(lb, "Loop"):
        found |= {"expecting": lb.SpikeRollback(), "failed": lb.ExactResume(), "own": lb.StepCallback()}
        found |= {"fractions": lb.LayerFreezer({"stem": [0.25, 0.5]}, unit="fraction"), "verdict": lb.Verdict.SKIP}
        found |= {"clips": lb.GradientClip([rules.PerTensorNorm()])}
        found["expecting"].expect_spike()
        found["own"].note = "mine"
        with suppress(ValueError):
            train([found["failed"], found["clips"]], folder, AfterStep(2, fail))
        found["states"] = {name: copy.deepcopy(found[name]).state_dict() for name in ("failed", "clips")}
    return found


def write_fixture(file):
    """A checkpoint from after a run, whose hyperparameters hold the callbacks from before, during and after it."""
    with tempfile.TemporaryDirectory() as folder:
        callbacks, extras = make_callbacks(folder), {"unused": make_callbacks(folder)}

        def note(trainer):
            for freezer in (each for each in callbacks if hasattr(each, "observe")):
                freezer.observe(3.0)
                freezer.thaw("head.bias")
            extras["states during"] = copy.deepcopy([each.state_dict() for each in callbacks])
            extras["during"] = copy.deepcopy(callbacks)
            extras["model"] = pickle.loads(pickle.dumps(trainer.lightning_module))

        trainer = train(callbacks, folder, AfterStep(4, note))
        extras |= {"after": callbacks, "others": others(folder)}
        train([lb.EMA(0.5)], folder, AfterStep(2, pickle_shares), steps=3, strategy="ddp_spawn", devices=2)
        extras["shares"] = [torch.load(Path(folder, f"{rank}.pt"), weights_only=False) for rank in range(2)]
        trainer.lightning_module.hparams["extras"] = extras
        trainer.save_checkpoint(saved := Path(folder, "last.ckpt"))
        Path(file).write_bytes(saved.read_bytes())


if __name__ == "__main__":
    from tests.support import pickled

    pickled.write_fixture(sys.argv[1])
