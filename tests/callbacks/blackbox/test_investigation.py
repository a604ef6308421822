"""BlackBox finds where a bad step began, and changes nothing by that."""

import math
import os
import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

import lightning_ballast as lb
from tests.support.deep import Deep, seed
from tests.support.models import Block
from tests.support.releases import DEVICE
from tests.support.running import (
    VARIANTS,
    Metrics,
    assert_same,
    at,
    collectives_so_far,
    fit,
    from_all_ranks,
    full_weights,
    incidents,
    leftovers,
    local_moments,
    logged_messages,
    on_engines,
)

FAULTS = {0: "forward", 5: "backward", 8: "passing", 11: "loss"}


def whole_state(engine, model, callbacks, **options):
    """All that the investigation might have touched, on this rank."""
    trainer = fit(engine, model, callbacks, logger=(metrics := Metrics()), **options)
    assert not leftovers(trainer)
    return {
        "weights": full_weights(trainer),
        "moments": local_moments(trainer),
        "buffers": dict(model.named_buffers()),
        "metrics": [model.mean_loss.mean_value, model.mean_loss.update_count, model.meter.calls, repr(model.losses)],
        "logs": repr(metrics.rows),
        "random": [torch.rand(1), np.random.rand(), random.random(), torch.rand(1, generator=model.generator)],
        "step": trainer.global_step,
    }


def investigate(engine, make_model, folder, others=lambda: [lb.NonFiniteGuard()], **options):
    """Returns the incidents of a run with BlackBox, once it has proved equal to the run without."""
    states = []
    for name, box in (("without", []), ("with", [lb.BlackBox()])):
        seed(3)
        states.append(whole_state(engine, make_model(), [*box, *others()], default_root_dir=folder / name, **options))
    assert_same(*states, 0)
    return [each for each in incidents(folder / "with") if "reproducible" in each]


def findings(found, *fields):
    return [tuple(each[field] for field in fields or ("module", "stage", "reproducible")) for each in found]


@on_engines()
def test_each_kind_of_fault_is_found_among_micro_batches(engine, tmp_path):
    found = investigate(engine, lambda: Deep(14, FAULTS), tmp_path, accumulate_grad_batches=2)
    last = 0 if engine == "single" else 1
    assert findings(found, "step", "batch", "rank") == [
        (0, 0, last),
        (2, 5, last),
        (4, 8, found[2]["ranks"][0]),
        (5, 11, last),
    ]
    assert findings(found) == [
        ("blocks.2", "forward", True),
        ("blocks.2", "backward", True),
        (None, None, False),
        ("training_step", "loss", True),
    ]
    assert all(each["modules"][0].startswith("blocks.2") for each in found[:2])
    assert all(each["ranks"] == [last] for each in found) or engine == "tp"
    assert "points at the hardware of rank" in found[2]["message"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("engine", "options"),
    [(engine, {}) for engine in VARIANTS]
    + [(engine, {"precision": "bf16-mixed"}) for engine in ("ddp", "fsdp1", "zero0", "zero1", "zero3")]
    + [(engine, {"loss_scale": 16}) for engine in ("ddp", "zero2")]
    + [("ddp", {"strategy_options": {each: True}}) for each in ("static_graph", "gradient_as_bucket_view")],
    ids=str,
)
def test_other_settings_of_the_engines(engine, options, tmp_path):
    found = investigate(engine, lambda: Deep(4, {0: "forward", 2: "forward"}), tmp_path, **options)
    assert findings(found) == [("blocks.2", "forward", True)] * 2


@pytest.mark.parametrize("reentrant", [True, False])
@on_engines("ddp", "fsdp1", "fsdp2", "zero2", "zero3")
def test_inside_an_activation_checkpoint(engine, reentrant, tmp_path):
    found = investigate(engine, lambda: Deep(3, {1: "backward"}, reentrant=reentrant), tmp_path)
    assert findings(found, "module", "stage", "ranks", "reproducible") == [("blocks.2", "backward", [1], True)]


@on_engines("single", "ddp")
def test_beside_hooks_that_expect_an_accumulated_gradient(engine, tmp_path):
    def clamp(parameter):
        parameter.grad.clamp_(-0.01, 0.01)

    def clamping():
        model = Deep(3, {1: "forward"})
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(clamp)
        return model

    assert findings(investigate(engine, clamping, tmp_path)) == [("blocks.2", "forward", True)]


@on_engines("single", "ddp", "fsdp2", "zero2")
def test_a_compiled_model_is_not_compiled_again(engine, tmp_path):
    graphs = []

    def counting(graph, inputs):
        graphs[-1] += 1
        return graph

    def compiled():
        torch._dynamo.reset()
        graphs.append(0)
        model = Deep(3, {1: "forward"})
        for index, block in enumerate(model.blocks):
            block.up = torch.compile(block.up, backend=counting) if index else block.up
        model.blocks[2].forward = torch.compile(model.blocks[2].forward, backend=counting)
        return model

    with patch.dict(os.environ):  # The first compilation sets variables in torch 2.6.
        assert findings(investigate(engine, compiled, tmp_path)) == [("blocks.2", "forward", True)]
    assert graphs[0] == graphs[1] > 0
    torch._dynamo.reset()


@on_engines("single", "ddp", "fsdp1", "zero3")
def test_a_bad_sample_is_named_by_its_index(engine, tmp_path):
    def others():
        return [lb.NonFiniteGuard(), lb.ExactResume()]

    options = {"max_epochs": 2, "use_distributed_sampler": True, "accumulate_grad_batches": 2}
    found = investigate(engine, lambda: Deep(bad_rows=[9]), tmp_path, others, **options)
    assert findings(found, "epoch", "module", "reproducible") == [(0, "input", True), (1, "input", True)]
    for each in found:
        recorded = torch.load(each["recording"], weights_only=True)["batch"]
        assert recorded["row"].tolist() == each["samples"]
        assert [row for row, x in zip(each["samples"], recorded["x"], strict=True) if x.isnan().any()] == [9]


@on_engines("ddp", "fsdp2", "zero2")
def test_a_spike_is_run_again_on_the_weights_before_the_rollback(engine, tmp_path):
    def others():
        rule = lb.rules.Outliers(warmup_steps=3, min_loss_spread=1, min_norm_spread=1)
        return [lb.SpikeRollback(1e3, outliers=rule, snapshot_every=2, confirm_steps=0), lb.EMA(0.5)]

    found = investigate(engine, lambda: Deep(7, {4: "steep", 5: "spike"}), tmp_path, others)
    assert findings(found, "kind", "ranks", "rank", "module", "reproducible") == [
        ("spike_skip", [1], 1, None, True),
        ("rollback", [1], 1, None, True),
    ]


class ByHand(Deep):
    """Has two optimizers and a scheduler, and moves a teacher inside `training_step`."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.automatic_optimization, self.teacher = False, Block().requires_grad_(False)

    def training_step(self, batch, batch_idx):
        for parameter in self.teacher.parameters():
            parameter.data = 0.5 * parameter.data + 1
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
        self.lr_schedulers().step()
        self.logger.log_metrics({"rate": self.lr_schedulers().get_last_lr()[0]})

    def configure_optimizers(self):
        first, second = (torch.optim.AdamW(part.parameters(), 0.01) for part in (self.blocks[:2], self.blocks[2:]))
        return [first, second], [torch.optim.lr_scheduler.ExponentialLR(first, 0.5)]


@on_engines("single", "ddp")
def test_manual_optimization_does_not_step_again(engine, tmp_path):
    found = investigate(engine, lambda: ByHand(4, {1: "forward", 2: "passing"}), tmp_path)
    assert findings(found) == [("blocks.2", "forward", True), (None, None, None)]


@on_engines("ddp", "fsdp2", "zero3")
def test_beside_the_callbacks_that_hook_the_model(engine, tmp_path):
    class Probed(Deep):
        def loss(self, batch):
            return super().loss(batch) + sum(each.float().square().mean() for each in self.embedding_cache["blocks.1"])

    def others():
        hooking = [lb.EmbeddingCache("blocks.1", calls="all"), lb.UnusedParameters(action="raise")]
        return [*hooking, lb.LayerFreezer({"blocks.0": 2}), lb.NonFiniteGuard(), lb.SpikeRollback(), lb.Watchdog()]

    found = investigate(
        engine, lambda: Probed(8, {1: "forward", 4: "forward"}), tmp_path, others, accumulate_grad_batches=2
    )
    assert findings(found) == [("blocks.2", "forward", True)] * 2


def test_a_mask_and_a_missing_label_are_not_blamed(tmp_path):
    class Mask(nn.Module):
        def forward(self):
            return torch.tensor([0, -math.inf], device=DEVICE)

    class Masked(Deep):
        def loss(self, batch):
            return self.mask().exp().sum() * super().loss(batch)

        def on_before_batch_transfer(self, batch, index):
            return batch | {"labels": torch.tensor([math.nan])}

    def make():
        model = Masked(faults={1: "forward"})
        model.mask = Mask()
        return model

    assert findings(investigate("single", make, tmp_path)) == [("blocks.2", "forward", True)]


def test_a_bad_value_between_two_modules_names_the_code_that_made_it(tmp_path):
    def make():
        model = Deep(2)
        model.blocks[2].up.register_forward_hook(lambda _, __, x: x * (math.inf if model.global_step else 1))
        model.blocks[1].forward = lambda x: model.blocks[1].down(model.blocks[1].up(x) / (1 - model.global_step))
        return model

    (found,) = investigate("single", make, tmp_path)
    assert "that of blocks.1.down, which got a bad value from the code of blocks.1." in found["message"]


@on_engines("single", "ddp", "fsdp1", "fsdp2", "zero3")
def test_a_step_that_fails_when_it_is_run_again_does_not_end_the_run(engine, tmp_path):
    def make():
        model, tickets = Deep(3, {1: "forward"}), [iter([None]) for _ in range(3)]
        model.blocks[3].up.register_forward_pre_hook(lambda *_: next(tickets[model.batch_number]))
        return model

    (found,) = investigate(engine, make, tmp_path)
    assert (found["reproducible"], "could not run it again on rank 0: StopIteration" in found["message"]) == (
        None,
        True,
    )
    assert torch.load(found["recording"], weights_only=True)["counters"]["batch"] == 1


def test_without_a_rerun_it_only_records(tmp_path):
    calls, model = [], Deep(3, {1: "forward"})
    model.norm.register_forward_hook(lambda *_: calls.append(1))
    fit("single", model, [lb.BlackBox(rerun=False), lb.NonFiniteGuard()], default_root_dir=tmp_path)
    (found,) = incidents(tmp_path)
    assert (len(calls), found["module"], found["reproducible"]) == (3, None, None)
    assert lb.replay(found["recording"], model).isnan()


@on_engines("ddp", "zero3")
def test_an_ordinary_step_has_no_further_collective_or_hook(engine):
    def watch(*box):
        seen = []

        def look(trainer, module):
            hooks = sum(len(part._forward_hooks) + len(part._forward_pre_hooks) for part in module.modules())
            seen.append((collectives_so_far(), hooks))

        fit(engine, Deep(), [lb.NonFiniteGuard(), *box, at("on_before_backward", look)])
        return [(count - seen[0][0], hooks) for count, hooks in seen]

    assert watch(lb.BlackBox()) == watch()


@on_engines("ddp")
def test_the_exception_carries_the_findings_to_all_ranks(engine, tmp_path):
    with pytest.raises(lb.NonFiniteError) as raised:
        model = Deep(faults={2: "backward"}, depth=16, culprit=13)
        fit(engine, model, [lb.NonFiniteGuard("raise"), lb.BlackBox()], default_root_dir=tmp_path)
    for error in from_all_ranks(raised.value):
        assert (error.module, error.ranks, error.batch, error.reproducible) == ("blocks.13", [1], 2, True)
        assert error.recording == incidents(tmp_path)[0]["recording"]


def test_refusals():
    class Fetching(Deep):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    with pytest.raises(lb.UnsupportedError, match="dataloader_iter"):
        fit("single", Fetching(), [lb.BlackBox(), lb.NonFiniteGuard()])
    with pytest.raises(lb.UnsupportedError, match="BlackBox"):
        lb.Loop(model := Block(), torch.optim.SGD(model.parameters()), [lb.BlackBox()])
    with pytest.raises(lb.ConfigurationError, match="`max_recordings` must be a whole number, at least 0; got -1"):
        lb.BlackBox(max_recordings=-1)
    with logged_messages() as messages:
        fit("single", Deep(), [lb.BlackBox()])
    assert messages == ["BlackBox has nothing to investigate. Add `NonFiniteGuard`, `SpikeRollback` or both."]
