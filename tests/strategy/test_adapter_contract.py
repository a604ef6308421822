"""What every adapter promises, checked on the real engines against plain PyTorch."""

from contextlib import ExitStack

import pytest
import torch
from torch.nn import functional as F

from lightning_ballast.hosts.lightning import adapter_for
from lightning_ballast.state import OptimizerState
from tests.support import plain, plain_recovery
from tests.support.faulty import Branching
from tests.support.models import VOCABULARY, Net, Network, Ramp, global_batch
from tests.support.running import (
    ALL_SETUPS,
    HALF_VARIANTS,
    assert_close,
    at,
    collectives_so_far,
    fit,
    from_all_ranks,
    full_weights,
    local_moments,
    make_trainer,
    on_engines,
)

pytestmark = pytest.mark.every_engine


def reference():
    return torch.nn.ModuleDict({"net": Network()})


def check_shards(shards, expected, tolerance):
    assert list(shards) == list(expected)
    for name, shard in shards.items():
        assert type(shard.read().data) is torch.Tensor
        assert shard.layout.shape == expected[name].shape
        assert_close(shard.read().data, shard.layout.cut(expected[name].data), tolerance)
    layouts = from_all_ranks({name: shard.layout for name, shard in shards.items()})
    for name, full in expected.items():
        held, counted = torch.zeros(full.shape), torch.zeros(full.shape)
        for layout in (of_rank[name] for of_rank in layouts):
            layout.cut(held).add_(1)
            layout.cut(counted).add_(layout.counted)
        assert (counted == 1).all(), name
        assert (held == shards[name].layout.replicas).all(), name


@on_engines(*ALL_SETUPS)
def test_shards_tile_the_model_and_follow_its_training(engine):
    adapters, checked = [], []

    def make_adapter(trainer, module):
        before = collectives_so_far()
        adapters.append(adapter_for(trainer))
        assert adapters[0].weights["net.tokens.embed.weight"].aliases == ("net.tokens.head.weight",)
        assert collectives_so_far() == before

    def check(trainer, module):
        expected = plain.train(trainer.global_step)
        check_shards(adapters[0].weights, expected.weights, 1e-5)
        check_shards(adapters[0].buffers, dict(expected.model.named_buffers()), 0)
        assert adapters[0].optimized(trainer.optimizers[0]) >= set(expected.weights) - {"net.tokens.shift"}
        checked.append(trainer.global_step)

    callbacks = [at("on_train_start", make_adapter), at("on_train_batch_end", check), at("on_validation_end", check)]
    fit(engine, Net(2), callbacks, val_check_interval=1, num_sanity_val_steps=0)
    assert checked == [1, 1, 2, 2]


@on_engines()
def test_shards_outside_fit(engine):
    found = []
    check = at("on_test_start", lambda trainer, _: found.append(adapter_for(trainer).weights))
    make_trainer(engine, [check]).test(Net(), verbose=False)
    check_shards(found[0], dict(reference().named_parameters()), 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "precision"),
    [(engine, "32-true") for engine in ALL_SETUPS] + [(e, "bf16-mixed") for e in (*ALL_SETUPS, *HALF_VARIANTS)],
)
def test_an_edit_reaches_the_next_forward_even_after_an_evaluation(engine, precision):
    edited = reference().eval()
    for parameter in edited.parameters():
        parameter.data.uniform_(-1, 1, generator=torch.Generator().manual_seed(parameter.numel()))

    def edit_between_two_batches(trainer, module):
        adapter = adapter_for(trainer)
        with adapter.edit_weights():
            for name, shard in (adapter.weights | adapter.buffers).items():
                shard.read().data.copy_(shard.layout.cut(edited.state_dict()[name]))

    model = Net(1)
    model.val_dataloader = lambda: range(2)
    fit(engine, model, [at("on_validation_batch_end", edit_between_two_batches)], precision=precision)
    before, after = model.seen["validate"]
    expected = edited["net"](torch.arange(VOCABULARY))
    assert (before - expected).abs().max() > 0.5
    assert_close(after, expected, 1e-5 if precision == "32-true" else 0.03)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "loss_scale"), [(engine, None) for engine in ALL_SETUPS] + [(e, 256) for e in ALL_SETUPS if e != "tp"]
)
def test_gradients_are_the_reduced_shards_of_the_plain_ones(engine, loss_scale):
    expected = reference()
    inputs, targets, _ = global_batch(0)
    F.cross_entropy(expected["net"](inputs), targets).backward()
    found = {}

    def read(trainer, module):
        adapter = adapter_for(trainer)
        gradients = adapter.gradients(trainer.optimizers[0])
        assert (gradients.scale is None) == (loss_scale is None)
        for name, tensor, replicas in zip(gradients.names, gradients.tensors, gradients.replicas, strict=True):
            layout = adapter.weights[name].layout
            wanted = layout.cut(expected.get_parameter(name).grad)
            assert_close(tensor.flatten() / (gradients.scale or 1), wanted.flatten(), 2e-3 if loss_scale else 1e-6)
            found[name] = tensor.numel() / replicas

    fit(engine, Net(1), [at("on_before_optimizer_step", read)], loss_scale=loss_scale)
    trained = sum(parameter.numel() for parameter in expected.parameters() if parameter.requires_grad)
    assert sum(from_all_ranks(sum(found.values()))) == trained


@on_engines()
def test_the_boundary_and_the_outcome_of_each_step(engine):
    outcomes, watches = [], []

    def watch(trainer, module):
        adapter = adapter_for(trainer)
        if adapter.at_boundary():
            watches.append(adapter.watch_step(trainer.optimizers[0]))

    def note(trainer, module):
        outcomes.append(watches.pop()(False) if watches else None)

    callbacks = [at("on_before_optimizer_step", watch), at("on_train_batch_end", note)]
    fit(engine, Ramp(6, overflow_at=[3]), callbacks, loss_scale=16, accumulate_grad_batches=2)
    assert outcomes == [None, True, None, False, None, True]


class Steering:
    """Drives an adapter's `Updates` from Lightning's hooks, with no callback of Ballast's."""

    def __init__(self, frozen=lambda step: (), withheld=()):
        self.frozen, self.withheld = frozen, withheld
        hooks = {"on_train_start": self.start, "on_train_batch_start": self.freeze}
        hooks |= {"on_after_backward": lambda *_: self.adapter.updates.after_backward()}
        hooks |= {"on_before_optimizer_step": self.begin, "on_train_batch_end": self.finish}
        hooks |= {"on_train_end": lambda *_: self.patches.close()}
        self.callbacks = [at(hook, action) for hook, action in hooks.items()]

    def start(self, trainer, module):
        self.adapter = adapter_for(trainer)
        self.trainable = [name for name, shard in self.adapter.weights.items() if shard.trainable]
        self.adapter.updates.start(resumed=False)
        self.adapter.updates.may_withhold, self.patches = True, ExitStack()
        self.patches.enter_context(self.adapter.updates.controlling(trainer.optimizers[0]))

    def freeze(self, trainer, module):
        self.step = trainer.global_step
        frozen = frozenset(name for name in self.trainable if name.startswith(tuple(self.frozen(self.step))))
        self.adapter.set_trainable({name: name not in frozen for name in self.trainable})
        self.adapter.updates.freeze(frozen)

    def begin(self, trainer, module):
        self.adapter.updates.begin(trainer.optimizers[0])
        if self.step in self.withheld:
            self.adapter.updates.withhold(trainer.optimizers[0])

    def finish(self, trainer, module):
        self.adapter.updates.finish(trainer.optimizers[0], applied=self.step not in self.withheld)


@on_engines(*ALL_SETUPS)
def test_a_withheld_step_changes_neither_weights_nor_moments_by_a_bit(engine):
    seen = []
    look = at("on_train_batch_end", lambda trainer, _: seen.append((full_weights(trainer), local_moments(trainer))))
    fit(engine, Net(3), [*Steering(withheld=[1]).callbacks, look])
    assert_close(seen[1], seen[0], 0)
    assert not torch.equal(seen[2][0]["net.blocks.0.gain"], seen[1][0]["net.blocks.0.gain"])


@on_engines(*ALL_SETUPS)
def test_a_freeze_and_a_thaw_equal_the_plain_loop(engine):
    def frozen(step):
        return ["net.blocks.0.up"] * (step < 2) + ["net.blocks.1"] * (step in (1, 2))

    steering = Steering(frozen)
    trainer = fit(engine, Net(5), steering.callbacks)
    assert_close(full_weights(trainer), plain_recovery.train(5, frozen=frozen).weights)
    assert steering.adapter.updates.step_history()["missed_steps"]["net.blocks.1.gain"] == 2


@on_engines(*ALL_SETUPS)
def test_optimizer_state_can_be_copied_and_restored(engine):
    kept, seen = {}, []

    def copy_or_restore(trainer, module):
        updates = adapter_for(trainer).updates
        state = OptimizerState(updates, *updates.optimizers())
        if trainer.global_step == 1:
            kept.update(mark=state.mark(), values={key: each.clone() for key, each in state.large_tensors().items()})
        elif trainer.global_step == 3:
            state.rewind(kept["mark"])
            for key, tensor in state.large_tensors().items():
                tensor.data.copy_(kept["values"][key])
        seen.append(local_moments(trainer))

    fit(engine, Net(3), [at("on_train_batch_end", copy_or_restore)])
    assert_close(seen[2], seen[0], 0)
    assert not torch.equal(seen[1][0]["exp_avg"], seen[0][0]["exp_avg"])


@on_engines(*ALL_SETUPS)
def test_usage_names_what_backward_reaches_on_each_rank(engine):
    watched, model = [], Branching(lambda rank, batch: (0, 2), batches=1)
    expected = {name for name, _ in model.named_parameters() if ".e1." not in name}
    hooks = {
        "on_train_start": lambda trainer, _: watched.append(adapter_for(trainer).watch_usage()),
        "on_train_batch_start": lambda *_: watched[0].start_batch(),
        "on_train_batch_end": lambda *_: watched.append(watched[0].take()),
        "on_train_end": lambda *_: watched[0].close(),
    }
    callbacks = [at(hook, action) for hook, action in hooks.items()]
    callbacks[0].on_before_backward = lambda _, __, loss: watched[0].before_backward(loss)
    options = {"find_unused_parameters": True} if engine == "ddp" else {}
    trainer = fit(engine, model, callbacks, strategy_options=options)
    assert watched[1] == [expected] * trainer.world_size
