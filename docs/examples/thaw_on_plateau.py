"""Fine-tunes MiniLM from the top down: the next encoder layer thaws whenever the validation loss stops falling.

    pip install ".[deepspeed,huggingface]"
    python docs/examples/thaw_on_plateau.py fsdp2        # or zero3, or any other test engine

The task is to tell whether a line of Python's own manual has had its words shuffled. MiniLM was trained for meaning,
so a head alone finds little about word order in its output. It runs on two CPU ranks. On GPUs, give the same module
and callbacks to a stock Trainer.
"""

import random
import sys
import tempfile
from pydoc_data.topics import topics

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModel, AutoTokenizer
from transformers.models.bert.modeling_bert import BertLayer

import lightning_ballast as lb

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def datasets():
    """Eight words from each line, shuffled in every other one. 384 lines are kept to validate on."""
    rows = (line.split() for text in topics.values() for line in text.splitlines())
    lines = sorted({tuple(words[:8]) for words in rows if sum(map(str.isalpha, words[:8])) >= 6 and len(words) >= 8})
    chance = random.Random(0)
    chance.shuffle(lines)
    texts = [" ".join(chance.sample(words, 8) if place % 2 else words) for place, words in enumerate(lines)]
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer(texts, padding=True, truncation=True, max_length=12, return_tensors="pt")
    columns = tokens["input_ids"], tokens["attention_mask"], torch.arange(len(texts)) % 2
    return [TensorDataset(*(column[rows] for column in columns)) for rows in (slice(384, None), slice(384))]


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = AutoModel.from_pretrained(NAME, add_pooling_layer=False).train()
        self.head = nn.Linear(self.model.config.hidden_size, 2)

    def forward(self, tokens, mask):
        states = self.model(tokens, mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(*batch[:2]), batch[2])

    def validation_step(self, batch, batch_idx):
        logits, labels = self(*batch[:2]), batch[2]
        accuracy = (logits.argmax(1) == labels).float().mean()
        self.log_dict({"loss": F.cross_entropy(logits, labels), "accuracy": accuracy}, sync_dist=True)

    def on_validation_end(self):
        loss, accuracy = (self.trainer.callback_metrics[name] for name in ("loss", "accuracy"))
        self.print(f"Step {self.global_step}: loss {loss:.4f}, accuracy {accuracy:.1%}", flush=True)

    def configure_optimizers(self):
        exempt = ["*.bias", "*.LayerNorm"]
        encoder = lb.layerwise_groups(
            self.model, ["embeddings", "encoder.layer.*"], lr=5e-4, decay=0.8, no_weight_decay=exempt
        )
        return torch.optim.AdamW([*encoder, {"params": self.head.parameters(), "lr": 1e-2}], eps=1e-6)


def train(engine, folder):
    L.seed_everything(0)
    plateau = lb.rules.ThawOnPlateau("model.encoder.layer.[3-5]", "loss", patience=1, min_delta=0.05)
    freezer = lb.LayerFreezer(["model.embeddings", "model.encoder.layer.[0-2]"], thawing=plateau, warmup_steps=6)
    callbacks = [freezer, EarlyStopping("loss", patience=1, min_delta=0.05), lb.GradientClip(1.0), lb.ExactResume()]
    options = {"max_epochs": 1, "val_check_interval": 8, "num_sanity_val_steps": 0, "default_root_dir": folder}
    trainer = lb.testing.engine_trainer(engine, units=[BertLayer], callbacks=callbacks, timeout=300, **options)
    training, validation = datasets()
    trainer.fit(Classifier(), DataLoader(training, 24, shuffle=True), DataLoader(validation, 192))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as temporary,
        lb.testing.Workers(2, timeout=None, collective_timeout=300) as ranks,
    ):
        ranks.run(train, sys.argv[1], temporary)
