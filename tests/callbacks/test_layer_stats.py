"""LayerStats gives the plain loop's numbers on every engine."""

import math

import pytest
import torch
from torch.nn import functional as F

import lightning_ballast as lb
from tests.support.faulty import NAN, FaultyRamp
from tests.support.models import Block, Net, Network, Ramp, TwoPlayers, global_batch, make_optimizer
from tests.support.running import ALL_SETUPS, Metrics, at, collectives_so_far, fit, on_engines

MODULES = ("net.tokens", "net.tokens.embed", "net.tokens.head", "net.blocks.0", "net.blocks.1")


class Reports(Metrics):
    def __init__(self):
        super().__init__()
        self.by_step = {}

    def log_metrics(self, metrics, step=None):
        if own := {name: value for name, value in metrics.items() if name.startswith("layer_")}:
            assert step not in self.by_step
            self.by_step[step] = own


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).double().norm().item()


def plain_reports(steps, accumulate=1, clip=math.inf):
    model = torch.nn.ModuleDict({"net": Network()})
    optimizer, reports = make_optimizer("adamw", model), []
    owners = {
        name: max((each for each in MODULES if name.startswith(each)), key=len) for name, _ in model.named_parameters()
    }
    parts = {part: [p for name, p in model.named_parameters() if owners[name] == part] for part in MODULES}
    for step in range(steps):
        optimizer.zero_grad()
        for inputs, targets, weight in map(global_batch, range(step * accumulate, (step + 1) * accumulate)):
            (weight * F.cross_entropy(model["net"](inputs), targets) / accumulate).backward()
        before = {part: [p.detach().clone() for p in held] for part, held in parts.items()}
        report = {f"layer_weight_norm/{part}": norm(held) for part, held in before.items()}
        report |= {f"layer_grad_norm/{part}": norm(p.grad for p in parts[part]) for part in MODULES[1:]}
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        for part in MODULES[1:]:
            update = norm(now - old for now, old in zip(parts[part], before[part], strict=True))
            report[f"layer_update_ratio/{part}"] = update / norm(before[part])
        reports.append(pytest.approx(report, rel=1e-4))
    return reports


@on_engines(*ALL_SETUPS)
def test_it_equals_the_plain_loop_beside_a_clip_and_with_accumulation(engine):
    callbacks = [lb.GradientClip(0.1), lb.LayerStats(2), lb.NonFiniteGuard()]
    fit(engine, Net(8), callbacks, logger=(logger := Reports()), accumulate_grad_batches=2)
    expected = plain_reports(4, accumulate=2, clip=0.1)
    assert logger.by_step == {1: expected[1], 3: expected[3]}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("engine", ["ddp", "tp"])
def test_alone_on_four_ranks(engine):
    fit(engine, Net(2), [lb.LayerStats(1)], logger=(logger := Reports()))
    assert logger.by_step == dict(enumerate(plain_reports(2)))


@on_engines("single", "ddp", "fsdp1", "fsdp2", "zero2", "zero3")
def test_the_loss_scale_is_taken_off_and_a_skipped_step_has_no_update(engine):
    callbacks = [lb.LayerStats(1), lb.NonFiniteGuard()]
    fit(engine, FaultyRamp(3, faults={2: NAN}), callbacks, logger=(logger := Reports()), loss_scale=64)
    names = ("layer_grad_norm/body", "layer_weight_norm/body", "layer_update_ratio/body")
    rows = [[logger.by_step[step].get(name) for name in names] for step in range(3)]
    expected = [[5**0.5, 0, None], [5**0.5, 5**0.5, 1], [NAN, 20**0.5, 0]]
    assert rows == [pytest.approx(row, nan_ok=True) for row in expected]


@pytest.mark.parametrize(
    ("others", "added"), [([], [0, 1, 0, 1, 0]), ([lb.GradientClip()], [0] * 5)], ids=["alone", "rides"]
)
@on_engines("ddp", "zero2")
def test_it_needs_no_all_reduce_where_the_step_has_one(engine, others, added):
    def collectives(stats):
        counts = []
        look = at("on_train_batch_start", lambda *_: counts.append(collectives_so_far()))
        fit(engine, Ramp(6), [stats, *others, look])
        return torch.tensor(counts).diff()

    assert (collectives(lb.LayerStats(2)) - collectives(lb.StepCallback())).tolist() == added


@on_engines("single", "fsdp2")
def test_an_optimizer_that_rests_in_the_due_batch_is_reported_at_its_next_step(engine):
    fit(engine, TwoPlayers(3, generator_every=2), [lb.LayerStats(2)], logger=(logger := Reports()))
    gradients = {step: {k: v for k, v in row.items() if "grad" in k} for step, row in logger.by_step.items()}
    assert gradients == {1: {"layer_grad_norm/critic": pytest.approx(0.5)}, 2: {"layer_grad_norm/generator": 5}}


@on_engines("single", "zero2")
def test_a_frozen_part_has_only_a_weight_norm_and_the_depth_sets_the_names(engine):
    callbacks = [lb.LayerStats(2, depth=2), lb.LayerFreezer({"net.blocks": 2})]
    fit(engine, Net(4), callbacks, logger=(logger := Reports()))
    of_the_blocks = [sorted(name for name in row if name.endswith("/net.blocks")) for row in logger.by_step.values()]
    assert list(map(len, of_the_blocks)) == [1, 3]


def test_in_a_plain_loop():
    model = Block()
    with lb.Loop(model, torch.optim.SGD(model.parameters(), 0.1), [lb.LayerStats(1)]) as loop, loop.step():
        before = norm(model.down.parameters())
        loop.backward(model(torch.ones(5)).sum())
        gradient = norm(parameter.grad for parameter in model.down.parameters())
    assert loop.metrics["layer_update_ratio/down"] == pytest.approx(0.1 * gradient / before)


@pytest.mark.parametrize("argument", ["every_n_steps", "depth"])
def test_bad_arguments(argument):
    with pytest.raises(lb.ConfigurationError, match=f"`{argument}` must be a whole number, at least 1; got 0"):
        lb.LayerStats(**{argument: 0})
