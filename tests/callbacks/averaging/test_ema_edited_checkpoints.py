"""What `on_load_checkpoint` changes is what is evaluated. The other averages go on."""

import pytest
import torch

import lightning_ballast as lb
from tests.support.models import Ramp, Vector, filled
from tests.support.running import assert_close, at, fit, logged_messages, make_trainer, on_engines


class Shifted(Ramp):
    """It evaluates `w + shift`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(()))

    def probe(self):
        return self() + self.shift


class Moved(Shifted):
    def on_load_checkpoint(self, checkpoint):
        if "state_dict" in checkpoint:
            checkpoint["state_dict"]["shift"] = torch.tensor(100.0)
        else:
            self.shift.fill_(100)


def saved(engine, folder, model=None, callback=None, **options):
    fit(engine, model or Shifted(), [callback or lb.EMA(0.5)], **options).save_checkpoint(folder / "a.ckpt")
    return folder / "a.ckpt"


@on_engines()
@pytest.mark.parametrize("by", ["module", "callback"])
def test_a_resume_validates_with_the_edit(engine, by, tmp_path):
    options = {"sharded_checkpoint": by == "callback"}
    editor = [at("on_load_checkpoint", lambda _, module: module.shift.fill_(100))] * (by == "callback")
    model, path = Moved() if by == "module" else Shifted(), saved(engine, tmp_path, **options)
    fit(engine, model, [lb.EMA(0.5), *editor], max_epochs=2, ckpt_path=path, **options)
    assert_close(model.seen["validate"][-1], filled(107 + 0.5**8), 0)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda weights: weights["body.w"].mul_(2), filled(8)),
        (lambda weights: weights.pop("body.w"), filled(0)),
        (lambda weights: weights.update({"body.w": filled(7, size=2)}), filled(7, size=2)),
        (lambda weights: weights.update(shift=weights["shift"].clone()), filled(3.0625)),
    ],
    ids=["in-place", "removed", "another-shape", "the-same-values"],
)
def test_a_test_uses_the_edit(edit, expected, tmp_path):
    model = Shifted()
    model.body, model.strict_loading = Vector(len(expected)), False
    model.on_load_checkpoint = lambda checkpoint: edit(checkpoint["state_dict"])
    make_trainer("single", [lb.EMA(0.5)]).test(model, ckpt_path=saved("single", tmp_path), verbose=False)
    assert_close([*model.seen["test"], model.body.w.data], [expected] * 2, 0)


class Packed(Shifted):
    def on_save_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        checkpoint["state_dict"] = {"w": weights["body.w"], "shift": weights["shift"].half()}

    def on_load_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        checkpoint["state_dict"] = {"body.w": weights["w"], "shift": weights["shift"].float()}


def test_a_hook_that_undoes_the_saves_own_is_no_edit(tmp_path):
    path = saved("single", tmp_path, Packed())
    with logged_messages() as messages:
        fit("single", model := Packed(), [lb.EMA(0.5)], max_epochs=2, ckpt_path=path)
    assert_close(model.seen["validate"][-1], filled(7 + 0.5**8), 0)
    assert not messages


def load_by_hand(model, checkpoint):
    model.load_state_dict(checkpoint["state_dict"])
    checkpoint["state_dict"].clear()


def widen(_, checkpoint):
    checkpoint["state_dict"]["body.w"] = checkpoint["state_dict"]["body.w"].double()


@pytest.mark.parametrize("hook", [load_by_hand, widen])
def test_a_hook_after_which_the_model_has_the_checkpoints_values_is_no_edit(hook, tmp_path):
    model = Shifted()
    model.strict_loading, model.on_load_checkpoint = False, lambda checkpoint: hook(model, checkpoint)
    make_trainer("single", [lb.EMA(0.5)]).test(model, ckpt_path=saved("single", tmp_path), verbose=False)
    assert_close(model.seen["test"], [filled(3.0625)], 0)


def test_a_buffer_that_is_a_conjugated_view_is_compared_too(tmp_path):
    def filtering():
        (model := Moved()).register_buffer("filter", torch.full((3,), 1j).conj())
        return model

    path = saved("single", tmp_path, filtering())
    fit("single", model := filtering(), [lb.EMA(0.5)], max_epochs=2, ckpt_path=path)
    assert_close(model.seen["validate"][-1], filled(107 + 0.5**8), 0)


class Taught(Ramp):
    def __init__(self, edits=None):
        super().__init__()
        self.teacher, self.edits = Vector(5).requires_grad_(False), edits or {}

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"].update(self.edits)


@on_engines("single", "ddp")
@pytest.mark.parametrize(("name", "expected"), [("teacher.w", 7 + 17 / 16), ("body.w", 23 - 15.9375 / 16)])
def test_a_teacher_goes_on_from_its_own_edit_and_follows_the_students(engine, name, expected, tmp_path):
    def teacher():
        return lb.EMATeacher("body", "teacher", lb.rules.ConstantDecay(0.5))

    model, path = Taught({name: filled(20)}), saved(engine, tmp_path, Taught(), teacher())
    fit(engine, model, [teacher()], max_epochs=2, ckpt_path=path)
    assert_close(model.teacher.w.data, filled(expected), 0)
