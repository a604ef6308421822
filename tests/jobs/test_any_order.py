"""The order of the callbacks in the list changes nothing."""

import copy
from itertools import combinations, permutations

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_ballast as lb
from tests.support.running import fit, leftovers


class Noise(lb.StepCallback):
    """A user's callback that takes part in both things that features share: the random numbers and the rate."""

    def before_update(self, step):
        step.scale_rate(0.7)
        self.drawn = torch.rand(())

    def after_update(self, step):
        if step.applied:
            step.host.module.head.bias.add_(0.01 * (self.drawn + torch.rand(())))


MAKERS = {
    lb.BlackBox: lambda folder: lb.BlackBox(folder),
    lb.Checkpoints: lambda folder: lb.Checkpoints(folder, every_n_steps=4),
    lb.EMA: lambda _: lb.EMA(0.5),
    lb.EMATeacher: lambda _: lb.EMATeacher(),
    lb.EmbeddingCache: lambda _: lb.EmbeddingCache("student"),
    lb.ExactResume: lambda _: lb.ExactResume(1),
    lb.GlobalBatch: lambda _: lb.GlobalBatch(4, weight=lambda batch: 1 + (batch[0] > 0.5).sum()),
    lb.GradientClip: lambda _: lb.GradientClip(),
    lb.InputNormalizer: lambda _: lb.InputNormalizer({0: "fit"}),
    lb.LayerFreezer: lambda _: lb.LayerFreezer({"student": 1}, warmup_steps=3),
    lb.LayerStats: lambda _: lb.LayerStats(2),
    lb.NonFiniteGuard: lambda _: lb.NonFiniteGuard(),
    lb.PostHocEMA: lambda folder: lb.PostHocEMA(folder),
    lb.Preemption: lambda folder: lb.Preemption(folder),
    lb.Protection: lambda folder: lb.Protection(folder),
    lb.ReplicaCheck: lambda _: lb.ReplicaCheck(2),
    lb.SpikeRollback: lambda _: lb.SpikeRollback(100, lr_factor=0.5, lr_cut_steps=3),
    lb.StepCallback: lambda _: Noise(),
    lb.StepTimer: lambda _: lb.StepTimer(2),
    lb.UnusedParameters: lambda _: lb.UnusedParameters(),
    lb.Watchdog: lambda _: lb.Watchdog(),
}


class Job(LightningModule):
    """It augments on the device and has dropout. `faults` maps a batch's index to what is added to its loss."""

    def __init__(self, faults=()):
        super().__init__()
        torch.manual_seed(0)
        self.student = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
        self.teacher, self.head = copy.deepcopy(self.student).requires_grad_(False), nn.Linear(4, 1)
        self.faults, self.drawn, self.rates = dict(faults), [], []

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.arange(48.0).view(24, 2) / 48), 4, shuffle=True)

    def draw(self):
        self.drawn.append(torch.rand(()).item())
        return self.drawn[-1]

    def on_before_batch_transfer(self, batch, _):
        return [batch[0] + 0.1 * self.draw()]

    def on_after_batch_transfer(self, batch, _):
        return [batch[0] + 0.1 * self.draw()]

    def training_step(self, batch, index):
        return self.head(self.student(batch[0] * self.draw())).square().mean() + self.faults.get(index, 0)

    def configure_optimizers(self):
        groups = [{"params": self.student.parameters()}, {"params": self.head.parameters()}]
        return NotingRates(groups, self.rates)


class NotingRates(torch.optim.SGD):
    def __init__(self, groups, rates):
        super().__init__(groups, 0.1, momentum=0.5)
        self.rates = rates

    def step(self, closure):
        loss = closure()
        self.rates.append(rates_of(self))
        super().step()
        return loss


def rates_of(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def test_no_public_callback_is_left_out():
    public = (getattr(lb, name) for name in lb.__all__)
    assert MAKERS.keys() == {each for each in public if isinstance(each, type) and issubclass(each, Callback)}


OBSERVERS = [
    lb.EmbeddingCache,
    lb.LayerStats,
    lb.PostHocEMA,
    lb.Preemption,
    lb.ReplicaCheck,
    lb.StepTimer,
    lb.UnusedParameters,
    lb.Watchdog,
]
"""These change nothing in training. Without `--full`, they meet each other callback all at once."""
OTHERS = [kind for kind in MAKERS if kind not in OBSERVERS]
GROUPS = [
    *(
        pytest.param(pair, marks=[pytest.mark.exhaustive] * (not {*pair} <= {*OTHERS}))
        for pair in combinations(MAKERS, 2)
    ),
    *(pytest.param((kind, *OBSERVERS), id=f"{kind.__name__}-observers") for kind in OTHERS),
]


@pytest.mark.parametrize("group", GROUPS, ids=lambda pair: "-".join(kind.__name__ for kind in pair))
def test_a_pair_gives_the_same_in_both_orders(group, tmp_path):
    def outcome(kinds, folder):
        job = Job({1: 1e3, 4: torch.nan})
        trainer = fit("single", job, [MAKERS[kind](folder / kind.__name__) for kind in kinds])
        assert rates_of(trainer.optimizers[0]) == [0.1, 0.1]
        assert not leftovers(trainer)
        return {"weights": job.state_dict(), "rates": job.rates, "drawn": job.drawn}

    first, second = outcome(group, tmp_path / "first"), outcome(group[::-1], tmp_path / "second")
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("kinds", list(permutations([lb.LayerFreezer, lb.SpikeRollback, lb.StepCallback])))
def test_the_factors_of_a_warm_up_a_rollback_and_the_user_multiply(kinds):
    """The student thaws in step 2, after a rollback in step 1."""
    job = Job({1: 1e3})
    fit("single", job, [MAKERS[kind](None) for kind in kinds])
    warm_up, cut = [1 / 3, 2 / 3, 1, 1], [0.5, 0.5, 0.5, 1]
    expected = [[0.07 * thaw * factor, 0.07 * factor] for thaw, factor in zip(warm_up, cut, strict=True)]
    torch.testing.assert_close(job.rates[-4:], expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize("kinds", list(permutations([lb.ExactResume, lb.InputNormalizer])))
def test_the_augmentation_and_the_forward_draw_different_numbers(kinds):
    job = Job()
    fit("single", job, [MAKERS[kind](None) for kind in kinds])
    assert len(set(job.drawn[-18:])) == 18


class Failing(torch.optim.SGD):
    def step(self, closure=None):
        if closure is not None:
            closure()
        raise MemoryError


def test_a_failed_update_is_not_saved_and_leaves_the_unscaled_rate(tmp_path):
    job = Job()
    job.configure_optimizers = lambda: Failing(job.parameters(), 0.1)
    with pytest.raises(MemoryError):
        fit("single", job, [Noise(), OnExceptionCheckpoint(tmp_path, "failed")], enable_checkpointing=True)
    assert not (tmp_path / "failed.ckpt").exists()
    assert rates_of(job.trainer.optimizers[0]) == [0.1]


def test_a_loop_that_goes_on_after_it_has_that_rate_too():
    model = nn.Linear(1, 1)
    optimizer = Failing(model.parameters(), 0.1)
    with lb.Loop(model, optimizer, [Noise()]) as loop:
        with pytest.raises(MemoryError), loop.step():
            loop.backward(model(torch.ones(1)).sum())
        assert rates_of(optimizer) == [0.1]


@pytest.mark.parametrize(("factor", "rate", "words"), [(-1, 0.1, "`factor` must be"), (0.5, None, "no learning rate")])
def test_what_cannot_be_scaled_is_refused(factor, rate, words):
    class Scaling(lb.StepCallback):
        def before_update(self, step):
            step.scale_rate(factor)

    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD([{"params": model.parameters(), "lr": rate}])
    with pytest.raises(lb.ConfigurationError, match=words), lb.Loop(model, optimizer, [Scaling()]) as loop, loop.step():
        loop.backward(model(torch.ones(1)).sum())
