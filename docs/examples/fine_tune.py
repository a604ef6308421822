"""Fine-tunes a pretrained backbone: the new head trains alone for 50 steps, and then everything does.

Run it as `python docs/examples/fine_tune.py`. Any strategy can be given to the Trainer.
"""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_ballast as lb


def task(rule):
    points = torch.randn(3200, 2)
    return points, rule(points).long()


def pretrained_backbone():
    """Stands in for a download: it learns whether a point is inside a circle."""
    backbone = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU())
    model = nn.Sequential(backbone, nn.Linear(32, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    points, labels = task(lambda points: points.norm(dim=1) < 1.2)
    for batch, targets in zip(points.split(32), labels.split(32), strict=True):
        F.cross_entropy(model(batch), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return backbone


class Classifier(L.LightningModule):
    def __init__(self, backbone):
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(32, 2)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.head(self.backbone(batch[0])), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("accuracy", (self.head(self.backbone(batch[0])).argmax(1) == batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        # The backbone stays trainable and in the optimizer. The schedule alone freezes it.
        groups = [{"params": self.head.parameters()}, {"params": self.backbone.parameters(), "lr": 3e-3}]
        return torch.optim.AdamW(groups, lr=1e-2)


def main(*more_callbacks):
    L.seed_everything(0)
    model = Classifier(pretrained_backbone())
    training, validation = (TensorDataset(*task(lambda points: points.prod(1) > 0)) for _ in range(2))
    callbacks = [lb.LayerFreezer({"backbone": 50}), lb.UnusedParameters(), *more_callbacks]
    trainer = L.Trainer(max_epochs=2, callbacks=callbacks, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(training, 32), DataLoader(validation, 800))
    return trainer.callback_metrics["accuracy"].item()


if __name__ == "__main__":
    print(f"Accuracy: {main():.1%}")
