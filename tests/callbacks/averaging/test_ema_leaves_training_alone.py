"""Live training is bit-identical with and without `EMA`, and the exported model gives what was validated."""

import os
import signal
from functools import partial

import loralib
import pytest
import schedulefree
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelPruning
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

import lightning_ballast as lb
from tests.support.regression import PROBE, WIDTH, PlainRun, Regression, mlp
from tests.support.running import (
    assert_close,
    at,
    fit,
    from_all_ranks,
    full_weights,
    leftovers,
    logged_messages,
    on_engines,
    saved_average,
    saving_on_exception,
)


def lora(trains_the_base=False):
    net = nn.Sequential(loralib.Linear(WIDTH, 16, r=2), nn.Tanh(), loralib.Linear(16, WIDTH, r=2))
    return net.requires_grad_() if trains_the_base else net


def each_layer(change):
    return lambda: mlp().apply(lambda layer: isinstance(layer, nn.Linear) and change(layer))


def transposed():
    convolution = parametrizations.spectral_norm(nn.ConvTranspose1d(4, 4, 2))
    return nn.Sequential(nn.Unflatten(1, (4, 2)), convolution, nn.Flatten(), nn.Linear(12, WIDTH))


def quantized():
    net = mlp()
    net.qconfig = quantization.get_default_qat_qconfig("fbgemm", version=0)
    return quantization.prepare_qat(net).apply(observe_in_training_alone)


def observe_in_training_alone(module):
    if isinstance(module, quantization.FakeQuantize):
        module.register_forward_pre_hook(lambda own, _: own.enable_observer(own.training))


class Caching(nn.Linear):
    """Keeps what it derives from its weight in evaluation, as LeViT's attention does."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.cache = {}

    def train(self, mode=True):
        self.cache = {} if mode and self.cache else self.cache
        return super().train(mode)

    def forward(self, inputs):
        return (
            inputs @ (self.weight.tanh() if self.training else self.cache.setdefault(0, self.weight.tanh())) + self.bias
        )


NETWORKS = {
    "loralib": lora,
    "loralib-with-base": partial(lora, trains_the_base=True),
    "cache": Caching,
    "spectral_norm": each_layer(parametrizations.spectral_norm),
    "older-spectral_norm": each_layer(nn.utils.spectral_norm),
    "transposed-spectral_norm": transposed,
    "weight_norm": each_layer(parametrizations.weight_norm),
    "older-weight_norm": each_layer(nn.utils.weight_norm),
    "orthogonal": each_layer(parametrizations.orthogonal),
    "pruning": each_layer(partial(prune.l1_unstructured, name="weight", amount=0.5)),
    "quantization": quantized,
}


class Retraining(Regression):
    """Lightning restores the `training` flags after validation, and never calls `train`, which loralib needs."""

    def on_train_batch_start(self, *_):
        self.train()


def check(engine, make_model, folder, others=list, **options):
    """Returns the model that ran with the average."""
    without = full_weights(fit(engine, make_model(), others(), val_check_interval=2, **options))
    model = make_model()
    trainer = fit(engine, model, [*others(), lb.EMA(0.5)], val_check_interval=2, **options)
    assert_close(full_weights(trainer), without, 0)
    assert not leftovers(trainer)
    trainer.save_checkpoint(folder / "last.ckpt")
    from_all_ranks(None)
    fresh = make_model()
    fresh.load_state_dict(lb.load_averaged(folder / "last.ckpt"))
    assert_close(fresh.body.eval()(PROBE).detach(), model.seen["validate"][-1])
    return model


@pytest.mark.parametrize("name", [name for name in NETWORKS if name != "loralib-with-base"])
def test_layers_that_derive_their_weights(name, tmp_path):
    class EndingInTraining(Retraining):
        def on_train_end(self):
            self.train()  # loralib's checkpoints hold the weights as they were before the merge.

    check("single", partial(EndingInTraining, NETWORKS[name]), tmp_path)


@pytest.mark.parametrize("name", ["loralib", "loralib-with-base", "cache"])
@on_engines("single", "ddp", "zero2")
def test_they_derive_them_from_the_average(engine, name):
    model, plain = Retraining(NETWORKS[name]), PlainRun(NETWORKS[name]).train(range(8))
    trainer = fit(engine, model, [lb.EMA(0.5)], val_check_interval=2)
    without = fit(engine, Retraining(NETWORKS[name]), val_check_interval=2)
    for each in (trainer, without):
        each.lightning_module.train()  # The last validation has left loralib's weights merged.
    assert_close(full_weights(trainer), full_weights(without), 0)
    plain.model.load_state_dict(plain.average)
    assert_close(model.seen["validate"][-1], plain.model["body"].eval()(PROBE).detach())


def test_a_change_of_mode_inside_averaged_holds_for_the_live_weights_too():
    model, ema = Retraining(lora), lb.EMA(0.5, after_fit="live")
    fit("single", model, [ema], limit_val_batches=0)
    live = model.body(PROBE).detach()
    with ema.averaged():
        assert not torch.allclose(model.eval().body(PROBE), live)
    assert model.body.net[0].merged
    assert_close(model.body(PROBE).detach(), live)


@pytest.mark.parametrize("buffers", ["average", "copy"])
@on_engines("single", "ddp", "fsdp1", "zero2")
def test_an_average_under_spectral_norm_has_a_norm_of_one(engine, buffers):
    make = NETWORKS["older-spectral_norm"]
    model, plain = Regression(make), PlainRun(make).train(range(8))
    fit(engine, model, [lb.EMA(0.5, buffers=buffers)])
    exact = mlp()
    for index in (0, 2):
        weight = plain.average[f"body.net.{index}.weight_orig"]
        exact[index].weight.data = weight / torch.linalg.matrix_norm(weight, 2)
        exact[index].bias.data = plain.average[f"body.net.{index}.bias"]
    assert_close(model.seen["validate"], [exact(PROBE).detach()])


def test_a_pruning_mask_stays_a_mask():
    def prune_more(trainer, module):
        if trainer.global_step == 6:
            prune.l1_unstructured(module.body.net[0], "weight", amount=0.5)

    model, ema = Regression(NETWORKS["pruning"]), lb.EMA(0.5)
    fit("single", model, [at("on_train_batch_start", prune_more), ema])
    with ema.averaged():
        assert model.body.net[0].weight_mask.mean() == 0.25


def schedule_free(parameters):
    optimizer = schedulefree.AdamWScheduleFree(parameters, 0.02)
    optimizer.train()
    return optimizer


class SwitchingCallback(Callback):
    def on_validation_start(self, trainer, _):
        trainer.optimizers[0].eval()

    def on_validation_end(self, trainer, _):
        trainer.optimizers[0].train()


class SwitchingModule(Regression):
    def on_validation_start(self):
        self.probe()
        self.optimizers().eval()

    def on_validation_end(self):
        self.optimizers().train()


@on_engines("single", "ddp", "fsdp2", "zero0")
def test_a_schedule_free_optimizer_switches_the_live_weights(engine, tmp_path):
    check(engine, partial(SwitchingModule, optimizer=schedule_free), tmp_path)
    check(engine, partial(Regression, optimizer=schedule_free), tmp_path, lambda: [SwitchingCallback()])


def test_a_schedule_free_optimizer_that_is_switched_after_fit_leaves_the_average_alone():
    trainers = [fit("single", SwitchingModule(optimizer=schedule_free), callbacks) for callbacks in ([], [lb.EMA(0.5)])]
    for trainer in trainers:
        trainer.optimizers[0].eval()
    model = trainers[1].lightning_module
    assert_close(model.body.eval()(PROBE).detach(), model.seen["validate"][-1], 0)
    assert_close(*map(full_weights, trainers), 0)


@on_engines("single", "ddp", "fsdp2", "zero2", "zero3")
def test_a_start_hook_that_runs_the_model_gets_the_average(engine):
    class Preparing(Regression):
        def on_validation_start(self):
            self.prepared = self.probe()

    model = Preparing()
    trainer = fit(engine, model, [lb.EMA(0.5)])
    assert_close([model.prepared], model.seen["validate"], 0)
    assert_close(full_weights(trainer), PlainRun().train(range(8)).weights)
    assert not leftovers(trainer)


@on_engines()
def test_a_write_in_validation_reaches_neither_the_average_nor_the_live_weights(engine):
    class Writing(Regression):
        def on_validation_epoch_end(self):
            for parameter in self.parameters():
                getattr(parameter, "ds_tensor", parameter).data.zero_()

    ema, plain = lb.EMA(0.5), PlainRun().train(range(8))
    trainer = fit(engine, Writing(), [ema], val_check_interval=2)
    assert_close((full_weights(trainer), saved_average(ema)), (plain.weights, plain.average))


@pytest.mark.parametrize("in_a_callback", [False, True])
@on_engines("single", "ddp", "zero2")
def test_edits_that_undo_each_other_land_on_the_same_weights(engine, in_a_callback):
    def scale(module, factor):
        module.body.net[2].weight.data.mul_(factor)

    class Doubling(Regression):
        def on_validation_start(self):
            scale(self, 2)

        def on_validation_end(self):
            scale(self, 0.5)

    hooks = [
        at("on_validation_start", lambda _, own: scale(own, 2)),
        at("on_validation_end", lambda _, own: scale(own, 0.5)),
    ]
    model, ema, plain = Regression() if in_a_callback else Doubling(), lb.EMA(0.5), PlainRun().train(range(8))
    trainer = fit(engine, model, [hooks[0], ema, hooks[1]] if in_a_callback else [ema], val_check_interval=2)
    assert_close((full_weights(trainer), saved_average(ema)), (plain.weights, plain.average))
    plain.model.load_state_dict(plain.average)
    scale(plain.model, 2)
    assert_close(model.seen["validate"][-1], plain.model["body"](PROBE).detach())


def test_an_end_hook_with_no_start_hook_gets_the_live_weights():
    class Looking(Regression):
        def on_validation_end(self):
            self.looked = {name: value.clone() for name, value in self.state_dict().items()}

    fit("single", model := Looking(), [lb.EMA(0.5), at("on_validation_end", lambda *_: None)])
    assert_close(model.looked, PlainRun().train(range(8)).weights, 0)


def test_stock_pruning_ranks_by_the_live_weights():
    def pruned(*callbacks):
        pruning = ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False)
        return full_weights(fit("single", Regression(), [pruning, *callbacks], max_epochs=3))

    assert_close(pruned(lb.EMA(0.9, after_fit="live")), pruned(), 0)


def with_norms():
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)) for _ in range(2)))


def test_a_checkpoint_of_the_trainable_parameters_alone_is_exported(tmp_path):
    class Small(Regression):
        def on_save_checkpoint(self, checkpoint):
            kept = [name for name, _ in self.body.net[1].named_parameters("body.net.1")]
            checkpoint["state_dict"] = {name: checkpoint["state_dict"][name] for name in kept}

    model, fresh = Small(with_norms), Small(with_norms).eval()
    fit("single", model, [lb.LayerFreezer(["body.net.0"]), lb.EMA(0.5)]).save_checkpoint(tmp_path / "small.ckpt")
    exported = lb.load_averaged(tmp_path / "small.ckpt")
    assert all(name.startswith("body.net.1.") for name in exported)
    fresh.load_state_dict(exported, strict=False)
    assert_close([fresh.body(PROBE).detach()], model.seen["validate"], 0)


def test_one_warning_for_an_average_that_is_mostly_the_initial_weights():
    def warnings(rule):
        with logged_messages() as messages:
            fit("single", Regression(), [lb.EMA(rule)], val_check_interval=2)
        return [message for message in messages if "initial weights" in message]

    (warning,) = warnings(0.9)
    assert warning.startswith("After 2 steps, 81% of the average")
    assert not warnings(lb.rules.WarmupDecay(0.999))


class InterruptingCopies(torch.overrides.TorchFunctionMode):
    """Presses Ctrl-C at one of the writes to the model's parameters."""

    def __init__(self, model, at_write):
        super().__init__()
        self.addresses, self.writes_left = {parameter.data_ptr() for parameter in model.parameters()}, at_write

    def __torch_function__(self, function, _, args=(), kwargs=None):
        if function is torch.Tensor.copy_ and args[0].data_ptr() in self.addresses:
            self.writes_left -= 1
            if self.writes_left == 0:
                os.kill(os.getpid(), signal.SIGINT)
        return function(*args, **kwargs or {})


@pytest.fixture
def ctrl_c():
    """Lightning ignores SIGINT for good once it has had one."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("at_write", range(1, 13), ids=lambda n: ("rollback", "in", "out")[(n - 1) // 4] + str(n))
def test_ctrl_c_inside_an_edit_leaves_the_model_and_the_emergency_checkpoint_whole(at_write, tmp_path):
    model = Regression(batches=4, faults={3: 1e3})
    callbacks = [lb.EMA(0.5), lb.SpikeRollback(100, snapshot_every=2, confirm_steps=1)]
    with InterruptingCopies(model, at_write), pytest.raises((SystemExit, KeyboardInterrupt)):
        fit("single", model, [*callbacks, saving_on_exception(tmp_path, "last")], enable_checkpointing=True)
    plain, saved = PlainRun().train(range(2)), tmp_path / "last.ckpt"
    assert_close(dict(model.state_dict()), plain.weights, 0)
    assert_close(dict(torch.load(saved, weights_only=False)["state_dict"]), plain.weights, 0)
    assert_close(lb.load_averaged(saved), plain.average)


@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_inside_an_update_waits_for_the_average():
    model, ema = Regression(), lb.EMA(0.5)
    press = at("on_before_optimizer_step", lambda t, _: t.global_step == 2 and os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises((SystemExit, KeyboardInterrupt)):
        fit("single", model, [ema, press])
    plain = PlainRun().train(range(3))
    assert_close((dict(model.state_dict()), saved_average(ema)), (plain.weights, plain.average))
