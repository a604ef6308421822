"""The two ways in which ranks are laid on the GPUs. One card is enough for both."""

import re
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from unittest.mock import patch

import torch
import torch.distributed as dist

from lightning_ballast.strategy import Group
from lightning_ballast.testing import RankFailure
from tests.support import plain
from tests.support.models import Net
from tests.support.plugin import GLOO_AS_NCCL, pool, quietly
from tests.support.releases import DEVICE
from tests.support.running import assert_close, fit, full_weights


@dataclass(frozen=True)
class Arrangement:
    name: str
    ranks: int
    backend: str
    nodes: int

    def run(self, function, **arguments):
        workers = pool(self.ranks, self.backend, self.nodes)
        return workers.run(quietly, _with_every_collective, arguments, (function,))


SHARED_CARD = Arrangement("shared-card", 2, GLOO_AS_NCCL, nodes=2)
"""NCCL refuses two ranks on one card, and gloo does not. Here the engines really shard, and the ranks really differ."""

NCCL = Arrangement("nccl", min(max(torch.cuda.device_count(), 1), 2), "nccl", 1)
"""A rank for each card, up to two."""


def _with_every_collective(function, **arguments):
    """Ballast skips its collectives when a rank is alone. Here it issues them, so that NCCL gets to judge each."""
    if dist.get_world_size() > 1:
        return function(**arguments)
    with patch.object(Group, "has_peers", lambda group: group.device.type == DEVICE):
        return function(**arguments)


def lacks_deepspeed(engine):
    return engine.startswith("zero") and find_spec("deepspeed") is None


def failure_on_a_shared_card(engine, *, saving):
    """Why the engine itself cannot run there, with no callback, or None. gloo lacks some collectives for CUDA.

    DDP needs none of those. If it fails, the fault is in these tests, and nothing is excused. Nor is a
    wrong result or a hang.
    """
    if _failure_without_callbacks("ddp", False):
        return None
    return _failure_without_callbacks(engine, saving)


@cache
def _failure_without_callbacks(engine, saving):
    try:
        with tempfile.TemporaryDirectory() as folder:
            SHARED_CARD.run(_train_without_callbacks, engine=engine, path=saving and f"{folder}/last.ckpt")
    except RankFailure as failure:
        cause = re.search(
            r"died with exit code -?\d+|^(RuntimeError|NotImplementedError): .*", str(failure), re.MULTILINE
        )
        return cause and "Timed out" not in cause[0] and cause[0]
    return None


def _train_without_callbacks(engine, path):
    trainer = fit(engine, Net(2))
    assert_close(full_weights(trainer), plain.train(2).weights)
    if path:
        trainer.save_checkpoint(path)
