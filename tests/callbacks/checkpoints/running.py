"""What the tests of `Checkpoints` share."""

import re
from contextlib import contextmanager
from unittest import mock

import pytest

from lightning_ballast.callbacks.checkpoints import starting
from lightning_ballast.core import heartbeat
from lightning_ballast.locations import entries, locate
from tests.support.running import at, from_all_ranks


class Crash(Exception):
    pass


def crashing(step):
    """A callback that raises on all ranks, once that many steps are done."""

    def crash(trainer, _):
        if trainer.global_step == step:
            raise Crash

    return at("on_train_batch_start", crash)


def crash(function, *args, **options):
    with pytest.raises(Crash):
        function(*args, **options)
    from_all_ranks(None)  # Rank 0 has ended its run by now.


def as_in_a_new_process():
    starting._ENDED_HERE.clear()


def saved_steps(folder):
    """The steps of the folder's own checkpoints, in the order of their saves."""
    from_all_ranks(None)
    names = sorted(entry.name for entry in entries(locate(folder)))
    from_all_ranks(None)
    return [int(found[1]) for name in names if (found := re.fullmatch(r"ballast-\d+-step=(\d+)(-kept)?\.ckpt", name))]


def saved_at(folder, step):
    return max(folder.glob(f"ballast-*-step={step}[.-]*"))


@contextmanager
def quick_heartbeats(seconds=0.02):
    with mock.patch.multiple(heartbeat, SECONDS_ON_A_DISK=seconds, SECONDS_IN_A_STORE=2 * seconds):
        yield
