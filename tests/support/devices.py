"""Runs a test that is marked `on_devices` on the stand-in, in a pytest session of another process."""

import io
import multiprocessing
import os
import tempfile
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import redirect_stdout

import pytest

from tests.support import ROOT, standin
from tests.support.standin import native

_processes = {}


def on_devices(*devices):
    """Runs the test once on each of "cpu", "cuda", "mps" and "standin" that is named. It finds its own in `DEVICE`.

    Under `on_engines` or `ranks`, each rank has a card, and the backend is NCCL.
    """
    assert set(devices) <= {"cpu", *standin.NAMES}, devices

    def decorate(test):
        return pytest.mark.usefixtures("on_device")(pytest.mark.parametrize("on_device", devices)(test))

    return decorate


def run_on_the_standin(name, item):
    """The process stays for later tests, since it takes some seconds to start."""
    if name not in _processes:
        native.build()
        context = multiprocessing.get_context("spawn")
        _processes[name] = ProcessPoolExecutor(1, context, _start, (name,))
    try:
        code, output = _processes[name].submit(_run_alone, str(item.path), item.nodeid).result()
    except BrokenExecutor:
        del _processes[name]
        raise
    if code != pytest.ExitCode.OK:
        pytest.fail(f"On the stand-in as {name!r}:\n{output}", pytrace=False)


def _start(name):
    os.environ.update(standin.environment(name))
    multiprocessing.set_start_method(None, force=True)  # Loader workers start as they do in any other test.
    standin.install(name)


def _run_alone(path, nodeid):
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as output:
        options = ["-q", "--tb=short", f"--rootdir={ROOT}", f"--basetemp={folder}", "-p", "no:cacheprovider"]
        options += ["-p", "no:unraisableexception"]  # It would run the garbage collector five times for each test.
        code = pytest.main([path, *options], plugins=[_Only(nodeid)])
    return code, output.getvalue()


class _Only:
    """The outer session has chosen this case, so no other plugin may leave it out."""

    def __init__(self, nodeid):
        self._nodeid = nodeid

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items):
        chosen = [item for item in items if item.nodeid == self._nodeid]
        yield
        items[:] = chosen
