"""An update that no callback could see is refused, and edits of the weights that are no update are not."""

import pytest
import torch
from pytorch_optimizer import SAM

import lightning_ballast as lb
from tests.support.regression import PlainRun, Regression, adamw, batch, mlp
from tests.support.running import assert_close, fit, full_weights, logged_messages, on_engines, rank, saved_average


def sam(parameters):
    return SAM(parameters, torch.optim.SGD, lr=0.5, rho=0.05)


class Manual(Regression):
    def __init__(self, step, **options):
        super().__init__(**options)
        self.automatic_optimization, self.take_step = False, step

    def backward_pass(self):
        self.manual_backward(self.loss())

    def training_step(self, *_):
        self.take_step(self, self.optimizers())


def with_a_closure(module, optimizer):
    module.backward_pass()
    optimizer.step(closure=module.backward_pass)
    optimizer.zero_grad()


def in_two_calls(module, optimizer):
    module.backward_pass()
    optimizer.first_step(zero_grad=True)
    module.backward_pass()
    optimizer.second_step(zero_grad=True)


def by_hand(module, optimizer):
    optimizer.zero_grad()
    module.backward_pass()
    for parameter in module.parameters():
        parameter.data.sub_(parameter.grad, alpha=0.1)


@on_engines("single", "ddp")
def test_two_passes_in_a_closure_are_clipped_and_averaged(engine):
    ema, plain = lb.EMA(0.5), PlainRun(optimizer=sam)
    trainer = fit(engine, Manual(with_a_closure, optimizer=sam), [lb.GradientClip(0.05), ema])
    for number in range(8):
        plain.backward(number)
        plain.optimizer.first_step(zero_grad=True)
        plain.backward(number)
        torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 0.05)
        plain.optimizer.second_step(zero_grad=True)
        plain.update_average()
    assert_close((full_weights(trainer), saved_average(ema)), (plain.weights, plain.average))


@pytest.mark.parametrize(
    ("step", "callback", "message"),
    [
        (with_a_closure, lb.NonFiniteGuard, "SAM moves the weights before it takes the gradients"),
        (in_two_calls, lb.EMA, r"SGD.step\(\) was called past Lightning"),
        (by_hand, lb.GradientClip, "changed after a backward, but no optimizer step was announced"),
    ],
)
@on_engines("single", "ddp")
def test_what_cannot_be_followed_is_refused_on_all_ranks(engine, step, callback, message):
    model = Manual(step, optimizer=sam)
    with pytest.raises(lb.UnsupportedError, match=message):
        fit(engine, model, [callback()])
    assert model.batch_number <= 2


def test_a_callback_that_leaves_steps_alone_refuses_none():
    expected = full_weights(fit("single", Manual(in_two_calls, optimizer=sam)))
    assert_close(full_weights(fit("single", Manual(in_two_calls, optimizer=sam), [lb.StepTimer()])), expected, 0)


class StepsByItself(Regression):
    """As scvi-tools' Pyro models do, it gives Lightning an optimizer that only moves `global_step` on."""

    def __init__(self, *, moves_global_step=True):
        super().__init__()
        self.automatic_optimization, self.moves_global_step = False, moves_global_step
        self.own = adamw(self.body.parameters())

    def training_step(self, *_):
        self.own.zero_grad()
        self.loss().backward()
        self.own.step()
        if self.moves_global_step:
            self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD([torch.zeros(1, requires_grad=True)])


class SavesItsOptimizer(StepsByItself):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = self.own.state_dict()

    def on_load_checkpoint(self, checkpoint):
        self.own.load_state_dict(checkpoint["own"])


def past_the_wrapper(module, _):
    optimizer = module.optimizers(use_pl_optimizer=False)
    optimizer.zero_grad()
    module.backward_pass()
    optimizer.step()


def those_that_need_no_step(folder):
    return [
        *(lb.ExactResume(), lb.Watchdog(), lb.Preemption(folder), lb.StepTimer(), lb.EmbeddingCache("body")),
        *(lb.UnusedParameters(2, action="raise"), lb.InputNormalizer({"x": 2.0}, optional=["x"])),
    ]


@pytest.mark.parametrize("make", [StepsByItself, lambda: Manual(past_the_wrapper)], ids=["own", "past-the-wrapper"])
def test_callbacks_that_need_no_step_let_a_module_step_by_itself(make, tmp_path):
    trainer = fit("single", make(), those_that_need_no_step(tmp_path))
    assert_close(full_weights(trainer), PlainRun().train(range(8)).weights)


@pytest.mark.parametrize("callback", [lb.EMA, lb.GradientClip, lb.NonFiniteGuard, lb.SpikeRollback, lb.LayerStats])
def test_the_refusal_names_the_callback_that_needs_the_step(callback):
    with pytest.raises(lb.UnsupportedError, match=f"past Lightning, where {callback.__name__} cannot see it"):
        fit("single", StepsByItself(), [lb.ExactResume(), callback()])


def test_a_callback_that_counts_steps_needs_only_those_of_lightnings_optimizers():
    assert fit("single", StepsByItself(), [Counting()]).global_step == 8
    with pytest.raises(lb.UnsupportedError, match="where Counting cannot see it"):
        fit("single", Manual(past_the_wrapper), [Counting()])


class Counting(lb.StepCallback):
    def after_update(self, step):
        self.last = step.number


def stopped_and_resumed(engine, make, folder):
    """Returns the final weights, and what each of the two runs has said of its exactness."""
    model, said = make(), []
    model.on_train_batch_end = lambda *_: model.batch_number == 3 and model.trainer.save_checkpoint(folder / "stop")
    for module, path in ((model, None), (make(), folder / "stop")):
        with logged_messages() as messages:
            trainer = fit(engine, module, [lb.ExactResume()], ckpt_path=path)
        said.append([message for message in messages if "exact" in message])
    return full_weights(trainer), said


@pytest.mark.parametrize(
    "make",
    [
        SavesItsOptimizer,
        lambda: SavesItsOptimizer(moves_global_step=False),
        lambda: Manual(past_the_wrapper),
        lambda: Manual(by_hand),
    ],
    ids=["own", "own-alone", "past-the-wrapper", "by-hand"],
)
def test_a_module_that_steps_by_itself_resumes_exactly(make, tmp_path):
    weights, said = stopped_and_resumed("single", make, tmp_path)
    assert_close(weights, full_weights(fit("single", make())), 0)
    assert said == [[], []]


@on_engines("ddp", "fsdp2")
def test_so_it_does_on_several_ranks(engine, tmp_path):
    weights, _ = stopped_and_resumed(engine, lambda: Manual(past_the_wrapper), tmp_path)
    assert_close(weights, PlainRun().train(range(8)).weights)


@on_engines("single", "ddp")
def test_a_resume_that_loses_an_optimizers_state_is_not_called_exact(engine, tmp_path):
    _, (before, after) = stopped_and_resumed(engine, StepsByItself, tmp_path)
    assert ["state of the AdamW" in each and "on_save_checkpoint" in each for each in before] == [True] * (rank() == 0)
    assert [each.startswith("This resume is not exact") for each in after] == [True] * (rank() == 0)


def test_the_state_of_a_parameter_may_be_a_bare_tensor():
    class Remembering(torch.optim.Optimizer):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                self.state[parameter] = parameter.grad.clone()

    model = StepsByItself()
    model.own = Remembering(model.body.parameters(), {})
    with logged_messages() as messages:
        fit("single", model, [lb.ExactResume()])
    assert sum("state of the Remembering" in message for message in messages) == 1


def test_an_inner_loops_optimizer_has_no_state_to_save(tmp_path):
    class Adapting(Regression):
        def training_step(self, *_):
            inner = torch.optim.Adam([latent := torch.ones(2, requires_grad=True)])
            for _ in range(2):
                latent.square().sum().backward()
                inner.step()
            return self.loss()

    assert stopped_and_resumed("single", Adapting, tmp_path)[1] == [[], []]


def test_a_loop_refuses_a_second_optimizer_only_for_a_callback_that_needs_it(tmp_path):
    def train(callback):
        model = mlp()
        own, other = adamw(model[0].parameters()), adamw(model[2].parameters())
        with lb.Loop(model, own, [callback], log_folder=tmp_path) as loop, loop.step():
            loop.backward(model(batch(0)[0]).sum())
            other.step()
        return loop.global_step

    assert train(lb.UnusedParameters(action="raise")) == 1
    with pytest.raises(lb.ConfigurationError, match="where no callback can see it"):
        train(lb.GradientClip())


def test_an_optimizer_inside_backward_is_refused():
    model = Regression()
    inside = torch.optim.SGD([weight := model.body.net[0].weight], lr=0.1)
    weight.register_post_accumulate_grad_hook(lambda _: inside.step())
    with pytest.raises(lb.UnsupportedError, match="past Lightning"):
        fit("single", model, [lb.NonFiniteGuard()])


def test_noise_on_the_weights_between_accumulated_batches_is_no_update():
    def step(module, optimizer):
        module.backward_pass()
        module.body.net[0].weight.data.add_(0.01)
        if module.batch_number % 4 == 3:
            optimizer.step()
            optimizer.zero_grad()

    trainer = fit("single", Manual(step), [lb.EMA(0.5), lb.NonFiniteGuard()])
    assert_close(full_weights(trainer), full_weights(fit("single", Manual(step))), 0)


def test_a_loop_refuses_the_optimizer_inside_a_wrapper(tmp_path):
    model = mlp()
    optimizer = sam(model.parameters())
    with lb.Loop(model, optimizer, [lb.EMA()], log_folder=tmp_path) as loop:
        with pytest.raises(lb.ConfigurationError, match="where no callback can see it"), loop.step():
            loop.backward(model(batch(0)[0]).sum())
            optimizer.first_step()
            optimizer.second_step()
        assert loop.global_step == 0
