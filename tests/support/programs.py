"""Runs a module as `python -m` would, but forks it from the ranks' server, which has imported torch already."""

import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import suppress

from tests.support import ROOT

_SECONDS = 180


def environment():
    """For a program that starts ranks, and imports from the suite."""
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    return os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def run_module(module, *arguments, kill_at=None):
    """Returns its exit code and its standard error, once all that it has started have ended too.

    It is killed when a line holds `kill_at`.
    """
    context, errors = multiprocessing.get_context("forkserver"), b""
    reader, writer = context.Pipe(duplex=False)
    program = context.Process(target=_run, args=([module, *map(str, arguments)], environment(), writer))
    with writer:
        program.start()
    try:
        while reader.poll(_SECONDS):
            if not (more := os.read(reader.fileno(), 1 << 16)):
                program.join(_SECONDS)
                return program.exitcode, errors.decode()
            errors += more
            if kill_at and kill_at.encode() in errors:
                program.kill()
        raise AssertionError(f"{module} hangs:\n{errors.decode()}")
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(program.pid, signal.SIGKILL)
        raise
    finally:
        reader.close()


def _run(command, variables, errors):
    os.setsid()
    with errors:
        os.dup2(errors.fileno(), 2)
    os.environ.clear()
    os.environ.update(variables)
    multiprocessing.set_start_method(None, force=True)
    sys.argv = command
    runpy.run_module(command[0], run_name="__main__", alter_sys=True)
