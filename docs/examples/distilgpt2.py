"""Fine-tunes distilgpt2 on the Python manual, exports the average, and loads it back with transformers.

    pip install ".[deepspeed]" transformers
    python docs/examples/distilgpt2.py fsdp2        # or zero3, or any other test engine

It runs on two CPU ranks. On GPUs, give the same module and callbacks to a stock Trainer.
"""

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

import lightning_ballast as lb
from lightning_ballast.cli import main as ballast

NAME = "distilbert/distilgpt2"
STEPS, CONTEXT = 12, 48


def windows():
    """Training and validation tokens."""
    tokens = AutoTokenizer.from_pretrained(NAME)("\n".join(topics[name] for name in sorted(topics)), verbose=False)
    rows = torch.tensor(tokens["input_ids"]).unfold(0, CONTEXT, 20 * CONTEXT)
    return rows[8:], rows[:8]


def loss_of(model, rows):
    return F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


class FineTuned(L.LightningModule):
    def __init__(self):
        super().__init__()
        # With no dropout, the engines' results can be compared.
        self.model = AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0).train()

    def training_step(self, rows, batch_idx):
        return loss_of(self.model, rows)

    def validation_step(self, rows, batch_idx):
        self.log("loss", loss_of(self.model, rows), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4, eps=1e-6)


def train(engine, checkpoint):
    callbacks = [
        # The embedding is tied to the output layer, so this freezes both.
        lb.LayerFreezer({"model.transformer.wte": -1, "model.transformer.h.[0-2]": STEPS // 2}),
        lb.EMA(0.7),
        lb.GradientClip(1.0),
        lb.NonFiniteGuard(),
    ]
    options = {"max_steps": STEPS, "val_check_interval": STEPS, "num_sanity_val_steps": 0, "timeout": 300}
    trainer = lb.testing.engine_trainer(
        engine,
        units=[GPT2Block],
        sharded_checkpoint=True,
        callbacks=callbacks,
        default_root_dir=checkpoint.parent,
        **options,
    )
    trainer.fit(FineTuned(), *(DataLoader(rows, batch_size=2) for rows in windows()))
    trainer.save_checkpoint(checkpoint)
    return trainer.callback_metrics["loss"].item()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        checkpoint, exported = Path(temporary, "last.ckpt"), Path(temporary, "exported")
        with lb.testing.Workers(2, timeout=None, collective_timeout=300) as workers:
            validated = workers.run(train, sys.argv[1], checkpoint)[0]
        AutoConfig.from_pretrained(NAME).save_pretrained(exported)
        assert ballast(["export", str(checkpoint), str(exported / "model.safetensors"), "--module", "model"]) == 0
        with torch.no_grad():
            before, after = (loss_of(AutoModelForCausalLM.from_pretrained(at), windows()[1]) for at in (NAME, exported))
    print(f"Validation loss: {before:.4f} pretrained, {validated:.4f} in the Trainer, {after:.4f} after the export")
