"""Frozen means bit-identical, and a thaw equals the plain loop that toggles `requires_grad`."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import MixedPrecisionPolicy

import lightning_ballast as lb
from tests.support import plain_recovery
from tests.support.faulty import Backbone
from tests.support.models import Net, Network, TwoPlayers, filled, make_optimizer
from tests.support.running import (
    ALL_SETUPS,
    HALF_VARIANTS,
    Metrics,
    assert_close,
    at,
    fit,
    from_all_ranks,
    full_weights,
    incidents,
    leftovers,
    local_moments,
    logged_messages,
    on_engines,
    rank,
)

SCHEDULE = {
    "net.blocks.0": 2,
    "net.blocks.*.up.bias": [[1, 2], [4, 4]],
    "net.tokens.head": [3, 4],
    "net.tokens.embed": [4, 5],
    "net.blocks.1.down": [5, -1],
    "net.blocks.1.gain": -1,
}


def frozen(step):
    names = ["net.blocks.1.gain"]
    names += ["net.blocks.0"] * (step < 2) + ["net.blocks.1.down"] * (step >= 5)
    names += ["net.blocks.0.up.bias", "net.blocks.1.up.bias"] * (step in (1, 2, 4))
    return names + ["net.tokens.head"] * (step in (3, 4)) + ["net.tokens.embed"] * (step in (4, 5))


def check_against_plain_loop(engine, optimizer="adamw", accumulate=1, tolerance=1e-5, **options):
    expected = plain_recovery.train(7, optimizer=optimizer, frozen=frozen, clip=True, accumulate=accumulate)
    model, callbacks = Net(7 * accumulate, optimizer), [lb.LayerFreezer(SCHEDULE), lb.GradientClip(), lb.EMA(0.5)]
    options |= {"accumulate_grad_batches": accumulate, "val_check_interval": 2 * accumulate}
    trainer = fit(engine, model, callbacks, num_sanity_val_steps=1, **options)
    assert_close(full_weights(trainer), expected.weights, tolerance)
    assert not leftovers(trainer)
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == ["net.tokens.shift"] or (
        engine.startswith("fsdp1") and sum(not p.requires_grad for p in model.parameters()) == 1
    )


@on_engines(*ALL_SETUPS)
def test_overlapping_windows_globs_and_tied_weights_equal_the_plain_loop(engine):
    check_against_plain_loop(engine)


@on_engines("single", "ddp")
def test_compiled_code_follows_a_freeze_and_a_thaw(engine):
    model = Net(3)
    model.net.blocks[1] = torch.compile(model.net.blocks[1], backend="aot_eager", fullgraph=True)
    trainer = fit(engine, model, [lb.LayerFreezer({"net.blocks.1.up": [[0, 0], [2, 2]]})], limit_val_batches=0)
    expected = plain_recovery.train(3, frozen=lambda step: ["net.blocks.1.up"] * (step != 1))
    assert_close(full_weights(trainer), expected.weights)


@pytest.mark.parametrize("optimizer", ["dampened", "amsgrad", "fused", "rmsprop"])
@on_engines("zero2", "zero3")
def test_other_optimizers_under_zero(engine, optimizer):
    check_against_plain_loop(engine, optimizer)


@on_engines("ddp", "fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero3", "zero2-offload", "zero3-offload")
def test_with_accumulation(engine):
    check_against_plain_loop(engine, "dampened", accumulate=2)


@pytest.mark.parametrize("option", ["gradient_as_bucket_view", "static_graph", "find_unused_parameters"])
@on_engines("ddp")
def test_ddp_options(engine, option):
    check_against_plain_loop(engine, strategy_options={option: True})


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "precision"),
    [(engine, "bf16-mixed") for engine in ("ddp", "fsdp1", "zero0", "zero2", "zero3", *HALF_VARIANTS)]
    + [(engine, "32-true") for engine in ("single", "ddp", "fsdp1", "fsdp2", "tp", "zero0", "zero1", "zero3")],
)
def test_weights_and_buffers_stay_bit_identical_under_weight_decay(engine, precision):
    class Zeroing(Net):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False) if engine in ("single", "ddp") else optimizer.zero_grad()

    seen = []
    look = at("on_train_batch_end", lambda t, m: seen.append(full_weights(t) | {"level": m.net.tokens.level.clone()}))
    fit(engine, Zeroing(6), [lb.LayerFreezer({"net.tokens": [2, 4]}), look], precision=precision)
    for name in ("net.tokens.embed.weight", "net.tokens.head.bias", "level"):
        assert [torch.equal(weights[name], seen[1][name]) for weights in seen] == [False] + [True] * 4 + [False]
    assert not torch.equal(seen[3]["net.blocks.0.up.weight"], seen[2]["net.blocks.0.up.weight"])


class OnlyTheHeadTrainsOn(Backbone):
    """The head's gradient is zero and its moments stay so, which leaves only the backbone's to compare."""

    def training_step(self, batch, batch_idx):
        backbone, head = self()
        return backbone.sum() + 0 * head.sum()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.1, weight_decay=0.1)


@on_engines()
def test_moments_stay_bit_identical(engine):
    seen = []

    def look(trainer, module):
        seen.append([state[key] for state in local_moments(trainer) for key in ("exp_avg", "exp_avg_sq")])

    fit(engine, OnlyTheHeadTrainsOn(6), [lb.LayerFreezer({"backbone": [2, 4]}), at("on_train_batch_end", look)])
    unchanged = [all(map(torch.equal, moments, seen[1])) for moments in seen]
    assert [all(step) for step in zip(*from_all_ranks(unchanged), strict=True)] == [False] + [True] * 4 + [False]


@pytest.mark.parametrize("window", [2, [1, 2]], ids=str)
@on_engines()
def test_a_backbone_that_thaws_late_learns_the_mean_gradient(engine, window):
    trainer = fit(engine, Backbone(one_unit=engine == "fsdp1"), [lb.LayerFreezer({"backbone": window})])
    backbone, head = full_weights(trainer).values()
    assert_close([backbone, head], [filled(-0.4, 3)] * 2)


@pytest.mark.parametrize("sanity_steps", [0, 1])
@on_engines("fsdp2")
def test_a_wholly_frozen_fsdp2_unit_reduces_in_fp32_after_its_thaw(engine, sanity_steps):
    class Mixed(Backbone):
        def fsdp2_options(self):
            return {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}

    dtypes = []
    look = at("on_before_optimizer_step", lambda _, m: dtypes.append(getattr(m.backbone.w.grad, "dtype", None)))
    trainer = fit(engine, Mixed(), [lb.LayerFreezer({"backbone": 2}), look], num_sanity_val_steps=sanity_steps)
    assert dtypes == [None, None, torch.float32, torch.float32]
    assert_close(full_weights(trainer)["backbone.w"], filled(-0.4, 3))


@on_engines()
def test_backward_does_not_enter_what_is_frozen(engine):
    model, has_graph = Backbone(), []
    model.backbone.register_forward_hook(lambda _, __, output: has_graph.append(output.requires_grad))
    fit(engine, model, [lb.LayerFreezer({"backbone": [1, 2]})], limit_val_batches=0)
    assert has_graph == [True, False, False, True]


@on_engines()
def test_a_whole_run_freeze_takes_no_optimizer_memory_and_is_saved_after_fit(engine, tmp_path):
    def moments(schedule):
        trainer = fit(engine, Net(1), [lb.LayerFreezer(schedule)])
        return trainer, sum(from_all_ranks(sum(state["exp_avg"].numel() for state in local_moments(trainer))))

    trainer, elements = moments(["net.blocks"])
    copies = 2 if engine in ("ddp", "zero0", "tp") else 1
    assert 66 * copies <= elements < 66 * copies + 10  # `tokens`, and ZeRO's padding
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    other = Net(1)
    nn.init.zeros_(other.net.blocks[0].up.weight)
    resumed = fit(engine, other, [lb.LayerFreezer(["net.blocks"])], ckpt_path=tmp_path / "after.ckpt")
    assert_close(full_weights(resumed), full_weights(trainer), 0)


@on_engines("ddp", "zero1", "zero3")
def test_a_whole_parameter_group_that_is_frozen_for_good(engine):
    trainer = fit(engine, Net(3), [lb.LayerFreezer("*.bias")])
    biases = [name for name, _ in nn.ModuleDict({"net": Network()}).named_parameters() if name.endswith("bias")]
    assert_close(full_weights(trainer), plain_recovery.train(3, frozen=lambda step: biases).weights)


@on_engines("zero2", "zero3")
def test_an_unknown_optimizer_under_zero_keeps_counting_steps(engine):
    class Slowing(torch.optim.Optimizer):
        def step(self, closure=None):
            for each in self.param_groups[0]["params"]:
                if each.grad is not None:
                    count = self.state[each].setdefault("step", torch.zeros(())).add_(1)
                    each.data -= each.grad / count

    class Model(Backbone):
        def configure_optimizers(self):
            return Slowing(self.parameters(), {"lr": 1.0})

    trainer = fit(engine, Model(), [lb.LayerFreezer({"backbone": [1, 2]})])
    assert_close(full_weights(trainer)["backbone.w"], filled(-2 / 1 - 2 / 4, 3))


@on_engines("zero3")
def test_zero_to_fp32_of_a_checkpoint_that_was_saved_while_frozen(engine, tmp_path):
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4)
    fit(engine, Net(4), [lb.LayerFreezer(SCHEDULE), saver], enable_checkpointing=True)
    stored = get_fp32_state_dict_from_zero_checkpoint(tmp_path / "step=4.ckpt")
    expected = plain_recovery.train(4, frozen=frozen).weights
    assert_close({name: stored[name] for name in expected}, expected)


@pytest.mark.parametrize("eval_mode", [True, False])
def test_modes_and_flags_come_back_as_they_were(eval_mode):
    model, modes = Net(4), []
    model.net.blocks[0].up.eval()

    def look(trainer, module):
        modes.append((module.net.tokens.training, module.net.blocks[0].training, module.net.blocks[0].up.training))
        module.net.tokens.train()

    freezer = lb.LayerFreezer({"net.tokens": [1, 2], "net.blocks.0": [2, -1]}, eval_mode=eval_mode)
    trainer = fit("single", model, [freezer, at("on_before_backward", look)], val_check_interval=1)
    frozen_modes = [(True, True, False), (False, True, False), (False, False, False), (True, False, False)]
    assert modes == (frozen_modes if eval_mode else [(True, True, False)] * 4)
    assert [name for name, part in model.named_modules() if not part.training] == ["net.blocks.0.up"]
    assert freezer.frozen == [f"net.blocks.0.{name}" for name, _ in model.net.blocks[0].named_parameters()]
    expected = plain_recovery.train(
        4, frozen=lambda step: ["net.tokens"] * (step in (1, 2)) + ["net.blocks.0"] * (step >= 2), eval_mode=eval_mode
    )
    assert_close(full_weights(trainer), expected.weights)


def test_flags_and_modes_come_back_after_an_exception():
    model = Net()
    with pytest.raises(ZeroDivisionError):
        fit("single", model, [lb.LayerFreezer(["net.blocks"]), at("on_validation_start", lambda *_: 1 / 0)])
    assert all(parameter.requires_grad for parameter in model.net.blocks.parameters())
    assert model.net.blocks.training


def test_buffers_hold_even_if_the_module_ignores_its_mode_or_a_pattern_names_them():
    model = Backbone()
    model.norm = nn.BatchNorm1d(3)
    model.backbone.register_buffer("calls", torch.zeros(()))

    def write(part, *_):
        part.calls.add_(1)
        model.norm(torch.rand(2, 3))

    model.backbone.register_forward_hook(write)
    fit("single", model, [lb.LayerFreezer({"backbone": 3, "norm.*": -1})], limit_val_batches=0)
    assert (model.backbone.calls, model.norm.running_mean.tolist()) == (1, [0, 0, 0])


def test_a_call_of_train_inside_a_window_moves_no_statistics_and_holds_after_it():
    model = Backbone()
    model.norm = nn.BatchNorm1d(3).eval()
    model.on_train_batch_start = lambda *_: model.train().norm(torch.rand(2, 3)).grad_fn
    with logged_messages() as messages:
        fit("single", model, [lb.LayerFreezer(["norm"])])
    assert (model.norm.running_mean.tolist(), model.norm.training) == ([0, 0, 0], True)
    assert sum("calls `train()`" in message for message in messages) == 1


def test_a_module_that_switches_a_frozen_part_on_again_does_not_train_it():
    switch_on = at("on_train_batch_start", lambda _, module: module.requires_grad_(True))
    model = Backbone()
    fit("single", model, [lb.LayerFreezer({"backbone": 2}), switch_on])
    assert_close(model.backbone.w.data, filled(-0.4, 3))


def test_with_two_optimizers_the_schedule_counts_global_step():
    model = TwoPlayers()
    model.generator.extra = nn.Parameter(torch.zeros(2))
    model.generator.register_forward_hook(lambda part, _, output: output + part.extra)
    fit("single", model, [lb.LayerFreezer({"generator.extra": 4})])
    assert_close(model.generator.extra.data, -2 * torch.tensor([3.0, 4.0]))


@on_engines("ddp")
def test_each_change_is_logged_once_with_the_count(engine, tmp_path):
    with logged_messages() as messages:
        metrics = Metrics()
        fit(engine, Net(4), [lb.LayerFreezer({"net.blocks": [1, 2]})], logger=metrics, default_root_dir=tmp_path)
    expected = [
        "Step 1: froze net.blocks. 66 of 237 parameters train.",
        "Step 3: thawed net.blocks. 232 of 237 parameters train.",
    ]
    assert messages == ([] if rank() else expected)
    assert (metrics["trainable_parameters"], metrics["incidents/thaw"]) == ([232, 66, 232], [1])
    assert [(each["kind"], each["step"], len(each["parameters"])) for each in incidents(tmp_path)] == [("thaw", 3, 10)]


@on_engines("ddp")
def test_the_users_communication_hook_survives_a_change(engine):
    def doubling(state, bucket):
        bucket.buffer().mul_(2)
        return default_hooks.allreduce_hook(state, bucket)

    register = at("on_train_start", lambda trainer, _: trainer.model.register_comm_hook(None, doubling))
    trainer = fit(engine, Backbone(), [register, lb.LayerFreezer({"backbone": 2})])
    assert_close(full_weights(trainer)["backbone.w"], filled(-0.8, 3))


@on_engines("ddp")
def test_powersgd_is_refused_with_a_thaw(engine):
    options = {"ddp_comm_state": powerSGD_hook.PowerSGDState(None), "ddp_comm_hook": powerSGD_hook.powerSGD_hook}
    with pytest.raises(lb.UnsupportedError, match=r"PowerSGD.*whole run"):
        fit(engine, Backbone(), [lb.LayerFreezer({"backbone": 2})], strategy_options=options)


class HeadOnly(Net):
    def configure_optimizers(self):
        return make_optimizer("adamw", self.net.tokens)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (["net.bloks"], "'net.bloks', which matches nothing.*Did you mean 'net.blocks'"),
        ({"net.blocks.0": 2}, "thaws net.blocks.0.gain.*no optimizer holds"),
        ({"net.blocks": -1, "net.tokens": [3, -1]}, "From step 3 on.*no parameter to train"),
    ],
    ids=["unknown", "no-optimizer", "everything"],
)
@on_engines("single", "ddp", "fsdp2", "zero2")
def test_a_schedule_that_does_not_fit_is_refused_with_nothing_changed(engine, schedule, message):
    model = HeadOnly()
    with pytest.raises(lb.ConfigurationError, match=message):
        fit(engine, model, [lb.LayerFreezer(schedule)])
    assert model.trainer.global_step == 0
    assert sum(not parameter.requires_grad for parameter in model.parameters()) == 1


def test_a_thaw_of_what_the_user_froze_is_a_warning():
    model = Backbone()
    model.backbone.requires_grad_(False)
    with logged_messages() as messages:
        fit("single", model, [lb.LayerFreezer({"backbone": 2})])
    assert ["will not thaw 'backbone'" in message for message in messages] == [True]
    assert (model.backbone.w.requires_grad, model.backbone.w.tolist()) == (False, [0, 0, 0])


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        ({"a": [7, 4]}, r"\[7, 4\] of 'a' ends before it starts"),
        ({"a": 0}, "holds no step"),
        ({"a": -2}, "not made of step numbers"),
        ({"a": 2.5}, "not made of step numbers"),
        ({"a": True}, "not made of step numbers"),
        ({"a": None}, "not made of step numbers"),
        ({"a": range(2)}, "not made of step numbers"),
        ({"a": []}, "no pair"),
        ({"a": [1, 2, 3]}, "no pair"),
        ({"a": [-1, 3]}, "no pair"),
        ({"a": [[0, 1], [3, 2]]}, r"\[3, 2\] of 'a' ends before"),
        ({}, "is empty"),
        ([3], "must be a name or a list of names"),
    ],
    ids=str,
)
def test_meaningless_windows(schedule, message):
    with pytest.raises(lb.ConfigurationError, match=message):
        lb.LayerFreezer(schedule)
