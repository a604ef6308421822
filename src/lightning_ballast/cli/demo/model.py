"""A small byte-level transformer and its text. They know nothing of Ballast's callbacks, or of any engine."""

from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from typing_extensions import override

from lightning_ballast.errors import ConfigurationError

_CONTEXT = 32
GLOBAL_BATCH = 24
_WINDOW = _CONTEXT + 1
_PASSAGE = 4 * _WINDOW
_HELD_OUT_EVERY = 10
_VALIDATION_BATCHES = 20
_MOST_BYTES = 2**26
_ENOUGH_WINDOWS = 100_000
_FEWEST_BYTES = GLOBAL_BATCH * _WINDOW * _HELD_OUT_EVERY
_HEADS = 4
_WIDTH = 64
_LAYERS = 2
DROPOUT = 0.1


class ByteTransformer(LightningModule):
    def __init__(self, text: bytes, micro_batch: int = GLOBAL_BATCH, dropout: float = DROPOUT) -> None:
        super().__init__()
        self._training_bytes, self._validation_windows = split(text)
        self._micro_batch = micro_batch
        self.embed = nn.Embedding(256, _WIDTH)
        self.position = nn.Parameter(0.1 * torch.randn(_CONTEXT, _WIDTH))
        self.blocks = nn.Sequential(*(Block(dropout) for _ in range(_LAYERS)))
        self.norm = nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, 256, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)

    @override
    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embed(tokens) + self.position)))

    @override
    def setup(self, stage: str) -> None:
        """Makes fewer ranks accumulate more, so that a step has the same samples and dropout on any number."""
        shares = (self.trainer.distributed_sampler_kwargs or {"num_replicas": 1})["num_replicas"]
        self.trainer.accumulate_grad_batches = GLOBAL_BATCH // (self._micro_batch * shares)

    @override
    def training_step(self, batch: Tensor, batch_idx: int) -> Tensor:
        return _loss(self, batch)

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=4e-3, betas=(0.9, 0.99), eps=1e-6)

    @override
    def train_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(Windows(self._training_bytes), self._micro_batch, shuffle=True, drop_last=True)

    @torch.no_grad()
    def perplexity(self, wrapped: Callable[[Tensor], Tensor], device: torch.device) -> float:
        """Returns the perplexity on the held-out text. `wrapped` is this model as its engine calls it."""
        self.eval()
        return _loss(wrapped, self._validation_windows.to(device)).exp().item()


class Block(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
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
        return x + self.dropout(self.mlp(x))


def _loss(model: Callable[[Tensor], Tensor], windows: Tensor) -> Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def read_text(path: Path | None) -> bytes:
    if path is None:
        return "\n".join(topics[name] for name in sorted(topics)).encode()
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot read --data {path}: {error.strerror}. Give the path of a text file."
        ) from None
    if len(text) < _FEWEST_BYTES:
        raise ConfigurationError(f"--data {path} has {len(text):,} bytes. Give a file of at least {_FEWEST_BYTES:,}.")
    return text


def split(text: bytes) -> tuple[Tensor, Tensor]:
    """Training bytes, and validation windows from every tenth passage."""
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    passages = data[: len(data) // _PASSAGE * _PASSAGE].view(-1, _PASSAGE)
    held_out = torch.arange(len(passages)) % _HELD_OUT_EVERY == 0
    windows = passages[held_out].view(-1, _WINDOW)
    count = min(len(windows) // GLOBAL_BATCH, _VALIDATION_BATCHES) * GLOBAL_BATCH
    return passages[~held_out].flatten(), windows[:: len(windows) // count][:count].long()


class Windows(Dataset[Tensor]):
    """The training samples. They overlap in a short text, so that it too has enough of them."""

    def __init__(self, data: Tensor) -> None:
        self._windows = data.unfold(0, _WINDOW, min(max(len(data) // _ENOUGH_WINDOWS, 1), _WINDOW))

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> Tensor:
        return self._windows[index].long()
