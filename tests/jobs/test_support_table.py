"""The manual's table of callback by engine says what the suite covers."""

import importlib

import lightning_ballast as lb
from tests.support import ROOT
from tests.support.running import ENGINES

SUITES = {
    lb.Protection: "callbacks.protection.test_parts",
    lb.EMA: "callbacks.averaging.test_ema_evaluation",
    lb.PostHocEMA: "callbacks.averaging.test_posthoc_ema",
    lb.EMATeacher: "callbacks.averaging.test_ema_teacher",
    lb.GradientClip: "callbacks.test_gradient_clip",
    lb.GlobalBatch: "callbacks.global_batch.test_any_split",
    lb.LayerFreezer: "callbacks.freezing.test_layer_freezer",
    lb.UnusedParameters: "callbacks.test_unused_parameters",
    lb.NonFiniteGuard: "callbacks.recovery.test_non_finite_guard",
    lb.SpikeRollback: "callbacks.recovery.test_spike_rollback",
    lb.BlackBox: "callbacks.blackbox.test_investigation",
    lb.LayerStats: "callbacks.test_layer_stats",
    lb.StepTimer: "callbacks.test_step_timer",
    lb.EmbeddingCache: "callbacks.test_embedding_cache",
    lb.InputNormalizer: "callbacks.test_input_normalizer",
    lb.ExactResume: "callbacks.resume.test_same_setup",
    lb.Checkpoints: "callbacks.checkpoints.test_restarts",
    lb.Preemption: "callbacks.test_preemption",
    lb.Watchdog: "callbacks.watchdog.test_healthy_runs",
    lb.ReplicaCheck: "callbacks.test_replica_check",
}


def engines_of(suite):
    tests = vars(importlib.import_module(f"tests.{suite}")).values()
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"]
    cases = [
        case for mark in marks if mark.args[0] in ("engine", ("engine", "student", "teacher")) for case in mark.args[1]
    ]
    return {case if isinstance(case, str) else case.values[0] for case in cases}


def test_the_table_is_what_the_suite_covers():
    assert set(SUITES) == {kind for kind in vars(lb).values() if hasattr(kind, "on_train_start")} - {lb.StepCallback}
    rows = [["Callback", *ENGINES]]
    rows += [
        [f"`{kind.__name__}`", *("✓" * (name in engines_of(suite)) for name in ENGINES)]
        for kind, suite in SUITES.items()
    ]
    lines = (ROOT / "docs" / "reference" / "engines.md").read_text().split("\n| Callback ")[1].split("\n\n")[0]
    table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in f"| Callback {lines}".splitlines()]
    assert [table[0], *table[2:]] == rows
