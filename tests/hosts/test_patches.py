"""The table of patches is whole, and ordinary code beside it goes on working."""

import ast
import pickle
import re
from pathlib import Path

import lightning as L
import pytest
import torch

import lightning_ballast as lb
from lightning_ballast.hosts.lightning import patches
from lightning_ballast.patching import Wrapper
from tests.support.models import Ramp, filled
from tests.support.project import QUIET
from tests.support.running import assert_close, at, fit, leftovers, wrapped_methods

HOST = {path: ast.parse(path.read_text()) for path in Path(patches.__file__).parent.glob("*.py")}


def test_only_the_table_wraps_a_method_of_lightning_and_no_callback_wraps_any():
    files = [*HOST, *(Path(lb.__file__).parent / "callbacks").rglob("*.py")]
    wrapping = [path.name for path in files if re.search(r"intercepted|patch_for_good", path.read_text())]
    assert wrapping == ["patches.py"]


def test_the_table_has_every_private_name_that_the_host_uses():
    def is_own(node):
        return ast.unparse(node.value) in ("self", "super()")

    nodes = [node for tree in HOST.values() for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    used = {node.attr for node in nodes if re.match("_[^_]", node.attr) and not is_own(node)}
    listed = {name for patch in patches.PATCHES for name in (patch.method, *patch.needs)}
    listed |= {name for names in (*patches.READS.values(), *(each.names for each in patches.WRITES)) for name in names}
    assert used - listed == {"_driver", "_has_users_hooks", "_run", "_orig_mod"}  # These are Ballast's and torch's.


def test_every_row_is_used_and_has_a_known_owner():
    source = "".join(path.read_text() for path in HOST)
    rows = [name for name, row in vars(patches).items() if isinstance(row, patches.Patch) and row.event is None]
    assert [name for name in rows if f"patches.{name}" not in source] == []
    assert {row.owner for row in (*patches.PATCHES, *patches.WRITES)} | set(patches.READS) == set(patches.OWNERS)


def wrapped_in_a_step(callbacks):
    seen = {}
    fit(
        "single",
        Ramp(),
        [*callbacks, at("on_train_batch_end", lambda trainer, _: seen.update(wrapped_methods(trainer)))],
    )
    return seen


def test_a_method_is_wrapped_once_however_many_subscribe(tmp_path):
    callbacks = [lb.EMA(), lb.ExactResume(), lb.StepTimer(), lb.Watchdog(), lb.Preemption(tmp_path)]
    wrappers = wrapped_in_a_step(callbacks)
    assert ("evaluation loop", "run") in wrappers
    assert not any(isinstance(wrapper.__wrapped__, Wrapper) for wrapper in wrappers.values())


def test_a_method_is_wrapped_only_for_a_subscriber():
    alone, averaged = wrapped_in_a_step([lb.GradientClip()]), wrapped_in_a_step([lb.GradientClip(), lb.EMA()])
    assert not {"_on_evaluation_start", "_run_stage", "batch_to_device", "setup_data"} & {name for _, name in alone}
    assert {"_on_evaluation_start", "_run_stage"} <= {name for _, name in averaged}


def test_a_leftover_on_any_loop_is_found():
    trainer = fit("single", Ramp(), [lb.EMA()])
    for loop in (trainer.test_loop, trainer.predict_loop):
        with patches.subscribed(trainer, {patches.EVALUATION: lambda run: run()}, only=loop):
            assert len(leftovers(trainer)) == 1
    assert not leftovers(trainer)


def test_a_wrapper_of_the_users_outlives_ours_beneath_it():
    calls = []

    def wrap(trainer, _):
        step = trainer.strategy.optimizer_step
        trainer.strategy.optimizer_step = lambda *args, **kwargs: calls.append(1) or step(*args, **kwargs)

    trainer = fit("single", model := Ramp(), [lb.EMA(0.5), at("on_train_start", wrap)])
    trainer.callbacks = [each for each in trainer.callbacks if isinstance(each, lb.EMA)]
    trainer.fit_loop.max_epochs, trainer.fit_loop.epoch_loop.max_steps = 100, 6
    trainer.fit(model)
    assert len(calls) == trainer.callbacks[0].num_updates == 6


def test_a_trainer_pickles_after_a_run_and_its_copy_saves(tmp_path):
    copy = pickle.loads(pickle.dumps(fit("single", Ramp(), [lb.EMA(0.5)])))
    copy.save_checkpoint(tmp_path / "copy.ckpt")
    assert torch.load(tmp_path / "copy.ckpt")["global_step"] == 4


class SavingTwice(L.Trainer):
    def save_checkpoint(self, filepath, tag=None, **options):
        super().save_checkpoint(filepath, **options)
        super().save_checkpoint(f"{filepath}.{tag}", weights_only=True)
        return tag


def test_a_subclass_saves_with_arguments_of_its_own(tmp_path):
    trainer = SavingTwice(callbacks=[lb.EMA(0.5)], **QUIET)
    trainer.fit(Ramp())
    assert trainer.save_checkpoint(tmp_path / "run", "best") == "best"
    for name, value in (("run", 4.0), ("run.best", 3.0625)):
        assert_close(torch.load(tmp_path / name)["state_dict"]["body.w"], filled(value), 0)


def test_the_steps_are_those_that_a_subclass_counts():
    class Later(L.Trainer):
        @property
        def global_step(self):
            return super().global_step + 100

    class Counting(lb.StepCallback):
        def after_update(self, step):
            numbers.append(step.number)

    numbers = []
    Later(callbacks=[Counting()], **QUIET).fit(Ramp())
    assert numbers == [100, 101, 102, 103]


@pytest.mark.parametrize("hook", ["on_before_zero_grad", "on_after_backward"])
def test_the_hooks_of_every_callback_can_be_called(hook):
    def call_all(trainer, module):
        for callback in trainer.callbacks:
            getattr(callback, hook)(trainer, module, *trainer.optimizers[: hook == "on_before_zero_grad"])

    ema = lb.EMA()
    fit("single", Ramp(), [lb.GradientClip(), ema, at("on_train_batch_end", call_all)])
    assert ema.num_updates == 4


def test_a_class_with_a_familiar_name_is_not_taken_for_lightnings():
    class Scored(Ramp):
        def __init__(self):
            super().__init__()
            self.stem = torch.nn.Linear(1, 1)

        def on_validation_epoch_end(self):
            self.log("score", 1.0)

    freezer = lb.LayerFreezer(thawing=lb.rules.ThawOnPlateau(["stem"], monitor="score"))
    assert fit("single", Scored(), [freezer, type("EarlyStopping", (L.Callback,), {})()]).global_step == 4
