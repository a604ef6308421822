"""A skip, a rollback and `copy_to` cover all that `state_dict` holds, and a snapshot no more than can change."""

import copy
import math

import pytest
import torch
from torch import nn

import lightning_ballast as lb
from tests.support.regression import PROBE, WIDTH, PlainRun, Regression, adamw, mlp
from tests.support.releases import needs
from tests.support.running import assert_close, at, fit, full_weights, logged_messages, on_engines


class Odd(nn.Module):
    """Each training forward changes its state in another way, and that state shapes the output."""

    def __init__(self):
        super().__init__()
        self.inner, self.largest = mlp(), {"value": 1.0}
        self.register_buffer("late", None)
        self.register_buffer("blinking", torch.ones(2))
        self.register_buffer("growing", torch.zeros(1))

    def forward(self, inputs):
        outputs = self.inner(inputs / self.largest["value"])
        if self.training:
            mean = inputs.mean().reshape(1)
            self.largest["value"] = 0.5 * self.largest["value"] + 0.5 * inputs.abs().max().item()
            self.late = mean if self.late is None else 0.5 * (self.late + mean)
            self.blinking = mean.repeat(2) if self.blinking is None else None
            self.growing = torch.cat([self.growing, mean])
            if not hasattr(self, "registered"):
                self.register_buffer("registered", mean)
        return outputs + self.late + self.growing.sum() + self.registered + (self.blinking is None)

    def get_extra_state(self):
        return self.largest

    def set_extra_state(self, state):
        self.largest = state


def state_of(module):
    return dict(module.named_buffers()), torch.tensor(module.largest["value"])


FSDP1 = pytest.param("fsdp1", marks=needs("torch", "2.7", "A new buffer under an FSDP1 root with no parameters"))


@on_engines("single", "ddp", FSDP1, "fsdp2", "zero2", "zero3")
def test_buffers_that_come_go_and_grow_and_extra_state_are_put_back(engine):
    model = Regression(Odd, batches=13, faults={0: math.nan, 2: 1e3, 5: math.nan, 9: 1e3})
    callbacks = [lb.EMA(0.5), lb.NonFiniteGuard(), lb.SpikeRollback(100, snapshot_every=3, confirm_steps=1)]
    trainer = fit(engine, model, callbacks)
    plain = PlainRun(Odd).train([3, 4, 6, 10, 11, 12])
    assert_close(full_weights(trainer), plain.weights)
    assert_close(state_of(model.body.net), state_of(plain.model["body"].net))
    plain.model.load_state_dict(plain.model.state_dict() | plain.average)
    assert_close(model.seen["validate"], [plain.model["body"].eval()(PROBE).detach()])


def test_copy_to_gives_another_model_that_state_too():
    model, fresh, ema = Regression(Odd, batches=5), Regression(Odd).eval(), lb.EMA(0.5)
    fit("single", model, [ema])
    ema.copy_to(fresh)
    assert_close([fresh.body(PROBE).detach()], model.seen["validate"], 0)
    assert fresh.body.net.largest is not model.body.net.largest


def test_an_average_loads_into_a_module_whose_extra_state_the_checkpoint_lacks(tmp_path):
    def with_extra_state():
        (net := mlp()).add_module("noting", Noting())
        return net

    fit("single", model := Regression(batches=2), [lb.EMA(0.5)]).save_checkpoint(tmp_path / "2.ckpt")
    lb.load_averaged(tmp_path / "2.ckpt", into=(fresh := Regression(with_extra_state).eval()))
    assert_close([fresh.body(PROBE).detach()], model.seen["validate"], 0)


class Noting(nn.Identity):
    def get_extra_state(self):
        return "a note"


CONSTANTS = {
    "expanded": lambda: torch.arange(4.0).expand(3, 4),
    "sparse": lambda: torch.eye(4).to_sparse(),
    "float8": lambda: torch.arange(4.0).to(torch.float8_e4m3fn),
    "uint16": lambda: torch.arange(4).to(torch.uint16),
    "uint32": lambda: torch.arange(4).to(torch.uint32),
}


@pytest.mark.parametrize("is_parameter", [False, True], ids=["buffer", "parameter"])
@pytest.mark.parametrize("kind", CONSTANTS)
def test_tensors_of_any_kind_are_survived_found_and_exported(kind, is_parameter, tmp_path):
    def make():
        net, value = mlp(), CONSTANTS[kind]()
        if is_parameter:
            net[0].odd = nn.Parameter(value, requires_grad=False)
        else:
            net[0].register_buffer("odd", value)
        return net

    model, ema = Regression(make, faults={1: math.nan, 5: 1e3}), lb.EMA(0.5)
    trainer = fit("single", model, [ema, lb.NonFiniteGuard(), lb.SpikeRollback(100, snapshot_every=2, confirm_steps=1)])
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    exported, fresh = lb.load_averaged(lb.latest_checkpoint(tmp_path)), Regression(make)
    ema.copy_to(fresh)
    for state in (exported, fresh.state_dict()):
        assert_close(state.pop("body.net.0.odd").to_dense().float(), CONSTANTS[kind]().to_dense().float(), 0)
        assert_close(dict(state), PlainRun().train([0, 2, 6, 7]).average)


def on_a_frozen_base():
    base = nn.Sequential(nn.Linear(WIDTH, 256), nn.Tanh(), nn.Linear(256, WIDTH)).requires_grad_(False)
    return nn.Sequential(base, nn.Linear(WIDTH, WIDTH))


def going_back():
    return lb.SpikeRollback(100, snapshot_every=4, confirm_steps=1)


@on_engines("single", "ddp", "fsdp1", "fsdp2", "zero3")
def test_a_snapshot_leaves_a_frozen_base_out(engine):
    rollback, sizes = going_back(), []
    note = at("on_train_end", lambda trainer, _: sizes.append(rollback.local_bytes * trainer.world_size))
    trainer = fit(engine, Regression(on_a_frozen_base, faults={6: 1e3}), [rollback, note])
    assert_close(full_weights(trainer), PlainRun(on_a_frozen_base).train([0, 1, 2, 3, 7]).weights)
    assert sizes[0] <= 2 * 12 * (WIDTH + 1) * WIDTH < 4 * 256 * WIDTH


def test_a_base_that_is_thawed_by_hand_is_rolled_back_too():
    def thaw(optimizer, base):
        optimizer.add_param_group({"params": list(base.requires_grad_().parameters())})

    thawing = at("on_train_batch_start", lambda t, m: t.global_step == 5 and thaw(t.optimizers[0], m.body.net[0]))
    trainer = fit("single", Regression(on_a_frozen_base, batches=10, faults={7: 1e3}), [thawing, going_back()])
    plain = PlainRun(on_a_frozen_base).train(range(4))
    thaw(plain.optimizer, plain.model["body"].net[0])
    assert_close(full_weights(trainer), plain.train([8, 9]).weights, 0)


@on_engines("single", "ddp")
def test_a_frozen_weight_that_the_module_writes_to_is_noticed_and_rolled_back(engine):
    class Drifting(Regression):
        def on_train_batch_start(self, *_):
            self.body.net[0][0].bias.data.add_(0.125)

    model = Drifting(on_a_frozen_base, faults={6: 1e3})
    before = copy.deepcopy(model.body.net[0][0].bias.data)
    with logged_messages() as messages:
        fit(engine, model, [going_back()])
    assert_close(model.body.net[0][0].bias.data, before + 5 * 0.125)
    assert sum("frozen and yet change" in message for message in messages) == model.trainer.is_global_zero


def test_a_parameter_outside_the_model_is_rolled_back_with_its_optimizer():
    outside = nn.Parameter(torch.zeros(1))

    class Shifted(Regression):
        def training_step(self, *_):
            return self.loss() - outside.sum()

    fit("single", Shifted(optimizer=lambda own: adamw([*own, outside]), faults={6: 1e3}), [going_back()])
    assert outside.item() == pytest.approx(5 * 0.01, rel=1e-3)


class Positions(nn.Linear):
    """Has a cache that grows with the batches, and extra state that is part of a graph."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.cached, self.last, self.needed = 0, None, iter([1, 1, 4, 4, 4, 8, 8, 8, 8])

    def forward(self, inputs):
        if (needed := next(self.needed)) > self.cached:
            self.cached = needed
            self.register_buffer("table", torch.zeros(needed))
        self.last = super().forward(inputs) + self.table[needed - 1]
        return self.last

    def get_extra_state(self):
        return {"last": self.last}

    def set_extra_state(self, state):
        self.last = state["last"]


def parametrized_positions():
    return nn.utils.parametrize.register_parametrization(Positions(), "weight", nn.Identity())


@pytest.mark.parametrize("make", [Positions, parametrized_positions])
def test_the_length_of_a_cache_goes_back_with_it(make):
    model = Regression(make, faults={0: math.nan, 2: math.nan, 5: 1e3})
    trainer = fit("single", model, [lb.NonFiniteGuard(), going_back()])
    assert_close(full_weights(trainer), PlainRun(make).train([6, 7]).weights, 0)
