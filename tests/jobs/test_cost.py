"""How often an ordinary step waits for the other ranks or for the device. Times are for the benchmark."""

from collections import Counter

import torch

from ci.measures import models
from ci.measures.host import every_step_callback
from tests.support.running import at, collectives_added_to_a_step, collectives_so_far, fit, on_engines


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
