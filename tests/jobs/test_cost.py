"""What an ordinary step costs the host, in counts. Times are for the benchmark."""

from collections import Counter

import torch
from torch import nn

import lightning_ballast as lb
from ci.measures import calls, models
from ci.measures.host import every_step_callback
from tests.support.releases import DEVICE
from tests.support.running import at, collectives_added_to_a_step, collectives_so_far, fit, on_engines


@on_engines()
def test_the_four_make_few_calls_however_many_tensors_there_are(engine):
    few, many = (calls.added(DEVICE, engine, tensors) for tensors in (40, 400))
    # An older Lightning has no broadcast for Ballast's all-reduce to replace, so no calls are saved there.
    assert 0 < few <= calls.MOST_CALLS + 30 * collectives_added_to_a_step(), few
    assert many <= 1.25 * few, (few, many)


class Normalised(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(2, dtype=torch.bfloat16)

    def forward(self, x):
        return super().forward(x.bfloat16()).float()


def with_more():
    return [*calls.the_four(), lb.ExactResume(), lb.BlackBox(), lb.LayerStats()]


def with_a_frozen_half():
    return [*calls.the_four(), lb.LayerFreezer(["layers.0"])]


def test_nor_do_buffers_and_16_bit_weights_add_calls():
    few, many = (calls.added(DEVICE, "single", tensors, with_more, layer=Normalised) for tensors in (40, 400))
    assert many <= 1.25 * few


def test_nor_does_a_frozen_part():
    """The same part is frozen in both runs, since it spares the optimizer calls."""

    def count(tensors, callbacks):
        model = models.in_halves(tensors)
        model.layers[0].requires_grad_(False)
        return calls.in_a_step("single", DEVICE, model, callbacks)

    few, many = (count(tensors, with_a_frozen_half()) - count(tensors, []) for tensors in (40, 400))
    assert many <= 1.25 * few


class Reads(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen[function.__name__] += 1
        return function(*args, **kwargs or {})


@on_engines()
def test_with_everything_on_a_step_has_one_collective_and_one_read(engine, tmp_path):
    def count(callbacks):
        reads, collectives = Reads(), []

        def switch(trainer, _):
            if trainer.global_step in (12, 13):
                collectives.append(collectives_so_far())
                reads.__enter__() if trainer.global_step == 12 else reads.__exit__(None, None, None)

        model, look = models.in_halves(8), at("on_train_batch_start", switch)
        model.layers[0].requires_grad_(False)
        fit(engine, model, [look, *callbacks], max_steps=14, limit_val_batches=0)
        return collectives[1] - collectives[0], sum(reads.seen[name] for name in ("tolist", "item", "__float__", "cpu"))

    bare, everything = count([]), count(every_step_callback(tmp_path))
    # Where Lightning has a broadcast of its own, that and its read give way to Ballast's.
    added = collectives_added_to_a_step()
    assert (everything[0] - bare[0], everything[1] - bare[1]) == (added, added or engine == "single")
