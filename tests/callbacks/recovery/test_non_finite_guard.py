"""A NaN on any one rank costs all ranks one step, and nothing else."""

from functools import partial

import pytest
import torch
from torch import nn

import lightning_ballast as lb
from tests.support import plain_recovery
from tests.support.faulty import NAN, FaultyNet, FaultyRamp
from tests.support.models import Ramp, TwoPlayers, filled
from tests.support.running import (
    ALL_SETUPS,
    HALF_VARIANTS,
    ZERO,
    Metrics,
    assert_close,
    at,
    fit,
    full_weights,
    incidents,
    leftovers,
    local_moments,
    logged_messages,
    on_engines,
    rank,
    saved_average,
)


@on_engines(*ALL_SETUPS)
def test_a_nan_on_one_rank_equals_the_plain_loop_without_that_batch(engine):
    model, ema, seen = FaultyNet(5, faults={0: NAN, 2: NAN}), lb.EMA(0.5), []
    look = at("on_train_batch_end", lambda trainer, _: seen.append((full_weights(trainer), local_moments(trainer))))
    trainer = fit(engine, model, [look, ema, lb.NonFiniteGuard(), lb.GradientClip()])
    expected = plain_recovery.train(5, skipped=(0, 2), clip=True)
    assert_close(seen[2], seen[1], 0)
    assert_close(full_weights(trainer), expected.weights)
    assert_close(saved_average(ema), expected.average)
    assert model.net.tokens.forwards == 3
    assert not leftovers(trainer)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "options"),
    [(engine, {"precision": "bf16-mixed"}) for engine in (*ZERO, "fsdp1", *HALF_VARIANTS)]
    + [(engine, {"loss_scale": 16}) for engine in ("single", "ddp", "fsdp1", "fsdp2", *ZERO)]
    + [("zero2", {"precision": "bf16-mixed", "config": {"bf16": {"enabled": True, "check_grad_overflow": False}}})]
    + [("ddp", {"strategy_options": {"gradient_as_bucket_view": True}})],
    ids=str,
)
def test_a_bad_loss_is_skipped_in_16_bit_even_if_its_gradients_are_fine(engine, options):
    class BadLoss(FaultyRamp):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss + (torch.inf if batch_idx == 3 and rank() == 0 else 0)

    guard, ema = lb.NonFiniteGuard(), lb.EMA(0.5)
    trainer = fit(engine, BadLoss(6, faults={1: NAN}), [guard, ema], **options)
    assert_close([full_weights(trainer)["body.w"], saved_average(ema)["body.w"]], [filled(4), filled(3.0625)], 0)
    assert guard.num_skipped == 2


@on_engines("single", "ddp", "fsdp1", "fsdp2")
def test_a_fused_optimizer_with_a_scaler(engine):
    optimizer = partial(torch.optim.AdamW, lr=1.0, weight_decay=0, fused=True)
    model = FaultyRamp(6, faults={1: NAN}, overflow_at=[3], optimizer=optimizer)
    trainer = fit(engine, model, [lb.NonFiniteGuard()], loss_scale=16)
    assert_close(full_weights(trainer)["body.w"], filled(4), 1e-4)


@on_engines("ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3", "zero2-offload", "zero3-offload")
def test_one_bad_micro_batch_costs_its_whole_step(engine):
    model = FaultyNet(8, faults={2: NAN, 5: NAN})
    trainer = fit(engine, model, [lb.NonFiniteGuard()], accumulate_grad_batches=2)
    expected = plain_recovery.train(4, skipped=(1, 2), accumulate=2)
    assert_close(full_weights(trainer), expected.weights)


class Normalised(Ramp):
    def __init__(self, bad_rank):
        super().__init__(3)
        self.norm, self.bad_rank = nn.BatchNorm1d(5), bad_rank

    def forward(self, x=None):
        return self.norm(super().forward() * torch.tensor([[1.0], [2.0]], device=self.one().device) + (x or 0))

    def training_step(self, batch, batch_idx):
        return self(torch.inf if (batch_idx, rank()) == (1, self.bad_rank) else 0)[0].sum()


@pytest.mark.parametrize("bad_rank", [0, 1])
@on_engines("ddp", "fsdp1", "fsdp2", "zero3")
def test_batchnorm_statistics_are_put_back(engine, bad_rank):
    model, seen = Normalised(bad_rank), []
    look = at("on_train_batch_end", lambda _, module: seen.append([b.clone() for b in module.norm.buffers()]))
    fit(engine, model, [lb.NonFiniteGuard(), lb.EMA(0.5), look])
    assert_close(seen[1], seen[0], 0)
    assert model.norm.num_batches_tracked == 2
    assert model.seen["validate"][0].isfinite().all()


@on_engines("ddp", "fsdp2", "zero3")
def test_the_message_names_the_step_the_ranks_and_the_parameters(engine, tmp_path):
    metrics = Metrics()
    with logged_messages() as messages:
        fit(engine, FaultyRamp(faults={2: NAN}), [lb.NonFiniteGuard()], logger=metrics, default_root_dir=tmp_path)
    told = "Step 2 was skipped: the loss is not finite. It came with batch 2 of epoch 0, on rank 1."
    assert messages == ([] if rank() else [told])
    (incident,) = incidents(tmp_path)
    assert incident | {"time": 0, "run_start": 0} == {
        "time": 0,
        "run_start": 0,
        "step": 2,
        "optimizer": 0,
        "epoch": 0,
        "batch": 2,
        "losses": {"1": "nan"},
        "modules": ["body"],
        "kind": "skip",
        "count": 1,
        "message": told,
        "ranks": [1],
        "parameters": ["body.w"],
    }
    assert metrics["incidents/skip"] == [1]


@pytest.mark.parametrize(("options", "skips"), [({"max_consecutive": 3}, 3), ({"action": "raise"}, 1)], ids=str)
@on_engines("single", "ddp", "fsdp1", "zero2")
def test_all_ranks_raise_together_with_the_good_state_in_place(engine, options, skips):
    model, guard, ema = FaultyRamp(9, faults=dict.fromkeys(range(2, 9), NAN)), lb.NonFiniteGuard(**options), lb.EMA()
    with pytest.raises(lb.NonFiniteError, match=f"Step {1 + skips} was skipped"):
        fit(engine, model, [guard, ema], precision="bf16-mixed")
    assert (guard.num_skipped, ema.num_updates) == (skips, 2)
    assert_close(full_weights(model.trainer)["body.w"], filled(2), 0)


def test_the_modules_hook_and_the_trainers_clipping_still_get_the_gradients():
    model, norms = FaultyRamp(faults={1: NAN}), []
    model.on_before_optimizer_step = lambda _: norms.append(model.body.w.grad.norm())
    fit("single", model, [lb.NonFiniteGuard()], gradient_clip_val=0.5, gradient_clip_algorithm="value")
    assert [norm.isnan() for norm in norms] == [False, True, False, False]
    assert_close(model.body.w.data, filled(1.5), 0)


def test_a_good_step_resets_the_limit():
    guard = lb.NonFiniteGuard(max_consecutive=2)
    fit("single", FaultyRamp(6, faults={0: NAN, 2: NAN, 4: NAN}), [guard])
    assert guard.num_skipped == 3


class Overflowing(Ramp):
    """A finite loss, with infinite gradients in the first batches."""

    def __init__(self, batches, bad_batches):
        super().__init__(batches)
        self.bad_batches = bad_batches

    def training_step(self, batch, batch_idx):
        w = self().float()
        w.register_hook(lambda gradient: gradient * (torch.inf if batch_idx < self.bad_batches else 1))
        return -w.sum()


@on_engines("single", "ddp", "fsdp1", "fsdp2", "zero2", "zero3")
def test_overflow_is_routine_while_the_scaler_can_answer(engine, tmp_path):
    callbacks = [lb.NonFiniteGuard("raise"), lb.SpikeRollback()]
    trainer = fit(engine, Overflowing(7, 3), callbacks, loss_scale=64, default_root_dir=tmp_path)
    assert_close(full_weights(trainer)["body.w"], filled(4), 0)
    assert [each["kind"] for each in incidents(tmp_path)] == ["overflow"] * 3
    assert incidents(tmp_path)[-1]["loss_scale"] < 64


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("engine", "last_step"), [("ddp", 5), ("zero2", 41)])
def test_a_scaler_that_never_recovers_is_a_failure(engine, last_step):
    options = {"strategy_options": {"loss_scale": 16}} if engine == "zero2" else {}  # a fixed scale
    with pytest.raises(lb.NonFiniteError, match=f"Step {last_step} was.*scaler has not recovered"):
        fit(engine, Overflowing(99, 99), [lb.NonFiniteGuard(max_consecutive=2)], loss_scale=16, **options)


@on_engines("single", "fsdp1", "fsdp2")
def test_with_two_optimizers_only_the_bad_one_skips(engine):
    model = TwoPlayers()
    model.critic.register_forward_hook(lambda _, __, w: w * (NAN if model.trainer.global_step == 3 else 1))
    weights = full_weights(fit(engine, model, [lb.NonFiniteGuard()]))
    assert_close(list(weights.values()), [torch.tensor([-12.0, -16.0]), torch.tensor([-0.9, -1.2])])


def test_an_incident_after_a_line_that_was_cut_short_is_whole(tmp_path):
    path = tmp_path / "ballast_incidents.jsonl"
    path.write_text('{"cut')
    fit("single", FaultyRamp(faults={1: NAN}), [lb.NonFiniteGuard()], default_root_dir=tmp_path)
    assert [line[:7] for line in path.read_text().splitlines()] == ['{"cut', '{"time"']


def test_refusals():
    with pytest.raises(lb.UnsupportedError, match="L-BFGS"):
        fit("single", Ramp(optimizer=torch.optim.LBFGS), [lb.NonFiniteGuard()])
    with pytest.raises(lb.ConfigurationError, match="'skip', 'raise'; got 'warn'"):
        lb.NonFiniteGuard("warn")


@pytest.mark.parametrize("kind", [float, torch.Tensor.detach])
def test_a_nan_does_not_live_on_in_a_running_mean_that_is_a_plain_attribute(kind):
    class WithBaseline(Ramp):
        baseline = None

        def training_step(self, batch, batch_idx):
            reward = torch.tensor(torch.nan if batch_idx == 1 else 1.0)
            self.baseline = kind(reward if self.baseline is None else (self.baseline + reward) / 2)
            return self.baseline * super().training_step(batch, batch_idx)

    trainer = fit("single", WithBaseline(), [guard := lb.NonFiniteGuard()])
    assert guard.num_skipped == 1
    assert_close(full_weights(trainer)["body.w"], filled(3))


def test_an_attention_mask_that_was_cached_in_a_skipped_step_stays_with_its_length():
    class WithMask(Ramp):
        def training_step(self, batch, batch_idx):
            if getattr(self, "length", 0) < (length := 3 if batch_idx else 2):
                self.length, self.mask = length, torch.full((length, length), -torch.inf).triu(1)
            return super().training_step(batch, batch_idx) * (torch.nan if batch_idx == 1 else 1)

    fit("single", model := WithMask(), [guard := lb.NonFiniteGuard()])
    assert (guard.num_skipped, len(model.mask)) == (1, model.length)
