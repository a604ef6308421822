"""A small byte-level transformer. It knows nothing of Ballast, or of any engine."""

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchmetrics.text import Perplexity
from typing_extensions import override

from lightning_ballast.cli.demo import data

_HEADS = 4
_WIDTH = 64
_LAYERS = 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(_WIDTH)
        self.query_key_value = nn.Linear(_WIDTH, 3 * _WIDTH, bias=False)
        self.attention_out = nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)
        )

    @override
    def forward(self, x: Tensor) -> Tensor:
        projected = self.query_key_value(self.attention_norm(x)).unflatten(-1, (3, _HEADS, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class ByteTransformer(LightningModule):
    def __init__(self, text: bytes, steps: int, seed: int = 0) -> None:
        super().__init__()
        self._training_bytes, self._validation_windows = data.split(text)
        self._steps, self._seed = steps, seed
        self.embed = nn.Embedding(256, _WIDTH)
        self.position = nn.Parameter(0.1 * torch.randn(data.CONTEXT, _WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(_LAYERS)))
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, 256, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)
        self.perplexity = Perplexity()

    @override
    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embed(tokens) + self.position)))

    @override
    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        self.log("loss", loss, prog_bar=True)
        return loss

    @override
    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        self.perplexity.update(self(batch[:, :-1]), batch[:, 1:])
        self.log("perplexity", self.perplexity, prog_bar=True)

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=4e-3, betas=(0.9, 0.99), eps=1e-6)

    @override
    def train_dataloader(self) -> data.TrainingBatches:
        return data.TrainingBatches(self._training_bytes, self._steps, seed=self._seed, **self._share())

    @override
    def val_dataloader(self) -> DataLoader[Tensor]:
        batches = data.validation_batches(self._validation_windows, **self._share())
        return DataLoader(batches, batch_size=None)  # type: ignore[arg-type]

    def _share(self) -> dict[str, int]:
        return self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
