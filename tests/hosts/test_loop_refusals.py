"""What a Loop cannot do it refuses by name, and other libraries' loops are refused with the way out."""

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn

import lightning_ballast as lb
from tests.support.models import Ramp
from tests.support.running import fit, on_engines


def model_and_optimizer():
    model = nn.Linear(1, 1)
    return model, torch.optim.SGD(model.parameters(), lr=1.0)


@pytest.mark.parametrize(
    "callback",
    [lb.BlackBox(), lb.EmbeddingCache("body"), lb.InputNormalizer({"x": 2}), EarlyStopping("loss")],
    ids=lambda callback: type(callback).__name__,
)
def test_a_callback_that_needs_a_trainer(callback):
    with pytest.raises(lb.UnsupportedError, match=f"cannot run {type(callback).__name__}"):
        lb.Loop(*model_and_optimizer(), [callback])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda model, optimizer: lb.Loop(model, None), r"`optimizer` must be.*got \[None\]"),
        (lambda model, optimizer: lb.Loop(nn.ReLU(), optimizer), "ReLU has no parameters"),
        (lambda model, optimizer: lb.Loop(nn.DataParallel(model), optimizer), "cannot run a DataParallel"),
        (lambda model, optimizer: lb.Loop(model, torch.optim.LBFGS(model.parameters())), "cannot run L-BFGS"),
        (lambda model, optimizer: lb.Loop(model, optimizer, [lb.EMA(), lb.EMA()]), "saved as 'ballast.EMA'"),
        (lambda model, optimizer: lb.Loop(model, optimizer, state={"epoch": 3}), r"state\['epoch'\].*got 3"),
        (lambda model, optimizer: lb.Loop(*Fabric(accelerator="cpu").setup(model, optimizer)), "`fabric=fabric`"),
        (lambda model, optimizer: lb.Loop(model, optimizer).step().__enter__(), "needs an open loop"),
        (lambda model, optimizer: lb.Loop(model, optimizer).backward(model.bias.sum()), "outside a step"),
    ],
)
def test_a_wrong_use_is_named(build, message):
    with pytest.raises(lb.BallastError, match=message):
        build(*model_and_optimizer())


def test_a_save_inside_a_step_and_a_callback_in_two_loops(tmp_path):
    ema = lb.EMA()
    with lb.Loop(*model_and_optimizer(), [ema]) as loop:
        with loop.step(), pytest.raises(lb.ConfigurationError, match="between two steps"):
            loop.save(tmp_path)
        with pytest.raises(lb.ConfigurationError, match="EMA is in use in another run"):
            lb.Loop(*model_and_optimizer(), [ema]).__enter__()


@on_engines("zero2")
def test_a_deepspeed_engine_and_a_part_under_its_own_ddp(engine):
    trainer = fit(engine, Ramp(1))
    with pytest.raises(lb.UnsupportedError, match=r"cannot run a DeepSpeedEngine.*DeepSpeedStrategy"):
        lb.Loop(trainer.strategy.model, trainer.optimizers)
    model, optimizer = model_and_optimizer()
    with pytest.raises(lb.UnsupportedError, match="'0' has a DDP wrapper of its own"):
        lb.Loop(nn.Sequential(nn.parallel.DistributedDataParallel(model)), optimizer)


def test_fabrics_own_list_of_callbacks():
    fabric, message = (
        Fabric(accelerator="cpu", callbacks=[lb.NonFiniteGuard()]),
        r"NonFiniteGuard.*lb\.Loop\(.*fabric=fabric",
    )
    model, optimizer = model_and_optimizer()
    with pytest.raises(lb.UnsupportedError, match=message):
        fabric.setup(model, optimizer)
    with pytest.raises(lb.UnsupportedError, match=message):  # Set up apart, only the step calls a hook.
        fabric.setup_optimizers(optimizer).step()


def test_hugging_faces_trainer(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})  # It writes to it.
    from transformers import Trainer, TrainingArguments

    with pytest.raises(lb.UnsupportedError, match=r"EMA cannot run under Hugging Face's Trainer.*lb\.Loop"):
        Trainer(nn.Linear(1, 1), TrainingArguments(tmp_path, use_cpu=True, report_to=[]), callbacks=[lb.EMA()])
