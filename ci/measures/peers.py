"""What people use now, and the hardware's floor, each as a callback."""

import runpy
from importlib.util import find_spec
from pathlib import Path

import torch
from lightning.pytorch import Callback, callbacks
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

FLOOR = "floor"


class Job(Callback):
    """`prepare(model)` returns the work of one step, which runs in the named hook."""

    def __init__(self, label, hook, prepare):
        self.label, self.prepare = label, prepare
        setattr(self, hook, lambda *_: self.work())

    @property
    def state_key(self):
        return self.label

    def on_train_start(self, trainer, module):
        self.work = self.prepare(module.layers)


def missing():
    """The peers that are not installed. They are left out, and the others run."""
    packages = {"ModelEmaV3": "timm", "ema-pytorch": "ema_pytorch", "ZClip": "zclip"}
    absent = [label for label, package in packages.items() if find_spec(package) is None]
    return absent if hasattr(callbacks, "EMAWeightAveraging") else [*absent, "EMAWeightAveraging"]


def _jobs(hook, makers):
    return [Job(label, hook, make) for label, make in makers.items() if label not in missing()]


def _flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def averaging():
    def floor(model):
        average, weights = _flat(model), _flat(model)
        return lambda: average.lerp_(weights, 0.001)

    def averaged_model(model):
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
        return lambda: average.update_parameters(model)

    def timm(model):
        # The package itself imports torchvision.
        source = Path(find_spec("timm").origin).parent / "utils" / "model_ema.py"
        average = runpy.run_path(str(source))["ModelEmaV3"](model, 0.999)
        return lambda: average.update(model)

    def lucidrains(model):
        import ema_pytorch

        return ema_pytorch.EMA(model, beta=0.999, update_after_step=0, update_every=1, use_foreach=True).update

    makers = {FLOOR: floor, "AveragedModel": averaged_model, "ModelEmaV3": timm, "ema-pytorch": lucidrains}
    jobs = _jobs("on_train_batch_end", makers)
    if "EMAWeightAveraging" not in missing():
        jobs.append(callbacks.EMAWeightAveraging())
        jobs[-1].label = "EMAWeightAveraging"
    return jobs


def clipping(max_norm):
    def floor(model):
        gradient = _flat(model)
        return lambda: torch.linalg.vector_norm(gradient)

    def clip_grad_norm(model):
        return lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)

    def z_clip(model):
        import zclip

        clipper = zclip.ZClip(max_grad_norm=max_norm, warmup_steps=2)
        return lambda: clipper.step(model)

    makers = {FLOOR: floor, "clip_grad_norm_": clip_grad_norm, "ZClip": z_clip}
    return _jobs("on_before_optimizer_step", makers)
