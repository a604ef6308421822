import copy
import pickle
from dataclasses import dataclass

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.checkpoint import checkpoint

import lightning_ballast as lb
from tests.support.models import VOCABULARY, Block, Net, Sharding, Unit, global_batch
from tests.support.releases import is_before
from tests.support.running import (
    assert_close,
    at,
    fit,
    full_weights,
    leftovers,
    logged_messages,
    make_trainer,
    on_engines,
)


class Stack(Unit):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(5, 5), nn.ReLU(inplace=True), nn.Linear(5, 5))

    def forward(self, x):
        return self.layers(x)


def inputs(number):
    return torch.randn(6, 5, generator=torch.Generator().manual_seed(number))


class Probed(Sharding):
    """Builds itself late. `extra(module, output)` is the loss. `found` has each batch's number and cached values."""

    def __init__(self, extra=None, wrap=lambda module, x: module(x)):
        super().__init__(2)
        self.extra, self.wrap, self.found = extra or (lambda module, output: output["y"].sum()), wrap, []

    def build(self):
        if not hasattr(self, "first"):
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                self.first, self.stack = Block(), Stack()
        return self

    def configure_model(self):
        self.build()
        super().configure_model()

    def forward(self, x):
        return {"y": self.wrap(self.stack, self.first(x))}

    def step(self, batch, batch_idx):
        assert not self.embedding_cache
        output = self(inputs(batch).to(self.trainer.strategy.root_device))
        self.found.append((batch, dict(self.embedding_cache), list(output)))
        return {"loss": self.extra(self, output)}

    training_step = validation_step = test_step = predict_step = step

    def val_dataloader(self):
        return range(7, 9)

    test_dataloader = predict_dataloader = val_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def inner_value(model, number):
    return model.stack.layers[0](model.first(inputs(number)))


@pytest.mark.parametrize("alone", [False, True], ids=["auxiliary", "alone"])
@on_engines()
def test_a_loss_on_a_value_from_inside_a_unit_equals_the_plain_loop(engine, alone):
    expected = Probed().build()
    for number in range(2):
        inner = inner_value(expected, number)
        (inner.square().sum() + (0 if alone else expected(inputs(number))["y"].sum())).backward()
        expected.configure_optimizers().step()
        expected.zero_grad()
    model = Probed(lambda _, output: output["stack.layers.0"].square().sum() + (0 if alone else output["y"].sum()))
    routed, options = [], {"strategy_options": {"find_unused_parameters": True}} if engine == "ddp" else {}
    look = Callback()
    look.on_train_batch_end = lambda trainer, module, outputs, *_: routed.append(list(outputs))
    trainer = fit(engine, model, [lb.EmbeddingCache(["stack.layers.0"]), look], **options)
    assert_close(full_weights(trainer), dict(expected.named_parameters()))
    assert_close(model.found[-1][1], {"stack.layers.0": inner_value(expected, 8)})  # as it was before the ReLU
    assert routed == [["loss"]] * 2
    assert not leftovers(trainer)
    assert not hasattr(model, "embedding_cache")


@pytest.mark.parametrize("whole", [False, True], ids=["submodule", "whole"])
def test_a_compiled_model_that_has_run_before_in_every_stage(whole):
    model, expected = Probed(lambda _, output: 0 * output["y"].sum()).build(), Probed().build()
    if not whole:
        model.stack = torch.compile(model.stack, backend="aot_eager", fullgraph=not is_before("torch", "2.7"))
    runner = torch.compile(model, backend="aot_eager") if whole else model
    runner(inputs(0))
    trainer = make_trainer("single", [lb.EmbeddingCache("stack.layers.0")])
    for stage in (trainer.validate, trainer.fit, trainer.test, trainer.predict):
        stage(runner)
        assert not leftovers(trainer)
    assert [number for number, *_ in model.found] == [7, 8, 0, 1, 7, 8, 7, 8, 7, 8]
    for number, values, keys in model.found:
        assert_close(values, {"stack.layers.0": inner_value(expected, number)})
        assert keys == ["y", "stack.layers.0"]
    assert list(runner(inputs(0))) == ["y"]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_recomputation_does_not_overwrite_a_value(reentrant, compiled):
    model, after = Probed(wrap=lambda module, x: checkpoint(module, x, use_reentrant=reentrant)).build(), []
    if compiled:
        model.stack = torch.compile(model.stack, backend="aot_eager")
    look = at("on_train_batch_end", lambda _, module: after.append(module.embedding_cache["stack.layers.0"]))
    with logged_messages() as messages:
        fit("single", model, [lb.EmbeddingCache("stack.layers.0", calls="all"), look], limit_val_batches=0)
    assert [[value is model.found[step][1]["stack.layers.0"][0] for value in after[step]] for step in range(2)] == [
        [True]
    ] * 2
    assert after[0][0].requires_grad
    assert not messages


def reentrant(module, x):
    return checkpoint(module, x, use_reentrant=True)


def with_a_cached_value(name, change=lambda value: value):
    return lambda module, output: output["y"].sum() + change(module.embedding_cache[name]).square().sum()


def refusing_a_lost_gradient():
    return pytest.raises(lb.UnsupportedError, match=r"'stack.layers.\d'.*reentrant.*use_reentrant=False")


@on_engines("single", "ddp", "fsdp1", "fsdp2", "zero3")
def test_a_loss_on_a_value_from_a_reentrant_checkpoint_is_refused(engine):
    trainer = make_trainer(engine, [lb.EmbeddingCache("stack.layers.0")])
    with refusing_a_lost_gradient():
        trainer.fit(Probed(with_a_cached_value("stack.layers.0"), reentrant))
    assert trainer.global_step == 0
    assert not leftovers(trainer)


@pytest.mark.parametrize("case", ["compiled", "no-parameters", "alone", "all-calls"])
def test_so_it_is_in_other_forms(case):
    name, calls = "stack.layers.1" if case == "no-parameters" else "stack.layers.0", "last"
    model = Probed(with_a_cached_value(name), reentrant).build()
    if case == "compiled":
        model.stack = torch.compile(model.stack, backend="aot_eager")
    elif case == "alone":
        model.extra = lambda module, _: module.embedding_cache[name].sum()
    elif case == "all-calls":
        model.extra, calls = with_a_cached_value(name, sum), "all"
    with refusing_a_lost_gradient():
        fit("single", model, [lb.EmbeddingCache(name, calls=calls)])


@pytest.mark.parametrize("case", ["detached", "by-the-callback", "frozen", "no-grad"])
def test_a_value_from_a_reentrant_checkpoint_that_loses_no_gradient_may_be_used(case):
    def trained(wrap):
        def with_a_teacher(module, output):
            with torch.no_grad():
                module(inputs(9).to(module.device))
            return (output["y"] - module.embedding_cache[name]).square().sum()

        name = "stack.layers.0"
        model = Probed(with_a_cached_value(name, torch.detach if case == "detached" else torch.clone), wrap).build()
        if case == "frozen":
            model.requires_grad_(False).register_parameter("scale", nn.Parameter(torch.ones(())))
            model.extra = lambda module, _: (module.scale * module.embedding_cache[name]).square().sum()
        elif case == "no-grad":
            model.extra = with_a_teacher
        return full_weights(fit("single", model, [lb.EmbeddingCache(name, detach=case == "by-the-callback")]))

    assert_close(trained(reentrant), trained(lambda module, x: module(x)))


def test_several_instances_two_calls_tuples_and_options():
    model = Probed(wrap=lambda module, x: module(module(x)) + model.rnn(x)[0]).build()
    model.rnn = nn.LSTM(5, 5)
    expected = copy.deepcopy(model)
    caches = [
        lb.EmbeddingCache("stack", calls="all"),
        lb.EmbeddingCache(["*.layers.[02]"], False, calls="first", detach=True),
        lb.EmbeddingCache(["rnn"], to_cpu=True),
    ]
    fit("single", model, caches)
    _, values, keys = model.found[0]
    x = expected.first(inputs(0))
    once = expected.stack(x)
    layers = {"stack.layers.0": inner_value(expected, 0), "stack.layers.2": once}
    assert_close(values, {"stack": [once, expected.stack(once)], "rnn": expected.rnn(x), **layers})
    assert (values["stack.layers.2"].requires_grad, values["rnn"][1][0].requires_grad) == (False, True)
    assert keys == ["y", "stack", "rnn"]


def test_a_copy_of_the_model_made_in_mid_run_is_its_own():
    copies = []
    copier = at("on_before_backward", lambda _, module: copies.append(copy.deepcopy(module)))
    model = Net(2)
    cache = lb.EmbeddingCache("net.blocks.0")
    fit("single", model, [cache, copier, at("on_after_backward", lambda _, m: pickle.dumps([m, cache]))])
    twin = copies[0]
    twin.trainer = model.trainer
    assert not torch.equal(twin.eval()(torch.arange(VOCABULARY)), model.eval()(torch.arange(VOCABULARY)))
    assert not twin.embedding_cache


class Contrastive(Net):
    """The ranks' shares are uneven, and the loss couples all samples."""

    def __init__(self, cache):
        super().__init__(2, "sgd")
        self.cache = [cache]

    def training_step(self, batch, batch_idx):
        share = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
        tokens = global_batch(batch)[0]
        self(tokens if share["num_replicas"] == 1 else tokens.split([5, 7])[share["rank"]])
        return self.coupled(self.cache[0].gather("net.tokens"))

    @staticmethod
    def coupled(values):
        return (values[:-1] * values[1:]).mean()


@on_engines()
def test_a_gathered_value_gives_the_gradient_of_the_global_batch(engine):
    expected = Net(optimizer="sgd")
    optimizer = expected.configure_optimizers()
    for number in range(2):
        optimizer.zero_grad()
        Contrastive.coupled(expected.net(global_batch(number)[0])).backward()
        optimizer.step()
    cache = lb.EmbeddingCache("net.tokens")
    assert_close(full_weights(fit(engine, Contrastive(cache), [cache])), dict(expected.named_parameters()))


@pytest.mark.parametrize(
    ("caches", "message"),
    [
        (["stak"], "'stak', which matches nothing.*Did you mean 'stack'"),
        (["y"], "returns the key 'y'.*add_to_forward_output=False"),
        (["items"], "container.*'items.0'"),
        (["stack", "sta*"], "Two EmbeddingCache callbacks name stack"),
    ],
)
def test_errors_leave_no_hook(caches, message):
    model = Probed(wrap=lambda module, x: model.y(module(x))).build()
    model.y, model.items = nn.Identity(), nn.ModuleList([nn.Identity()])
    with pytest.raises(lb.ConfigurationError, match=message):
        fit("single", model, [lb.EmbeddingCache(name) for name in caches])
    assert not leftovers(model.trainer)
    assert "forward" not in vars(model)


def test_a_dataclass_is_copied_too():
    @dataclass(frozen=True)
    class Output:
        hidden: torch.Tensor

    model = Probed(wrap=lambda module, x: module(x).hidden.relu_()).build()
    model.stack.register_forward_hook(lambda _, __, output: Output(output))
    fit("single", model, [lb.EmbeddingCache("stack", detach=True)])
    hidden = model.found[0][1]["stack"].hidden
    assert (hidden.requires_grad, hidden.min() < 0) == (False, True)
