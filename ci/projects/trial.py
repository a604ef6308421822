"""Runs one project's job with and without Ballast, and checks what came of it."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cached_property
from itertools import pairwise

from ci.projects.environments import ROOT

CHECKS = {"healthy": "Stock's steps", "restart": "Same bits", "nan": "Survives a NaN", "reload": "Own load"}
"""From the name of each check to its heading in the table."""
SECONDS_FOR_A_START = 600
QUIET = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
}


class Run:
    """One folder, in which the same command is started until it has given each of the expected exit codes."""

    def __init__(self, trial, kind, codes=(0,)):
        self.folder = trial.folder / kind
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        command = [trial.python, "-m", "ci.projects.start", trial.project, self.folder, kind, str(trial.ranks)]
        self.problem = None
        for expected in codes:
            if (code := self._start(command)) != expected:
                self.problem = f"The exit code is {code}, and not {expected}. See {self.folder / 'output.txt'}."
                break

    def _start(self, command):
        path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
        environment = os.environ | QUIET | {"PYTHONPATH": path}
        with (self.folder / "output.txt").open("a") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            # The group lets a kill reach all ranks and workers.
            job = subprocess.Popen(command, env=environment, preexec_fn=os.setpgrp, **streams)
        try:
            return job.wait(SECONDS_FOR_A_START)
        except subprocess.TimeoutExpired:
            return "missing"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)

    def events(self, *kinds, rank="*"):
        assert not self.problem, self.problem
        files = sorted(self.folder.glob(f"events-{rank}.jsonl"))
        events = (json.loads(line) for file in files for line in file.read_text().splitlines())
        return [each for each in events if each["event"] in kinds]

    def incidents(self):
        files = self.folder.rglob("ballast_incidents.jsonl")
        return [json.loads(line)["kind"] for file in files for line in file.read_text().splitlines()]

    def steps(self):
        batches = [(each["epoch"], each["batch"], each["step"]) for each in self.events("batch")]
        return batches, [each["step"] for each in self.events("end")]

    def live_weights(self):
        return self.events("epoch", rank=0)[-1]["fingerprint"]

    def epochs(self):
        """How often each sample has come in each epoch."""
        found = defaultdict(Counter)
        for each in self.events("batch"):
            found[each["epoch"]].update(each["samples"])
        return list(found.values())


class Trial:
    """Each name in `CHECKS` is a method, which raises an `AssertionError` that says what is wrong."""

    def __init__(self, project, python, ranks, folder, raises_at_nan):
        self.project, self.python, self.ranks, self.folder = project, python, ranks, folder
        self.raises_at_nan = raises_at_nan

    @cached_property
    def protected(self):
        return Run(self, "protected")

    def healthy(self):
        """The run takes stock's steps over stock's samples, with no false alarm."""
        stock, protected = Run(self, "stock"), self.protected
        assert protected.steps() == stock.steps(), "The steps differ from stock's."
        ours, theirs = protected.epochs(), stock.epochs()
        assert len(theirs) > 1 and len(theirs[0]) > 5, "The job needs two epochs of samples that can be told apart."
        if theirs[0] == theirs[1]:
            assert ours == theirs, "The samples differ from stock's."
        else:  # The project draws its samples, and `ExactResume` has other random numbers than stock.
            assert [each.total() for each in ours] == [each.total() for each in theirs], "The epochs' sizes differ."
            ours, theirs = (len(set().union(*epochs)) for epochs in (ours, theirs))
            assert math.isclose(ours, theirs, rel_tol=0.1), f"It saw {ours} different samples, and stock {theirs}."
        alarms = protected.incidents() + [each["text"] for each in protected.events("warning", "error")]
        assert not alarms, f"False alarms: {alarms}"
        said = "\n".join(each["text"] for each in protected.events("info"))
        left_out = set(re.findall(r"Left out: (.+?)\.", said))
        may_be_idle = {"ContinuousLog", "ReplicaCheck"} if self.ranks == 1 else set()  # A job may have no logger.
        assert left_out <= may_be_idle, f"It has left out {left_out}."

    def restart(self):
        """The same command gives the same bits, from a preemption's save and then, after a kill, a periodic one."""
        stopped = Run(self, "stops", codes=(75, -signal.SIGKILL, 0))
        events = stopped.events("start", "batch", rank=0)
        firsts = [(each["epoch"], each["batch"]) for before, each in pairwise(events) if before["event"] == "start"]
        assert firsts[0] < (1, 0) < firsts[1] < firsts[2] <= (1, 5), f"The starts began at the batches {firsts}."
        assert stopped.live_weights() == self.protected.live_weights(), "The live weights differ."
        assert stopped.events("end") == self.protected.events("end"), "The averages differ."
        assert stopped.events("result") == self.protected.events("result"), "The final weights or scores differ."

    def nan(self):
        """A NaN in one layer's output costs one step."""
        if self.raises_at_nan:
            spoiled, incidents = Run(self, "lasting-nan", codes=(1, 1, 0)), ["exception", "exception", "crash_skip"]
            has_the_same_steps = [set(each) for each in spoiled.steps()] == list(map(set, self.protected.steps()))
        else:
            spoiled, incidents = Run(self, "nan"), ["skip"]
            has_the_same_steps = spoiled.steps() == self.protected.steps()
        assert has_the_same_steps, "The steps differ from the healthy run's."
        assert spoiled.incidents() == incidents, f"The incidents are {spoiled.incidents()}."
        assert not any(each["has_nan"] for each in spoiled.events("end", "result")), "The weights have a NaN."
        _assert_same_scores(spoiled)

    def reload(self):
        """The project's own save, load and predict give the validated score, which is the average's."""
        (final,) = self.protected.events("result")
        assert final["fingerprint"] != self.protected.live_weights(), "The module has ended with its live weights."
        _assert_same_scores(self.protected)


def _assert_same_scores(run):
    (result,) = run.events("result")
    validated, reloaded = result["scores"]
    assert math.isclose(validated, reloaded, rel_tol=1e-5), f"It validated {validated}, and loads as {reloaded}."
