"""Fits a line in a plain PyTorch loop. Run it again with more steps, and it goes on from its checkpoint."""

import sys

import torch

import lightning_ballast as lb


def main(steps):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    ema = lb.EMA(0.9)
    callbacks = [ema, lb.GradientClip(), lb.NonFiniteGuard()]
    with lb.Loop(model, optimizer, callbacks, state={"scheduler": scheduler}) as loop:
        loop.load(lb.latest_checkpoint("checkpoints"))
        for step in range(loop.global_step, steps):
            x = torch.randn(16, 1, generator=torch.Generator().manual_seed(step))
            with loop.step():
                loop.backward((model(x) - (3 * x + 1)).square().mean())
            scheduler.step()
        loop.save(f"checkpoints/step-{loop.global_step}.ckpt")
        with ema.averaged():
            return model.weight.item(), model.bias.item()


if __name__ == "__main__":
    print(main(int(sys.argv[1]) if len(sys.argv) > 1 else 100))
