"""A full disk, as one rank meets it."""

import resource
import signal
from contextlib import contextmanager

from tests.support.running import at, rank


@contextmanager
def disk_that_fills_up(*, on_rank, at_step, size):
    """Gives a callback. From that step on, no file of that rank can grow beyond `size()` bytes."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def fill(trainer, module):
        if (rank(), trainer.global_step) == (on_rank, at_step):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size(), limits[1]))

    try:
        yield at("on_train_batch_start", fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
