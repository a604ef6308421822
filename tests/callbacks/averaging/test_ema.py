"""What the average holds."""

import pytest
import torch
from torch import nn

import lightning_ballast as lb
from tests.support import plain
from tests.support.models import Linear, Net, Ramp, TwoPlayers, Vector, filled
from tests.support.running import (
    TORCH_ENGINES,
    ZERO,
    assert_close,
    at,
    collectives_added_to_a_step,
    collectives_so_far,
    fit,
    from_all_ranks,
    full_weights,
    logged_messages,
    on_engines,
    rank,
    saved_average,
)


class RampWithBuffers(Ramp):
    def __init__(self):
        super().__init__()
        self.register_buffer("number", torch.zeros(1))
        self.register_buffer("count", torch.zeros(1, dtype=torch.long))
        self.register_buffer("mask", torch.tensor([-torch.inf]))
        self.register_buffer("lowest", torch.tensor([torch.inf]))
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def training_step(self, batch, batch_idx):
        self.number += 1
        self.count += 1
        self.cache += 1
        self.lowest.clamp_(max=7)
        return super().training_step(batch, batch_idx)

    def probe(self):
        return torch.cat([self()[:1], self.number, self.count, self.mask, self.lowest, self.cache])


class RampWithExtras(Ramp):
    """`late` starts frozen. `teacher` has gradients on, but is in no optimizer."""

    def __init__(self):
        super().__init__()
        self.late, self.teacher = Vector(5), Vector(100)
        self.frozen = Vector(100).requires_grad_(False)

    def forward(self):
        return (self.body(self.one()) + self.late(self.one())) if self.training else self.late(self.one())

    def configure_optimizers(self):
        return torch.optim.SGD([self.body.w, self.late.w, self.frozen.w], lr=1.0)


def bytes_during_fit(engine, model, ema, *callbacks, **options):
    sizes = []
    fit(engine, model, [ema, *callbacks, at("on_train_batch_end", lambda *_: sizes.append(ema.local_bytes))], **options)
    return from_all_ranks(sizes)


@on_engines()
def test_each_rank_keeps_only_its_share(engine):
    ema = lb.EMA(0.5)
    sizes = [of_rank[-1] for of_rank in bytes_during_fit(engine, Ramp(), ema)]
    assert_close(saved_average(ema), {"body.w": filled(3.0625)}, 0)
    assert sum(sizes) == 5 * 4
    assert engine == "single" or max(sizes) <= 4 * 4  # ZeRO-1 and 2 pad 5 elements to 8


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("placement", ["sharded", "rank0"])
@on_engines("ddp", "tp", "zero0")
def test_placement_changes_the_memory_and_not_the_result(engine, placement, device):
    model, ema, expected = Net(), lb.EMA(0.5, placement=placement, device=device), plain.train(6)
    first, second = (of_rank[-1] for of_rank in bytes_during_fit(engine, model, ema, val_check_interval=3))
    assert_close(model.seen["validate"][-1], expected.output(averaged=True))
    assert_close(saved_average(ema), expected.average)
    assert first + second == 4 * sum(tensor.numel() for tensor in expected.average.values())
    if engine != "tp" and placement == "rank0":
        assert second == 0
    elif engine != "tp":
        assert abs(first - second) <= 4 * (2 * 7 + 3)  # a row to either side of the cut, and rank 0's buffer


@on_engines("ddp", "fsdp1", "fsdp2", "tp", "zero2", "zero3")
def test_averaging_and_clipping_share_the_steps_one_collective(engine):
    def collectives(*callbacks):
        marks = []
        mark = [at(hook, lambda *_: marks.append(collectives_so_far())) for hook in ("on_train_start", "on_train_end")]
        fit(engine, Net(4), [*callbacks, *mark], limit_val_batches=0)
        return marks[1] - marks[0]

    expected = collectives() + 4 * collectives_added_to_a_step()
    assert collectives(lb.EMA(after_fit="live")) == expected
    # The epoch's end asks about signals by itself.
    assert collectives(lb.EMA(after_fit="live"), lb.GradientClip()) == expected + 1
    assert collectives(lb.GradientClip(lb.rules.ByValue(1))) == expected + 1


SCHEDULES = {
    "half-life": ({"decay": lb.rules.HalfLife(3)}, {"decay": lambda n: 2 ** (-1 / 3)}),
    "warm-up": ({"decay": lb.rules.WarmupDecay(0.3)}, {"decay": lambda n: min(0.3, (1 + n) / (10 + n))}),
    "stride": ({"decay": 0.9, "every_n_steps": 3, "start_step": 2}, {"decay": lambda n: 0.9, "every": 3, "start": 2}),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@on_engines("single", "fsdp2", "zero2")
def test_schedules(engine, schedule):
    options, plain_options = SCHEDULES[schedule]
    model, ema, expected = Net(9), lb.EMA(**options), plain.train(9, **plain_options)
    fit(engine, model, [ema])
    assert_close(saved_average(ema), expected.average)
    assert_close(model.seen["validate"][-1], expected.output(averaged=True))


@on_engines("single", "fsdp2")
def test_a_small_step_is_not_lost_to_16_bit_weights(engine, tmp_path):
    """The weight jumps from 1 to 2 and stays. A bf16 average would stay at 1, and must not become one on resume."""
    path = tmp_path / "half.ckpt"

    def run(steps, ckpt_path):
        model, ema = Linear([-1.0] * 5, batches=steps), lb.EMA(0.999)
        model.body.w.data.fill_(1)
        hold = at("on_train_batch_end", lambda trainer, _: trainer.optimizers[0].param_groups[0].update(lr=0.0))
        options = {"precision": "bf16-true", "val_check_interval": 100}
        fit(engine, model, [ema, hold], ckpt_path=ckpt_path, max_steps=steps, max_epochs=-1, **options).save_checkpoint(
            path
        )
        return saved_average(ema)["body.w"]

    steps = 1000 if engine == "single" else 200
    run(steps // 2, None)
    average = run(steps, path)
    assert average.dtype == torch.float32
    assert_close(average, filled(1.6323 if steps == 1000 else 2 - 0.999**200), 5e-5)


def test_a_float64_model_has_a_float64_average():
    ema = lb.EMA(0.5)
    fit("single", Ramp(), [ema], precision="64-true")
    torch.testing.assert_close(saved_average(ema)["body.w"], filled(3.0625).double(), rtol=0, atol=0)


@on_engines()
def test_accumulation_makes_one_update_a_step(engine):
    ema = lb.EMA(0.5)
    fit(engine, Ramp(16), [ema], accumulate_grad_batches=4)
    assert ema.num_updates == 4
    assert_close(saved_average(ema)["body.w"], filled(3.0625), 0)


@pytest.mark.parametrize(("policy", "number"), [("average", 3.0625), ("copy", 4)])
@on_engines()
def test_buffers(engine, policy, number):
    model = RampWithBuffers()
    fit(engine, model, [lb.EMA(0.5, buffers=policy, after_fit="live")], val_check_interval=2)
    assert_close(model.seen["validate"][-1], torch.tensor([3.0625, number, 4, -torch.inf, 7, 4]), 0)
    assert model.number.item() == 4


@on_engines("single", "ddp")
def test_a_buffer_that_changes_shape_keeps_its_live_values(engine):
    grow = at("on_after_backward", lambda _, module: setattr(module, "number", module.number.repeat(2)))
    with logged_messages() as messages:
        fit(engine, RampWithBuffers(), [ema := lb.EMA(0.5), grow], limit_train_batches=2, limit_val_batches=0)
    assert saved_average(ema).keys() == {"body.w", "lowest"}
    assert ["number vanish or change their shape" in message for message in messages] == [True] * (rank() == 0)


def test_tied_weights_are_averaged_once():
    model, ema = Ramp(1), lb.EMA(0.5)
    model.twin = Vector(5)
    model.twin.w = model.body.w
    fit("single", model, [ema])
    assert_close(saved_average(ema), {"body.w": filled(0.5)}, 0)
    assert ema.state_dict()["aliases"] == {"twin.w": "body.w"}


@on_engines()
def test_excluded_names_keep_their_live_values(engine):
    model, ema, expected = Net(), lb.EMA(0.5, exclude=["net.blocks.0", "*.head.*", "*.level"]), plain.train(6)
    fit(engine, model, [ema])
    averaged = {name: tensor for name, tensor in expected.average.items() if name.startswith("net.blocks.1")}
    assert_close(saved_average(ema), averaged)
    expected.average = expected.model.state_dict() | averaged
    assert_close(model.seen["validate"][-1], expected.output(averaged=True))


@on_engines(*TORCH_ENGINES)
def test_a_weight_costs_no_memory_until_it_trains(engine):
    model, ema = RampWithExtras(), lb.EMA(0.5)
    thaw = at("on_train_batch_start", lambda trainer, module: module.late.requires_grad_(trainer.global_step >= 2))
    options = {"strategy_options": {"find_unused_parameters": True}} if engine == "ddp" else {}
    model.on_train_start = lambda: model.late.requires_grad_(False)
    sizes = bytes_during_fit(engine, model, ema, thaw, **options)
    assert [sum(of_step) for of_step in zip(*sizes, strict=True)] == [20, 20, 40, 40]
    assert_close(saved_average(ema), {"body.w": filled(3.0625), "late.w": filled(1.25)}, 0)
    assert_close(model.seen["validate"][-1], filled(1.25), 0)


@on_engines(*ZERO)
def test_a_frozen_weight_costs_no_memory_under_deepspeed(engine):
    ema = lb.EMA()
    fit(engine, Net(1), [ema], precision="bf16-mixed")
    assert set(saved_average(ema)) == set(plain.train(1).average)


def test_a_parameter_group_that_is_added_later_joins_the_average():
    def add_group(trainer, module):
        if trainer.global_step == 2:
            module.late.w.grad = None
            trainer.optimizers[0].add_param_group({"params": [module.late.w]})

    model, ema = RampWithExtras(), lb.EMA(0.5)
    model.configure_optimizers = lambda: torch.optim.SGD([model.body.w], lr=1.0)
    fit("single", model, [ema, at("on_train_batch_start", add_group)])
    assert_close(saved_average(ema), {"body.w": filled(3.0625), "late.w": filled(1.25)}, 0)


@on_engines("single", "ddp")
def test_weights_whose_storage_is_replaced_are_still_followed(engine):
    def replace(trainer, module):
        module.body.w.data = module.body.w.data.clone()

    ema = lb.EMA(0.5)
    fit(engine, Ramp(), [ema, at("on_train_batch_start", replace)])
    assert_close(saved_average(ema)["body.w"], filled(3.0625), 0)


class ChannelsLast(Ramp):
    def __init__(self):
        super().__init__()
        self.body.w = nn.Parameter(torch.arange(36.0).view(3, 3, 2, 2).to(memory_format=torch.channels_last))

    def training_step(self, batch, batch_idx):
        return -self().sum()


@on_engines("ddp")
def test_channels_last_weights_are_shared_out(engine):
    model = ChannelsLast()
    trainer = fit(engine, model, [lb.EMA(0.5)], val_check_interval=2)
    assert_close(model.seen["validate"][-1], torch.arange(36.0).view(3, 3, 2, 2) + 3.0625, 0)
    assert_close(full_weights(trainer)["body.w"], torch.arange(36.0).view(3, 3, 2, 2) + 4, 0)


@pytest.mark.parametrize(("exclude", "updates"), [((), 4), ("critic", 2)])
@on_engines(*TORCH_ENGINES)
def test_the_average_ticks_once_for_a_batch_that_changed_its_weights(engine, exclude, updates):
    options = {"strategy_options": {"find_unused_parameters": True}} if engine == "ddp" else {}
    model, ema = TwoPlayers(generator_every=2), lb.EMA(0.5, exclude=exclude)
    trainer = fit(engine, model, [ema], **options)
    assert (trainer.global_step, ema.num_updates) == (6, updates)
    # The generator has moved 1, 1, 2, 2 times its gradient after the four batches.
    assert_close(model.seen["validate"][-1][0], -torch.tensor([3.0, 4.0]) * (1.25 if exclude else 1.6875))


def test_a_second_fit_goes_on_with_the_average_of_the_same_model():
    model, ema = Ramp(2), lb.EMA(0.5)
    fit("single", model, [ema])
    fit("single", model, [ema])
    assert_close(saved_average(ema)["body.w"], filled(3.0625), 0)


def test_another_model_does_not_inherit_the_average():
    ema = lb.EMA(0.5)
    fit("single", Ramp(4), [ema])
    with logged_messages() as messages:
        fit("single", Ramp(2), [ema])
    assert_close(saved_average(ema)["body.w"], filled(1.25), 0)
    assert "another model" in messages[0]
