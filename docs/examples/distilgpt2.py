"""Fine-tunes distilgpt2 on the Python manual, exports the average, and loads it back with transformers.

    pip install ".[deepspeed,huggingface]"
    python docs/examples/distilgpt2.py fsdp2        # or zero3, or any other test engine
    python docs/examples/distilgpt2.py ddp lora     # trains a peft adapter, and exports it alone and merged

It runs on two CPU ranks. On GPUs, give the same module and callbacks to a stock Trainer.
"""

import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

import lightning_ballast as lb

NAME = "distilbert/distilgpt2"
STEPS, CONTEXT = 12, 48
LORA = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, modules_to_save=["ln_f"], lora_alpha=64)


def windows():
    """Training and validation tokens."""
    tokens = AutoTokenizer.from_pretrained(NAME)("\n".join(topics[name] for name in sorted(topics)), verbose=False)
    rows = torch.tensor(tokens["input_ids"]).unfold(0, CONTEXT, 20 * CONTEXT)
    return rows[8:], rows[:8]


def loss_of(model, rows):
    return F.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())


class FineTuned(L.LightningModule):
    def __init__(self, adapter):
        super().__init__()
        # With no dropout, the engines' results can be compared.
        self.model = AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0).train()
        if adapter:
            self.model = get_peft_model(self.model, adapter)

    def training_step(self, rows, batch_idx):
        return loss_of(self.model, rows)

    def validation_step(self, rows, batch_idx):
        self.log("loss", loss_of(self.model, rows), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=1e-4, eps=1e-6)


def train(engine, checkpoint, adapter):
    callbacks = [lb.EMA(0.7), lb.GradientClip(1.0), lb.NonFiniteGuard()]
    if not adapter:  # The embedding is tied to the output layer, so this freezes both.
        callbacks.append(lb.LayerFreezer({"model.transformer.wte": -1, "model.transformer.h.[0-2]": STEPS // 2}))
    options = {"max_steps": STEPS, "val_check_interval": STEPS, "num_sanity_val_steps": 0, "timeout": 300}
    trainer = lb.testing.engine_trainer(
        engine,
        units=[GPT2Block],
        sharded_checkpoint=True,
        callbacks=callbacks,
        default_root_dir=checkpoint.parent,
        **options,
    )
    trainer.fit(FineTuned(adapter), *(DataLoader(rows, batch_size=2) for rows in windows()))
    trainer.save_checkpoint(checkpoint)
    return trainer.callback_metrics["loss"].item()


def report(label, model):
    with torch.no_grad():
        print(f"Validation loss {label}: {loss_of(model.eval(), windows()[1]):.4f}")


if __name__ == "__main__":
    adapter, load = LORA if sys.argv[2:] == ["lora"] else None, AutoModelForCausalLM.from_pretrained
    with tempfile.TemporaryDirectory() as temporary:
        checkpoint, whole, alone = (Path(temporary, name) for name in ("last.ckpt", "whole", "adapter"))
        with lb.testing.Workers(2, timeout=None, collective_timeout=300) as workers:
            validated = workers.run(train, sys.argv[1], checkpoint, adapter)[0]
        report("of the pretrained model", load(NAME))
        print(f"Validation loss of the average, in the Trainer: {validated:.4f}")
        options = {"module": "model", "config": NAME, "adapter_config": adapter}
        lb.save_averaged(checkpoint, whole, merge=bool(adapter), max_shard_size="200MB", **options)
        report("after the export", load(whole))
        if adapter:
            lb.save_averaged(checkpoint, alone, **options)
            report("of the adapter alone", PeftModel.from_pretrained(load(NAME), alone))
