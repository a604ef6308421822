"""Small seeded runs of many shapes, healthy and sick. Each runs in a plain loop, under a Trainer and in a `Loop`."""

import copy
import itertools
import math

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F

import lightning_ballast as lb
from lightning_ballast.testing import engine_trainer

WIDTH = 8
ONSET = 200
"""The step at which most of these runs change."""
HEALTHY, SICK = {}, {}


def healthy(kind):
    HEALTHY[kind.__name__] = kind
    return kind


def sick(kind):
    SICK[kind.__name__] = kind
    return kind


def mlp(inputs=WIDTH, outputs=WIDTH, *middle):
    return nn.Sequential(nn.Linear(inputs, 16), *middle, nn.Tanh(), nn.Linear(16, outputs))


@healthy
class Steady(LightningModule):
    """A noisy regression, from which the other runs differ."""

    rate, rows, noise = 1e-2, 32, 0.1
    is_extreme = False
    """Whether some of its batches give ten times the loss of the untrained model."""

    def __init__(self, seed=0, steps=420):
        super().__init__()
        torch.manual_seed(seed)
        self.steps, self.tasks = steps, torch.randn(3, WIDTH, WIDTH) / WIDTH**0.5
        self.net = self.build()
        self.made = self.make_optimizers()
        self.scheduler = self.make_scheduler(self.made[0])
        self.automatic_optimization = len(self.made) == 1
        self.count_call = itertools.count().__next__  # A rerun would put a plain number back.
        self.held_out = self.sample(rows=512)
        self.first_random_state = torch.get_rng_state()

    def build(self):
        return mlp()

    def make_optimizers(self):
        return [torch.optim.AdamW(self.net.parameters(), self.rate)]

    def make_scheduler(self, optimizer):
        return None

    def sample(self, task=0, noise=None, rows=None):
        x = torch.randn(rows or self.rows, WIDTH)
        return [x, torch.tanh(x @ self.tasks[task]) + (self.noise if noise is None else noise) * torch.randn_like(x)]

    def batch(self, step):
        return self.sample()

    def loss(self, batch, step):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def losses(self, batch, step):
        """Yields one for each optimizer, which steps before the next is asked for."""
        yield self.loss(batch, step)

    def after(self, step):
        """Does what a hook at the end of a batch would."""

    @torch.no_grad()
    def score(self):
        return Steady.loss(self, self.held_out, 0).item()

    def extra_calls(self):
        """How often `training_step` was called again. Ask once, after the run."""
        return self.count_call() - self.steps

    def batches(self):
        """Makes them all first, so that a loop that fetches ahead draws the same random numbers."""
        torch.set_rng_state(self.first_random_state)
        return [self.batch(step) for step in range(self.steps)]

    def training_step(self, batch, step):
        self.count_call()
        if self.automatic_optimization:
            return self.loss(batch, step)
        for optimizer, loss in zip(self.optimizers(), self.losses(batch, step), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
        return loss.detach()

    def on_train_batch_end(self, outputs, batch, step):
        self.after(step)

    def configure_optimizers(self):
        return self.made, [{"scheduler": self.scheduler, "interval": "step"}] if self.scheduler else []


def train_plainly(run, applies=lambda index, loss: True):
    """A loop without Ballast. `applies` may withhold a step."""
    for step, batch in enumerate(run.batches()):
        for index, loss in enumerate(run.losses(batch, step)):
            run.made[index].zero_grad()
            loss.backward()
            if applies(index, loss.item()):
                run.made[index].step()
        if run.scheduler:
            run.scheduler.step()
        run.after(step)
    return run


def train_under_a_trainer(run, callbacks, folder):
    trainer = engine_trainer("single", callbacks=callbacks, max_epochs=1, default_root_dir=folder)
    trainer.fit(run, _Stream(run.batches()))
    return run


def train_in_a_loop(run, callbacks, folder):
    """It takes only runs with one optimizer."""
    batches = run.batches()
    with lb.Loop(run, run.made, callbacks, log_folder=folder) as loop:
        for step, batch in enumerate(batches):
            with loop.step():
                loop.backward(run.loss(batch, step))
            if run.scheduler:
                run.scheduler.step()
            run.after(step)
    return run


class _Stream:
    """Keeps a Trainer from taking a list of batches for several loaders."""

    def __init__(self, batches):
        self._batches = batches

    def __iter__(self):
        return iter(self._batches)


@healthy
class Bursts(Steady):
    rows = 256

    def batch(self, step):
        return self.sample(noise=1.4 if step >= 100 and step % 90 < 3 else 1)


@healthy
class HarderBlocks(Steady):
    def batch(self, step):
        return self.sample(noise=1 if step // 130 % 2 else 0.1)


@healthy
class Curriculum(Steady):
    def batch(self, step):
        return self.sample(noise=0.05 + 1.5 * (step / self.steps) ** 2)


@healthy
class SwitchOfTask(Steady):
    def batch(self, step):
        return self.sample(task=int(step >= ONSET))


@healthy
class SwitchAndBack(Steady):
    """The model has forgotten the first task when that returns, so older weights do better on it."""

    def batch(self, step):
        return self.sample(task=int(130 <= step % 200 < 190))


@healthy
class RotatingTasks(Steady):
    def batch(self, step):
        return self.sample(task=step // 50 % 3)


@healthy
class SortedStretches(Steady):
    """Now and then a dozen batches hold one class, with a low loss, and the model forgets the other classes."""

    def make_optimizers(self):
        return [torch.optim.SGD(self.net.parameters(), 0.3, 0.9)]

    def batch(self, step):
        x, y = self.sample(rows=512)
        is_sorted = step > 150 and 2 <= step % 85 < 14
        chosen = y.argmax(1) == step // 85 % WIDTH if is_sorted else slice(None)
        return [x[chosen][:64], y[chosen][:64]]

    def loss(self, batch, step):
        return F.cross_entropy(self.net(batch[0]), batch[1].argmax(1))


@healthy
class TermThatPauses(Steady):
    """`training_step` counts its own calls. The weights from before the pause do better once the term is back."""

    calls, rate = 0, 3e-2

    def loss(self, batch, step):
        self.calls += 1
        weight = 0 if 230 < self.calls < 290 else 10
        return super().loss(batch, step) + weight * self.net(batch[0])[:, :4].square().mean()


@healthy
class LargerTargets(Steady):
    is_extreme = True

    def batch(self, step):
        x, y = self.sample()
        return [x, y * (10 if step >= ONSET else 1)]


@healthy
class TermByStep(Steady):
    def loss(self, batch, step):
        return super().loss(batch, step) + (step >= ONSET) * self.net(batch[0]).abs().mean() * 3


@healthy
class TermByAttribute(Steady):
    """Older weights are smaller, and so do better under the penalty that joins."""

    penalty, rate = 0.0, 3e-3

    def loss(self, batch, step):
        return super().loss(batch, step) + self.penalty * sum(each.square().sum() for each in self.net.parameters())

    def after(self, step):
        self.penalty = 0.1 * (step >= ONSET)


@healthy
class LazyPenalty(Steady):
    def loss(self, batch, step):
        if step % 16:
            return super().loss(batch, step)
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
        return super().loss(batch, step) + 16 * 0.05 * slope.square().sum(1).mean()


@healthy
class WarmRestarts(Steady):
    rate = 0.1

    def make_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 100)


@healthy
class SharpRestarts(WarmRestarts):
    """It starts from good weights. A restart undoes all that the low rate had gained, on every batch."""

    rate, rows = 0.05, 128

    def build(self):
        self.original = mlp().requires_grad_(False)
        return copy.deepcopy(self.original).requires_grad_(True)

    def make_optimizers(self):
        return [torch.optim.AdamW(self.net.parameters(), self.rate, (0.9, 0.95))]

    def sample(self, rows=None):
        x = torch.randn(rows or self.rows, WIDTH)
        return [x, self.original(x) + 0.03 * torch.randn_like(x)]

    def make_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0 if step % 260 < 120 else 0.01)


@healthy
class OneCycle(Steady):
    def make_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.steps + 1, pct_start=0.7)


@healthy
class TenfoldRate(Steady):
    """For a while its loss is ten times as high on every batch, and it recovers when the rate falls."""

    rate = 2e-2

    def make_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 10 if 250 <= step < 330 else 1)


@healthy
class NegativeLoss(Steady):
    def build(self):
        return mlp(outputs=2 * WIDTH)

    def loss(self, batch, step):
        mean, log_variance = self.net(batch[0]).chunk(2, 1)
        return (log_variance + (batch[1] - mean).square() / log_variance.exp()).mean()


@healthy
class ShortLastBatch(Steady):
    rows, noise, rate = 128, 0.5, 3e-2

    def batch(self, step):
        return self.sample(rows=1 if step % 70 == 69 else None)


@healthy
class Overfitting(Steady):
    """It learns 64 rows of noise by heart, until its loss is tiny and restless."""

    rate, noise = 3e-2, 1

    def build(self):
        self.data = self.sample(rows=64)
        return nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, WIDTH))

    def batch(self, step):
        return [each[step % 2 :: 2] for each in self.data]


@healthy
class DropoutAndBatchNorm(HarderBlocks):
    def build(self):
        return mlp(WIDTH, WIDTH, nn.BatchNorm1d(16), nn.Dropout(0.2))


@healthy
class WritesToItsBatch(HarderBlocks):
    def loss(self, batch, step):
        targets = batch.pop()
        return F.mse_loss(self.net(batch[0].mul_(2)), targets)


@healthy
class TinyBatches(Steady):
    """A classifier that is mostly sure, and now and then wrong."""

    rows = 2

    def loss(self, batch, step):
        return F.cross_entropy(3 * self.net(batch[0])[:, :2], (batch[1][:, 0] > 0).long())


@healthy
class SparseRewards(Steady):
    """One batch in twenty has a reward. The others have only a small bonus for entropy."""

    is_extreme = True

    def batch(self, step):
        return [*self.sample(), (torch.rand(()) < 0.05).float()]

    def loss(self, batch, step):
        logs = self.net(batch[0]).log_softmax(1)
        return batch[2] * F.nll_loss(logs, batch[1].argmax(1)) + 0.001 * (logs.exp() * logs).sum(1).mean()


@healthy
class PolicyGradient(Steady):
    """It must choose three actions right for a reward, so its loss rises for as long as the rewards do."""

    rows = 128

    def build(self):
        return mlp(outputs=3 * 5)

    def loss(self, batch, step):
        policy = torch.distributions.Categorical(logits=self.net(batch[0]).unflatten(1, (3, 5)))
        actions = policy.sample()
        rewards = (actions == (batch[1][:, :3] > 0)).all(1)
        return -(policy.log_prob(actions).sum(1) * rewards).mean()


@healthy
class SteadyPolicyGradient(PolicyGradient):
    """Its large batches leave no noise in which the rise could hide."""

    rows, rate = 2048, 3e-3


@healthy
class MovingTarget(Steady):
    """Like Q-learning, it chases a copy of itself, and its values grow."""

    def build(self):
        self.target = mlp()
        return mlp()

    def loss(self, batch, step):
        return F.mse_loss(self.net(batch[0]), batch[1] + 0.95 * self.target(batch[0]).detach())

    def after(self, step):
        if step % 60 == 59:
            self.target.load_state_dict(self.net.state_dict())


@healthy
class Gan(Steady):
    def build(self):
        self.critic = mlp(outputs=1)
        return mlp()

    def make_optimizers(self):
        return [torch.optim.Adam(each.parameters(), self.rate, (0.5, 0.999)) for each in (self.critic, self.net)]

    def losses(self, batch, step):
        fake = self.net(torch.randn_like(batch[0]))
        yield F.softplus(-self.critic(batch[1] + 1)).mean() + F.softplus(self.critic(fake.detach())).mean()
        yield F.softplus(-self.critic(self.net(torch.randn_like(batch[0])))).mean()


@healthy
class WassersteinGan(Gan):
    def losses(self, batch, step):
        fake, real = self.net(torch.randn_like(batch[0])).detach(), (batch[1] + 1).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(real).sum(), real, create_graph=True)
        yield self.critic(fake).mean() - self.critic(real).mean() + slope.square().sum(1).mean()
        yield -self.critic(self.net(torch.randn_like(batch[0]))).mean()


@healthy
class SmallerBatches(Steady):
    """Its batches shrink to an eighth, so the weights get more restless on the same data."""

    rows, noise, rate = 64, 0.3, 2e-2

    def batch(self, step):
        return self.sample(rows=8 if step >= ONSET + 30 else None)


@healthy
class Denoising(Steady):
    """Like a diffusion model, it draws one level of noise for each batch, and its loss follows that."""

    def loss(self, batch, step):
        level = torch.rand(()) ** 3
        return F.mse_loss(self.net(batch[0] + 3 * level * torch.randn_like(batch[0])), batch[1])


@healthy
class LateAlternation(Steady):
    """Two tasks begin to take turns, and the first comes back just as each snapshot is taken."""

    def batch(self, step):
        return self.sample(task=int(step >= 150 and step % 100 >= 48 and step % 100 < 98))


@healthy
class DriftingTask(Steady):
    """Its task turns slowly into another, and then jumps back."""

    def batch(self, step):
        x, share = torch.randn(self.rows, WIDTH), max(step % 280 - 120, 0) / 160
        return [x, torch.tanh(x @ self.tasks[0].lerp(self.tasks[1], share)) + self.noise * torch.randn_like(x)]


@healthy
class AnnealedPenalty(Steady):
    """The weight of a term grows and falls back in cycles, as that of a VAE's prior does."""

    def loss(self, batch, step):
        return super().loss(batch, step) + 2 * (step % 170) / 170 * self.net(batch[0]).square().mean()


@healthy
class ThawedLayer(Steady):
    """Its first layer begins to train late, with no warm-up."""

    rate = 5e-2

    def loss(self, batch, step):
        hidden = self.net[:-1](batch[0])
        return F.mse_loss(self.net[-1](hidden if step >= ONSET + 40 else hidden.detach()), batch[1])


@sick
class BadRows(Steady):
    def batch(self, step):
        x, y = self.sample()
        y[0] *= 1000 if step >= ONSET and step % 90 == ONSET % 90 else 1
        return [x, y]


class Damaged(Steady):
    def damage(self, weight):
        raise NotImplementedError

    def after(self, step):
        if step == ONSET + 50:
            self.damage(self.net[-1].weight.data)


@sick
class BlownUp(Damaged):
    def damage(self, weight):
        weight.mul_(100)


@sick
class Scrambled(Damaged):
    """Its loss goes back only to about that of the untrained model."""

    def damage(self, weight):
        weight.copy_(weight.flip(0))


@sick
class NanWeights(Damaged):
    def damage(self, weight):
        weight[0, 0] = math.nan


@sick
class BlownUpAmongBursts(BlownUp):
    def batch(self, step):
        return self.sample(noise=1 if step >= 100 and step % 60 < 3 else None)


@sick
class BlownUpAfterASwitch(BlownUp):
    def batch(self, step):
        return self.sample(task=int(step < ONSET - 50))


@sick
class SlowDivergence(Steady):
    rate, growth = 3e-3, 1.02

    def after(self, step):
        if step >= ONSET:
            self.net[-1].weight.data.mul_(self.growth)


class FasterDivergence(SlowDivergence):
    growth = 1.05


@sick
class RateJumps(Steady):
    """A faulty schedule gives a huge rate for three steps."""

    def make_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1000 if 0 <= step - ONSET - 50 < 3 else 1)


@sick
class Erased(Damaged):
    def damage(self, weight):
        weight.zero_()


@sick
class NoisyWeights(Steady):
    """The damage builds up over five steps."""

    def after(self, step):
        if 0 <= step - ONSET - 70 < 5:
            self.net[0].weight.data.add_(0.3 * torch.randn_like(self.net[0].weight))


@sick
class LostMoments(Steady):
    """Adam's second moments are wiped, so its next steps are far too large."""

    def after(self, step):
        if step == ONSET + 30:
            for state in self.made[0].state.values():
                state["exp_avg_sq"].zero_()
                state["exp_avg"].mul_(30)


@sick
class ScrambledInHarderData(Scrambled):
    def batch(self, step):
        return self.sample(noise=0.4 if 140 <= step < 300 else None)
