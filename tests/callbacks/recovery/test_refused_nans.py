"""Where torch would refuse a NaN before there is a loss, the step is skipped like any other."""

import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as d
from torch import multinomial
from torch.utils.checkpoint import checkpoint

import lightning_ballast as lb
from lightning_ballast.strategy.nan_checks import NanWaiver
from tests.support import small, standin
from tests.support.devices import on_devices
from tests.support.faulty import NAN, FaultyNet
from tests.support.releases import DEVICE
from tests.support.running import assert_close, at, fit, full_weights, incidents, on_engines


@pytest.fixture(autouse=True)
def in_a_folder_for_the_incidents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def with_torchs_validation(monkeypatch):
    """An earlier test's `torch.compile` has switched it off for the whole process."""
    monkeypatch.setattr(d.Distribution, "_validate_args", True)


class Image(torch.Tensor):
    """MONAI and torchvision have such classes."""


def matrix(p):
    return torch.diag(p + 1)


CALLS = {
    "Normal": lambda p: d.Normal(p, p).sample(),
    "a sample": lambda p: d.Poisson(1.0).log_prob(p.round()),
    "a bound": lambda p: d.Uniform(p - 1, 2.0).log_prob(torch.ones(3)),
    "Categorical": lambda p: (policy := d.Categorical(logits=p)).log_prob(policy.sample()),
    "Bernoulli": lambda p: d.Bernoulli(p).sample((2,)),
    "ContinuousBernoulli": lambda p: d.ContinuousBernoulli(p, validate_args=True).rsample(),
    "Beta": lambda p: d.Beta(p, p).rsample(),
    "Binomial": lambda p: d.Binomial(p.round() + 3, 0.3).sample(),
    "NegativeBinomial": lambda p: d.NegativeBinomial(p + 1, p / 2).sample(),
    "LogNormal": lambda p: d.Independent(d.LogNormal(p, p), 1).log_prob(p),
    "MultivariateNormal": lambda p: d.MultivariateNormal(p, matrix(p)).rsample(),
    "LowRank": lambda p: d.LowRankMultivariateNormal(p, p[:, None], p).rsample(),
    "VonMises": lambda p: d.VonMises(p, p).sample(),
    "multinomial": lambda p: multinomial(p, 2),
    "its method": lambda p: p.expand(2, 3).multinomial(5, replacement=True),
    "normal": lambda p: torch.normal(0.0, p),
    "bernoulli": torch.bernoulli,
    "bernoulli_": lambda p: torch.empty(3).bernoulli_(p),
    "out": lambda p: torch.bernoulli(p, out=torch.empty(3)),
    "over its argument": lambda p: torch.bernoulli(own := p.clone(), out=own),
    "with a generator": lambda p: torch.multinomial(p, 2, generator=torch.Generator().manual_seed(1)),
    "a subclass": lambda p: torch.bernoulli(p.as_subclass(Image)).as_subclass(torch.Tensor),
    "poisson": torch.poisson,
    "cholesky": lambda p: torch.linalg.cholesky(matrix(p.where(p > 0, -torch.inf))),  # An older LAPACK takes a NaN.
    "binary_cross_entropy": lambda p: torch.nn.BCELoss()(p, torch.ones(3)),
    "its target": lambda p: F.binary_cross_entropy(torch.full((3,), 0.5), p),
}
HEALTHY = torch.tensor([0.2, 0.3, 0.9])


def train(call, arguments, callbacks):
    """The loss does not depend on the call, and each applied step adds 1 to the bias."""
    model, results = torch.nn.Linear(1, 1), []
    torch.nn.init.zeros_(model.bias)
    with lb.Loop(model, torch.optim.SGD(model.parameters(), 1), callbacks) as loop:
        for argument in arguments:
            with loop.step():
                torch.manual_seed(0)
                results.append(call(argument))
                loop.backward(-model.bias.sum())
    return model.bias.item(), results


@pytest.mark.parametrize("name", CALLS)
def test_the_step_is_skipped_and_a_healthy_call_gives_the_same_bits(name):
    call, bad = CALLS[name], torch.tensor([0.2, NAN, 0.9])
    applied, results = train(call, [HEALTHY, bad, HEALTHY], [lb.NonFiniteGuard()])
    torch.manual_seed(0)
    assert applied == 2
    assert_close(results[2], call(HEALTHY), 0)
    with pytest.raises((ValueError, RuntimeError)):
        call(bad)


@pytest.mark.parametrize(
    "call",
    [
        lambda p: d.Normal(p, -p),
        lambda p: d.Categorical(logits=(p - 0.2).log()).log_prob(torch.tensor(7)),
        lambda p: d.Normal(p, p).log_prob(torch.ones(2)),
        lambda p: torch.multinomial(-p, 1),
        lambda p: torch.bernoulli(p + 1),
        lambda p: torch.normal(p, -p),
        lambda p: F.binary_cross_entropy(p + 1, p),
        lambda p: torch.linalg.cholesky(-matrix(p)),
    ],
)
def test_an_invalid_finite_argument_raises_as_without_ballast(call):
    with pytest.raises((ValueError, RuntimeError)) as stock:
        call(HEALTHY)
    with pytest.raises(stock.type) as guarded:
        train(call, [HEALTHY], [lb.NonFiniteGuard()])
    assert str(guarded.value) == str(stock.value)


def test_what_torch_accepts_is_not_skipped():
    def call(p):
        torch.linalg.cholesky_ex(matrix(p * NAN))
        return d.Categorical(logits=(p - 0.2).log()).sample(), torch.normal(p * NAN, p / 0)

    assert train(call, [HEALTHY], [lb.NonFiniteGuard()])[0] == 1


def has_kernels():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::multinomial", "BackendSelect")


def test_nothing_is_waived_where_no_step_would_be_skipped():
    def refuses(*_):
        try:
            torch.multinomial(HEALTHY * NAN, 1)
        except RuntimeError:
            refusals.append(1)

    def in_another_thread(*_):
        (thread := threading.Thread(target=refuses)).start()
        thread.join()

    refusals, stock = [], dict(vars(d.Distribution))
    hooks = [at(hook, refuses) for hook in ("on_train_batch_end", "on_validation_batch_end")]
    fit("single", FaultyNet(batches=1), [lb.NonFiniteGuard(), *hooks, at("on_before_backward", in_another_thread)])
    train(refuses, [None], [lb.GradientClip()])
    assert len(refusals) == 4
    assert dict(vars(d.Distribution)) == stock
    assert not has_kernels()


def test_the_kernels_stay_idle_while_another_thread_may_be_entering_one():
    """To remove one under such a thread was a segmentation fault."""

    def draw():
        while not is_over.is_set():
            torch.multinomial(HEALTHY, 1)
            has_drawn.set()

    has_drawn, is_over, thread = threading.Event(), threading.Event(), threading.Thread(target=draw)
    try:
        train(lambda _: (thread.start(), has_drawn.wait(10)), [None], [lb.NonFiniteGuard()])
        assert has_kernels()
        with pytest.raises(RuntimeError):
            torch.bernoulli(HEALTHY * NAN)
        assert train(torch.bernoulli, [HEALTHY * NAN, HEALTHY], [lb.NonFiniteGuard()])[0] == 1
    finally:
        is_over.set()
        thread.join()
    train(torch.bernoulli, [HEALTHY], [lb.NonFiniteGuard()])
    assert not has_kernels()


def test_a_factored_matrix_is_not_kept_alive():
    def call(p):
        torch.linalg.cholesky_ex(own := matrix(p))
        reference, own = weakref.ref(own), None
        return reference()

    assert train(call, [HEALTHY], [lb.NonFiniteGuard()])[1] == [None]


class Sampling(FaultyNet):
    """One rank meets a NaN before each unit, while the other waits for that unit's weights. The loss stays finite."""

    def on_train_start(self):
        def sample(*_):
            scale = torch.ones(2, device=self.trainer.strategy.root_device) * self.factor()
            if self.training:
                d.Normal(0.0, scale).sample(), scale.multinomial(1)

        for part in self.modules():
            if isinstance(part, torch.nn.Linear):
                part.register_forward_hook(sample)

    def training_step(self, batch, index):
        return self.loss()


@pytest.mark.every_engine
@on_engines()
def test_all_ranks_skip_when_one_meets_it_in_the_middle_of_the_forward(engine, tmp_path):
    options = {"accumulate_grad_batches": 2, "limit_val_batches": 0, "default_root_dir": tmp_path}
    trainer = fit(engine, Sampling(batches=6, faults={2: NAN}), [lb.NonFiniteGuard(), lb.BlackBox()], **options)
    (incident,) = incidents(tmp_path)
    assert (incident["batch"], incident["ranks"], incident["reproducible"]) == (2, [trainer.world_size - 1], True)
    expected = fit(engine, FaultyNet(batches=6, faults={2: NAN}), [lb.NonFiniteGuard()], **options)
    assert_close(full_weights(trainer), full_weights(expected), 0)


@pytest.mark.parametrize("wrap", ["compiled", "checkpointed"])
def test_compiled_and_repeated_forwards_are_covered(wrap):
    def act(logits):
        policy = d.Categorical(logits=logits, validate_args=wrap != "compiled")
        return policy.log_prob(policy.sample()).sum()

    model, guard, validates = torch.nn.Linear(2, 3), lb.NonFiniteGuard(), d.Distribution._validate_args
    dynamic = torch.__version__ >= "2.13"  # torch 2.6 cannot compile a distribution of any shape.
    run = torch.compile(act, backend="aot_eager", fullgraph=True, dynamic=dynamic) if wrap == "compiled" else None
    try:
        with lb.Loop(model, torch.optim.SGD(model.parameters()), [guard]) as loop:
            for value in (1, NAN, 1):
                with loop.step():
                    logits = model(torch.full((4, 2), float(value)))
                    loop.backward(run(logits) if run else checkpoint(act, logits, use_reentrant=False))
    finally:
        torch.compiler.reset()
        d.Distribution.set_default_validate_args(validates)  # The compiler switches it off for the process.
    assert guard.num_skipped == 1


@on_devices("cuda")
def test_on_a_device_the_kernel_gets_no_nan_and_the_host_does_not_wait():
    class Drawing(small.Small):
        def training_step(self, batch, index):
            F.binary_cross_entropy(*[torch.full((3,), NAN if index == 3 else 0.5, device=DEVICE)] * 2)
            torch.bernoulli(chances := torch.full((3,), 0.5, device=DEVICE), out=chances)
            return super().training_step(batch, index)

    counts, guard = [], lb.NonFiniteGuard()
    with standin.host_waits() as waits:
        small.fit(Drawing(), [guard, at("on_train_batch_end", lambda *_: counts.append(waits.total()))])
    assert guard.num_skipped == 1
    assert counts[7] - counts[6] == 1, waits  # It is the guard's read of the loss.


@on_devices("cuda")
def test_a_graph_that_an_earlier_run_has_captured_still_marks_the_step():
    """A replay writes to the address that the capture has seen, and calls no Python."""
    with (first := NanWaiver(device := torch.device("cuda", 0))).installed():
        first.note(torch.zeros((), dtype=torch.bool, device=device))
        captured = first._note
    with (second := NanWaiver(device)).installed():
        second.clear()
        captured.fill_(NAN)
        assert second.spoil(torch.ones((), device=device)).isnan()
