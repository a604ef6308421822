"""How the stages outside the step grow with the number of tensors, beside the same job with no callback."""

import gc
import tempfile
import time
from pathlib import Path

from lightning.pytorch import Callback

import lightning_ballast as lb
from ci.measures import models
from ci.measures.fitting import fit, verdict
from ci.measures.host import every_step_callback

SIZES = (1000, 10_000)
_NOISE = 1.25


def _timed(action):
    """The collector's full passes grow with all that the process holds, so they are kept out."""
    gc.collect()
    gc.disable()
    try:
        start, result = time.perf_counter(), action()
        return time.perf_counter() - start, result
    finally:
        gc.enable()


class _FirstForward(Callback):
    moment = None

    def on_before_backward(self, *_):
        self.moment = self.moment or time.perf_counter()


def _until_the_first_forward(device, tensors, callbacks, steps, **options):
    model, mark = models.many(9, tensors, optimizer="foreach"), _FirstForward()

    def go():
        start = time.perf_counter()
        return start, fit("single", device, model, [*callbacks, mark], max_steps=steps, max_epochs=-1, **options)

    _, (start, trainer) = _timed(go)
    return mark.moment - start, trainer


def _seconds(device, tensors, make_callbacks, folder):
    seconds, path = {}, folder / "saved.ckpt"
    seconds["Set-up"], trainer = _until_the_first_forward(device, tensors, make_callbacks(folder), 1)
    seconds["Save"], _ = _timed(lambda: trainer.save_checkpoint(path))
    seconds["Load"], _ = _until_the_first_forward(device, tensors, make_callbacks(folder), 2, ckpt_path=path)
    if make_callbacks is every_step_callback:
        seconds["Export"], _ = _timed(lambda: lb.save_averaged(path, folder / "average.safetensors", force=True))
    return seconds


def _all_sizes(device):
    with tempfile.TemporaryDirectory() as name:
        _seconds(device, 100, every_step_callback, Path(name))  # It imports what the first use needs.
        jobs = (every_step_callback, lambda _: [])
        return [[_seconds(device, tensors, job, Path(name)) for tensors in SIZES] for job in jobs]


def stages(run):
    (((small, big), bare),) = run(_all_sizes, ranks=1)
    for stage in small:
        figures, growth = f"{small[stage]:.2f} and {big[stage]:.2f} s", big[stage] / small[stage]
        if stage in bare[0]:
            figures += f"; with no callback {bare[0][stage]:.2f} and {bare[1][stage]:.2f} s"
        result = verdict(growth, 10 * _NOISE, f"{growth:.1f} times the time")
        yield f"{stage}, {SIZES[0]:,} and {SIZES[1]:,} tensors", "linear", result, figures
