"""Runs a job with `ExactResume`, saves it at many moments, and compares each resume with the whole run."""

from dataclasses import dataclass

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lightning_ballast as lb
from tests.support.running import assert_close, at, fit, from_all_ranks, full_weights, leftovers


@dataclass
class Outcome:
    model: object
    weights: dict
    rate: float


def run(engine, model, callbacks=(), ckpt_path=None, *, resume=None, **options):
    torch.seed()  # A new process has other random numbers.
    options = {"max_epochs": 3, "use_distributed_sampler": True, "num_sanity_val_steps": 1} | options
    trainer = fit(engine, model, [resume or lb.ExactResume(seed=3), *callbacks], ckpt_path=ckpt_path, **options)
    assert not leftovers(trainer)
    return Outcome(model, full_weights(trainer), trainer.optimizers[0].param_groups[0]["lr"])


def saving(folder, hook, when=lambda trainer: True):
    """The checkpoints are named by the hook and the number of batches so far."""

    def save(trainer, module):
        if not trainer.sanity_checking and when(trainer):
            trainer.save_checkpoint(folder / f"{hook}-{len(module.history):02}.ckpt")

    return at(hook, save)


def at_epoch_ends(folder):
    return ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)


def checkpoints(folder):
    from_all_ranks(None)  # Rank 0 has written by now.
    found = sorted(folder.glob("*.ckpt"))
    assert found
    return found


def assert_goes_on_to_the_bit(resumed, whole, path=None):
    for record in ("history", "epochs", "scores"):
        rest, everything = getattr(resumed.model, record), getattr(whole.model, record)
        for ours, theirs in zip(rest, everything[len(everything) - len(rest) :], strict=True):
            assert ours == theirs, f"From {path}, the {record} has {ours}, and not {theirs}."
    assert_close(resumed.weights, whole.weights, 0)
    if resumed.model.history:  # With nothing left to do, `fit` returns before any hook.
        assert resumed.rate == whole.rate, path
        assert_close(dict(resumed.model.norm.named_buffers()), dict(whole.model.norm.named_buffers()), 0)
