"""An update that no callback could see is refused, and edits of the weights that are no update are not."""

import pytest
import torch
from pytorch_optimizer import SAM

import lightning_ballast as lb
from tests.support.regression import PlainRun, Regression, batch, mlp
from tests.support.running import assert_close, fit, full_weights, on_engines, saved_average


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
