"""The models that are measured."""

import os

import torch
from lightning.pytorch import LightningModule
from torch import nn

SHRINK = "BALLAST_SHRINK_MODELS"
"""A rehearsal sets this variable, which the ranks inherit. The same code then runs in seconds."""


class Stack(LightningModule):
    def __init__(self, layers, width, tokens, steps, optimizer="sgd"):
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.width, self.tokens, self.steps, self.optimizer_kind = width, tokens, steps, optimizer

    def train_dataloader(self):
        length = min(self.tokens, 128)
        return torch.utils.data.DataLoader(
            [{"x": torch.randn(self.tokens // length, length, self.width)}] * self.steps, None
        )

    def val_dataloader(self):
        return range(1)

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, batch_idx):
        return (self(batch["x"]) - batch["x"].flip(-1)).square().mean()

    def validation_step(self, batch, batch_idx):
        pass

    def configure_optimizers(self):
        if self.optimizer_kind == "sgd":
            return torch.optim.SGD(self.parameters(), lr=1e-4, momentum=1e-30)  # FSDP cannot resume without a state
        return torch.optim.AdamW(self.parameters(), lr=1e-5, foreach=self.optimizer_kind == "foreach" or None)


class Block(nn.Module):
    """12 tensors, as in a transformer layer."""

    def __init__(self, width, heads=8, causal=False):
        super().__init__()
        self.heads, self.causal = heads, causal
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query_key_value, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.query_key_value(self.first_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=self.causal)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.second_norm(x))))


class Small(nn.Linear):
    def forward(self, x):
        return x + 0.01 * super().forward(x)


def large(steps, tokens=2, width=512, **options):
    """37.8 million parameters in 144 tensors."""
    if SHRINK in os.environ:
        tokens, width = min(tokens, 8), width // 128 * 8
    return Stack([Block(width) for _ in range(12)], width, tokens, steps, **options)


def many(steps, tensors=2000, **options):
    if SHRINK in os.environ:
        tensors //= 100
    return Stack([Small(16, 16) for _ in range(tensors // 2)], 16, 2, steps, **options)


class Half(nn.Sequential):
    """What FSDP shards separately, so that the engine's own work does not grow with the tensors."""


class Splittable(nn.Module):
    """`Small` around a plain Linear, since the engine "tp" splits no subclass of it."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return x + 0.01 * self.linear(x)


def in_halves(tensors):
    return Stack([Half(*(Splittable() for _ in range(tensors // 4))) for _ in range(2)], 4, 2, 99, optimizer="foreach")
