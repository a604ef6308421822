"""Runs the body of a test that is marked `ranks(n)` on each of n real ranks."""

import gc
import inspect
import itertools
import logging
import os
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from multiprocessing import forkserver

import lightning.fabric.utilities.registry
import lightning_fabric.utilities.registry
import pytest
import torch
import torch.distributed as dist
from hypothesis import settings
from loguru import logger

from lightning_ballast.testing import Workers
from tests.support.devices import run_on_the_standin
from tests.support.lanes import LANES, keep_lane
from tests.support.leaving_out import device_of, keep_one_case_of_each, leave_out, obstacle_to_test
from tests.support.rotation import rotate_engines
from tests.support.running import DEVICE

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
# Each new Trainer reads the metadata of every installed package, which takes half the time of a small run.
for _registry in (lightning.fabric.utilities.registry, lightning_fabric.utilities.registry):
    _registry.entry_points = cache(entry_points)

GLOO_AS_NCCL = "cpu:gloo,cuda:gloo"
"""Lightning turns inference mode off for the backend that is spelled "gloo", and for no other."""

_IMPORTED_LATE = (
    *("torch._dynamo", "torch.distributed._tensor", "torch.distributed.checkpoint.state_dict", "omegaconf", "s3fs"),
    *("deepspeed.module_inject.auto_ep_config", "deepspeed.runtime.quantization.config"),
)
"""The engines import these in the middle of a run. The fork server passes over one that a release lacks."""

_CALLS_A_POOL = 60
_pools, _calls = {}, itertools.count(1)
if "BALLAST_TEST_FOLDER" not in os.environ:  # the ranks inherit it
    _folder = tempfile.TemporaryDirectory(prefix="ballast-tests-")
    os.environ["BALLAST_TEST_FOLDER"] = _folder.name


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if (device := device_of(pyfuncitem)) != DEVICE:
        run_on_the_standin(device, pyfuncitem)
        return True
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        _preload_for_loaders()
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    if arguments.get("engine", "").startswith("single"):
        # With no process group, as users run it: on gloo Lightning never evaluates in inference mode.
        environment = _environment()
        quietly(pyfuncitem.obj, arguments)
        assert not dist.is_initialized()
        assert _environment() == environment
    else:
        backend = GLOO_AS_NCCL if pyfuncitem.get_closest_marker("inference_mode") else "gloo"
        pool(marker.args[0], "nccl" if DEVICE == "cuda" else backend).run(quietly, pyfuncitem.obj, arguments)
    return True


def _environment():
    """Older releases of torch set the compiler's cache folder in whichever test compiles first."""
    return {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}


def _preload_for_loaders():
    """From Python 3.14 on, a loader's workers come from a fork server. Each would otherwise import for seconds."""
    if sys.version_info >= (3, 14):
        forkserver.set_forkserver_preload([__name__, "datasets", "torchdata.stateful_dataloader"])


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run one case of each test, and none that starts a program")
    parser.addoption("--full", action="store_true", help="run each test on every engine that it names")
    parser.addoption("--lane", choices=LANES, help="run only that part of the suite, as ci/suite does")


def pytest_configure():
    # On few cores, gloo's polling thread otherwise preempts the thread that it waits for. The ranks inherit this.
    with suppress(AttributeError, OSError):  # Only Linux has it, and a sandbox may forbid it.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:  # ci/suite has chosen another for its second lane.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(trylast=True)  # The engines take turns within what `-k` has chosen.
def pytest_collection_modifyitems(config, items):
    """Tests on more than two ranks run together, so that those processes start once."""
    if lane := config.getoption("lane"):
        keep_lane(items, lane)
    leave_out(config, items, obstacle_to_test)
    if not config.getoption("full"):
        further = "a further combination, which runs with `--full`"
        leave_out(config, items, lambda item: item.get_closest_marker("exhaustive") and further)
    if config.getoption("quick"):
        keep_one_case_of_each(config, items)
    elif not config.getoption("full"):
        rotate_engines(config, items)
    items.sort(key=lambda item: max(marker.args[0], 2) if (marker := item.get_closest_marker("ranks")) else 2)


def pytest_collection_finish(session):
    """Starts the ranks' fork server before `Workers` does, with DeepSpeed in it: new ranks then import nothing big."""
    if len(session.items) <= _CALLS_A_POOL:
        return
    gc.freeze()  # Otherwise each full pass of the collector walks all that the tests have imported.
    if DEVICE == "cpu" and session.config.getoption("lane") != "alone":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DS_ACCELERATOR", "cpu")
            # If an import there started OpenMP's threads, each forked rank that uses them would wait for ever.
            patch.setenv("OMP_NUM_THREADS", "1")
            tests = dict.fromkeys(item.module.__name__ for item in session.items if item.get_closest_marker("ranks"))
            forkserver.set_forkserver_preload([__name__, *_IMPORTED_LATE, *tests, "tests.support.preloaded"])
            capture = session.config.pluginmanager.getplugin("capturemanager")
            capture.resume_global_capture()  # What the ranks print then shows only beside a test that fails.
            forkserver.ensure_running()
            capture.suspend_global_capture()


def pytest_sessionfinish():
    while _pools:
        _pools.popitem()[1].close()


def pool(ranks, backend="gloo", nodes=1):
    # The engines never free their process groups, and the threads of each keep polling.
    if next(_calls) % _CALLS_A_POOL == 0:
        pytest_sessionfinish()
    if (kind := (ranks, backend, nodes)) not in _pools:
        _pools[kind] = Workers(ranks, backend=backend, nodes=nodes)
    return _pools[kind]


def on_ranks(ranks, function, *args, **kwargs):
    """For a test that drives several runs from the outside."""
    return pool(ranks).run(quietly, function, kwargs, args)


def quietly(function, kwargs, args=()):
    _preload_for_loaders()
    logger.remove()
    logging.disable(logging.WARNING)
    torch.backends.cudnn.allow_tf32 = False  # The plain loop runs on the CPU, in full precision.
    linear = torch.nn.functional.linear
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for category in (DeprecationWarning, FutureWarning):
                # Ballast's own use of something that an engine has deprecated fails the test.
                warnings.filterwarnings("error", category=category, module=r"lightning_ballast\.(?!testing)")
            return function(*args, **kwargs)
    finally:
        logging.disable(logging.NOTSET)
        torch.nn.functional.linear = linear  # ZeRO-3 replaces it for good, which would reach other engines' tests.
