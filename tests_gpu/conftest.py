"""Run by itself, as `ci/gpu` does: the device is chosen before the shared helpers are imported."""

import inspect
import os
import time
from collections import Counter

import pytest
import torch

os.environ.setdefault("BALLAST_TEST_DEVICE", "cuda")
os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # Lightning sets it, and a test must leave the environment as it was.

from tests.support import plugin
from tests.support.leaving_out import (
    leave_out,
    note_left_out,
    obstacle_to_test,
    parameter_of,
    pytest_terminal_summary,  # noqa: F401
)
from tests.support.plugin import pytest_configure, pytest_sessionfinish  # noqa: F401
from tests.support.releases import DEVICE
from tests_gpu.support.arrangements import NCCL, SHARED_CARD, failure_on_a_shared_card, lacks_deepspeed

FIRST = ("test_collectives.py", "test_streams.py", "test_kernels.py", "test_host_waits.py", "test_deepspeed.py")
WITH_FLOAT64_BATCHES = ("test_fitted_statistics_are_those_of_the_whole_data_and_are_saved",)


def pytest_addoption(parser):
    parser.addoption("--seconds", type=float, default=float("inf"), help="start no test after this time")
    parser.addoption("--sample", action="store_true", help="run one case of each test, with the engines in turn")


def pytest_sessionstart():
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.exit("There is no CUDA device. `ci/gpu --rehearse` runs these tests on a stand-in.", returncode=2)


@pytest.fixture(autouse=True, params=[SHARED_CARD, NCCL], ids=lambda arrangement: arrangement.name)
def arrangement(request):
    return request.param


def has_ranks(item):
    return item.get_closest_marker("ranks") is not None and parameter_of(item, "engine") != "single"


def obstacle(item):
    if lacks_deepspeed(parameter_of(item, "engine") or ""):
        return "DeepSpeed is not installed"
    if DEVICE == "mps" and item.originalname in WITH_FLOAT64_BATCHES:
        return "its batches are in float64, which MPS lacks"
    return obstacle_to_test(item)


def sample_of(items):
    """Of each test, the case under NCCL whose engine has had the fewest turns so far."""
    cases, turns, kept = {}, Counter(), set()
    for item in items:
        if parameter_of(item, "arrangement") is NCCL:
            cases.setdefault(item.originalname, []).append(item)
    for of_one_test in cases.values():
        kept.add(item := min(of_one_test, key=lambda item: turns[parameter_of(item, "engine")]))
        turns[parameter_of(item, "engine")] += 1
    return kept


def pytest_collection_modifyitems(config, items):
    """What only CUDA shows comes first. The shared scenarios then take turns, so that each runs before time is up."""
    items[:] = [item for item in items if has_ranks(item) or parameter_of(item, "arrangement") is NCCL]
    leave_out(config, items, obstacle)
    if config.getoption("sample"):
        kept = sample_of(items)
        leave_out(config, items, lambda item: None if item in kept else "`--sample` runs one case of each test")
    turns, places = Counter(), {}
    for item in items:
        scenario = item.originalname, parameter_of(item, "arrangement")
        turns[scenario] += 1
        places[item] = (FIRST.index(item.path.name), 0) if item.path.name in FIRST else (len(FIRST), turns[scenario])
    items.sort(key=places.get)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """pytest's own loop, but for the tests that turn out to be impossible only now."""
    if session.testsfailed or session.config.option.collectonly:
        return None
    deadline = time.monotonic() + session.config.option.seconds
    for item in session.items:
        if reason := late_obstacle(item, deadline):
            note_left_out(session.config, [reason])
            continue
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
    return True


def late_obstacle(item, deadline):
    if time.monotonic() > deadline:
        return "the time ran out"
    if has_ranks(item) and parameter_of(item, "arrangement") is SHARED_CARD:
        engine = (parameter_of(item, "engine") or "ddp").split("-")[0]
        saves_one_file = "tmp_path" in item.fixturenames and not parameter_of(item, "sharded")
        for saving in (False, True) if saves_one_file else (False,):
            if failure := failure_on_a_shared_card(engine, saving=saving):
                return f"{engine} cannot {'save' if saving else 'train'} on a shared card with no callback ({failure})"
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not has_ranks(pyfuncitem):
        return plugin.pytest_pyfunc_call(pyfuncitem)
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    pyfuncitem.funcargs["arrangement"].run(pyfuncitem.obj, **arguments)
    return True
