"""What all measures share: a Trainer on an engine, and the words of a row."""

import logging
import tempfile
import warnings

import torch
from loguru import logger

from ci.measures import models
from lightning_ballast.testing import engine_trainer


def quietly(function, *args):
    logger.remove()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return function(*args)


def fit(engine, device, model, callbacks, *, ckpt_path=None, **options):
    defaults = {"max_epochs": 1, "num_sanity_val_steps": 0, "limit_val_batches": 0, "use_distributed_sampler": False}
    defaults["units"] = [models.Block]
    with tempfile.TemporaryDirectory() as folder:
        trainer = engine_trainer(
            engine,
            accelerator=device,
            callbacks=callbacks,
            default_root_dir=folder,
            timeout=600,
            **defaults | options,
        )
        trainer.fit(model, ckpt_path=ckpt_path)
    return trainer


def listed(seconds):
    return (
        ", ".join(f"{job} {1000 * value:.3g}" for job, value in sorted(seconds.items(), key=lambda item: item[1]))
        + " ms"
    )


def verdict(value, limit, text):
    return text if value <= limit else f"**{text}, missed**"
