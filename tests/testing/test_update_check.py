import copy
import random
from collections import OrderedDict
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import lightning_ballast as lb
from lightning_ballast.testing import Reason, assert_parameters_updated, check_parameters_updated
from tests.support.running import assert_close

X, Y = torch.linspace(-1, 1, 12).view(4, 3), torch.full((4, 2), 5.0)


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.live = nn.Linear(3, 2, bias=False)
        self.dead, self.zero, self.nan, self.outside, self.tiny = (nn.Parameter(torch.ones(1)) for _ in range(5))
        self.frozen = nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, x):
        poisoned = torch.where(self.nan > 9, (-self.nan).sqrt(), 0)  # finite, with a NaN gradient
        return self.live(x) + 0 * self.zero + poisoned + self.outside + self.frozen + 1e-20 * self.tiny


class Wrapping(nn.Module):
    def __init__(self, wrap=lambda output: output):
        super().__init__()
        self.layer, self.wrap = nn.Linear(3, 2), wrap

    def forward(self, x):
        return self.wrap(self.layer(x))


@pytest.mark.parametrize(("decay", "zero"), [(0, Reason.ZERO_GRADIENT), (0.1, Reason.WEIGHT_DECAY_ALONE)])
def test_each_reason(decay, zero):
    model = Zoo()
    groups = [
        {"params": [model.zero], "weight_decay": decay},
        {"params": [model.live.weight, model.dead, model.nan, model.tiny]},
    ]
    report = check_parameters_updated(model, X, Y, optimizer=torch.optim.SGD(groups, lr=0.1))
    assert (report.frozen, report.updated, len(report.trainable)) == (["frozen"], ["live.weight"], 6)
    assert report.not_updated == {
        "dead": "no gradient",
        "zero": zero,
        "nan": "non-finite",
        "outside": "not in the optimizer",
        "tiny": Reason.TOO_SMALL,
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_by_default_any_gradient_counts(dtype):
    assert check_parameters_updated(Zoo().to(dtype), X.to(dtype), Y).updated == ["outside", "tiny", "live.weight"]


def test_the_asserting_twin_lists_names_and_reasons():
    assert assert_parameters_updated(Wrapping(), X, Y).updated == ["layer.weight", "layer.bias"]
    with pytest.raises(
        AssertionError, match=r"3 of 6.*Zoo.*\n  dead: no gradient\n  zero: zero gradient\n  nan: non-finite"
    ):
        assert_parameters_updated(Zoo(), X, Y)
    with pytest.raises(AssertionError, match="no trainable parameter"):
        assert_parameters_updated(Wrapping().requires_grad_(False), X, Y)
    with pytest.raises(AssertionError, match=r"layer.bias: no gradient"):
        assert_parameters_updated(Wrapping(torch.Tensor.detach), X, Y)


def test_an_update_in_any_step_counts():
    class Alternating(nn.Module):
        def __init__(self):
            super().__init__()
            self.branches, self.calls = nn.ModuleList([nn.Linear(3, 2, bias=False) for _ in range(2)]), torch.zeros(())

        def forward(self, x):
            self.calls += 1
            return checkpoint(self.branches[int(self.calls) % 2], x.detach().requires_grad_(), use_reentrant=True)

    model = Alternating()
    assert list(check_parameters_updated(model, X, Y).not_updated) == ["branches.0.weight"]
    assert not check_parameters_updated(model, X, Y, steps=2, optimizer=torch.optim.AdamW).not_updated
    assert model.calls == 0


@dataclass
class HuggingFaceOutput(OrderedDict):
    """As theirs: a dataclass that is also a dict of the fields that are set."""

    loss: object = None
    logits: object = None

    def __post_init__(self):
        self.update({key: value for key, value in vars(self).items() if value is not None})


@pytest.mark.parametrize(
    ("wrap", "key"),
    [
        (lambda y: (y, None), None),
        (lambda y: [{"logits": y, "other": 0}], None),
        (lambda y: {"other": 0, "encoder_output": y}, None),
        (lambda y: {"other": 0, "combiner_output": y}, None),
        (lambda y: {"mine": y, "logits": y.detach()}, "mine"),
        (lambda y: (0, y), 1),
        (lambda y: {"a": {"b": y}, "c": 0}, lambda output: output["a"]["b"]),
        (lambda y: HuggingFaceOutput(y.detach().sum(), y), None),
    ],
)
def test_outputs(wrap, key):
    assert len(assert_parameters_updated(Wrapping(wrap), X, Y, output_key=key).updated) == 2


def test_inputs():
    class TwoInputs(Wrapping):
        def forward(self, x, extra):
            return self.layer(x + extra["shift"][0])

    class OneBatch(Wrapping):
        def forward(self, batch):
            return self.layer(batch["x"] if isinstance(batch, dict) else batch[0] + batch[1])

    extra = {"shift": [X]}
    for model, inputs, kwargs in [
        (TwoInputs(), (X, extra), None),
        (TwoInputs(), {"x": X, "extra": extra}, None),
        (TwoInputs(), X, {"extra": extra}),
        (OneBatch(), {"x": X}, None),
        (OneBatch(), [X, X], None),
    ]:
        assert len(assert_parameters_updated(model, inputs, Y, kwargs=kwargs).updated) == 2
    assert_parameters_updated(nn.Embedding(3, 2, sparse=True), torch.tensor([0]), torch.tensor([1]), F.cross_entropy)


@pytest.mark.parametrize("fails", [False, True])
def test_everything_is_left_as_it_was_found(fails):
    def noisy(output):
        return output * (1 + random.random() + np.random.rand())

    model = nn.Sequential(Wrapping(noisy), nn.BatchNorm1d(2), nn.Dropout(0.1))
    optimizer, critic, inputs = torch.optim.AdamW(model.parameters()), nn.Linear(2, 1), X.clone().requires_grad_()
    model(X).sum().backward()
    optimizer.step()
    model[1].eval()

    def everything():
        tensors = [*model.parameters(), *critic.parameters(), inputs]
        return copy.deepcopy(
            [
                model.state_dict(),
                [tensor.grad for tensor in tensors],
                optimizer.state_dict()["state"],
                [part.training for part in model.modules()],
                torch.get_rng_state(),
                random.getstate()[1],
                torch.from_numpy(np.random.get_state()[1].astype(np.int64)),
            ]
        )

    before, losses = everything(), iter([1, 0 if fails else 1])
    check = partial(
        check_parameters_updated, model, inputs, Y, lambda y, _: critic(y).square().sum() * (1 / next(losses)), 2
    )
    with torch.no_grad():
        if fails:
            with pytest.raises(ZeroDivisionError):
                check(optimizer=optimizer)
        else:
            assert "1.weight" in check(optimizer=optimizer).updated
    assert_close(everything(), before, 0)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (Wrapping(lambda y: {"a": y, "b": y}), {}, r"keys \['a', 'b'\].*`output_key`"),
        (Wrapping(lambda y: {"a": y}), {"output_key": "b"}, "'b'` is not in the output"),
        (Wrapping(lambda y: y[:, 0]), {}, r"like the prediction, \(4,\); got \(4, 2\)"),
        (Wrapping(), {"loss_fn": torch.sub}, r"one element; got a tensor of shape \(4, 2\)"),
        (Wrapping(), {"steps": 0}, "`steps` must be"),
        (Wrapping(), {"optimizer": "adam"}, "got 'adam'"),
        (Wrapping, {}, "instance of `nn.Module`"),
        (nn.LazyLinear(2), {}, "no values yet"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(lb.ConfigurationError, match=message):
        check_parameters_updated(model, X, Y, **options)
