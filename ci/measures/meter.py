"""Times each callback in each step of a real Trainer."""

import random
import time
from collections import defaultdict
from contextlib import ExitStack

import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.profilers import PassThroughProfiler

from lightning_ballast.patching import intercepted

BALLAST, STEP = "Ballast", "step"


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


class Meter(PassThroughProfiler):
    """`steps` has the seconds of each step, by job. Ballast's include all that it intercepts."""

    def __init__(self, jobs):
        super().__init__()
        self._names = {job.state_key: getattr(job, "label", BALLAST) for job in jobs}
        self.callbacks = [*jobs, _Laps(self)]
        self.steps, self.current, self._started = [], defaultdict(float), 0.0

    def start(self, action_name):
        if self._job_of(action_name):
            self._started = now()

    def stop(self, action_name):
        if job := self._job_of(action_name):
            self.current[job] += now() - self._started

    def timed(self, sign):
        def around(function, *args, **kwargs):
            start = now()
            result = function(*args, **kwargs)
            self.current[BALLAST] += sign * (now() - start)
            return result

        return around

    def _job_of(self, action):
        return self._names.get(action.removeprefix("[Callback]").rpartition(".")[0])


class _Laps(Callback):
    def __init__(self, meter):
        self.meter, self.patches, self.start = meter, ExitStack(), None

    @staticmethod
    def optimization(trainer):
        return trainer.fit_loop.epoch_loop.automatic_optimization

    def setup(self, trainer, module, stage):
        # Ballast wraps this later, and is then wrapped in turn. The difference is its own.
        self.patches.enter_context(intercepted(trainer.strategy, "optimizer_step", self.meter.timed(-1)))
        self.patches.enter_context(intercepted(self.optimization(trainer), "run", self.meter.timed(-1)))

    def on_train_start(self, trainer, module):
        self.patches.enter_context(intercepted(trainer.strategy, "optimizer_step", self.meter.timed(1)))
        self.patches.enter_context(intercepted(self.optimization(trainer), "run", self.meter.timed(1)))

    def on_after_backward(self, trainer, module):
        if dist.is_initialized():  # or the wait for a slower rank would count as the cost of the next collective
            dist.barrier()

    def on_train_batch_end(self, trainer, module, *args):
        if self.start is not None:
            self.meter.steps.append(self.meter.current | {STEP: now() - self.start})
        self.meter.current = defaultdict(float)
        jobs = self.meter.callbacks[:-1]
        random.Random(trainer.global_step).shuffle(jobs)  # so that none always finds the caches warm
        trainer.callbacks = [*jobs, self]
        self.start = now()

    def teardown(self, trainer, module, stage):
        self.patches.close()
