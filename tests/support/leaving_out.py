"""Takes the tests that cannot run here out of a session, and lists them at its end."""

from collections import Counter

import pytest

from tests.support.releases import DEVICE, obstacle_to
from tests.support.standin import native

_LEFT_OUT = pytest.StashKey[Counter]()


def usually(cases, *kept):
    """The cases of a slow test, for `parametrize`. Those that are not `kept` run only with `--full`."""
    marked = []
    for case in cases:
        values, marks = (case.values, case.marks) if hasattr(case, "marks") else (_as_tuple(case), ())
        is_kept = values in map(_as_tuple, kept)
        marked.append(pytest.param(*values, marks=[*marks, *[pytest.mark.exhaustive] * (not is_kept)]))
    return marked


def _as_tuple(case):
    return case if isinstance(case, tuple) else (case,)


def parameter_of(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


def device_of(item):
    """What `on_devices` has chosen for this case, or else the session's own."""
    return parameter_of(item, "on_device") or DEVICE


def _obstacle_to_device(item):
    device, is_alone = device_of(item), (parameter_of(item, "engine") or "").startswith("single")
    if device not in ("cpu", "cuda") and item.get_closest_marker("ranks") and not is_alone:
        return f"no engine runs several ranks on {device}"
    if device == DEVICE:
        return None
    return native.obstacle() if DEVICE == "cpu" else f"it is for {device}"


def obstacle_to_test(item):
    reasons = [marker.kwargs["reason"] for marker in item.iter_markers("impossible")]
    return next(
        filter(None, [obstacle_to(parameter_of(item, "engine") or ""), *reasons, _obstacle_to_device(item)]), None
    )


def leave_out(config, items, obstacle):
    """`obstacle(item)` gives the reason, or None for a test that stays."""
    reasons = {item: obstacle(item) for item in items}
    items[:] = [item for item, reason in reasons.items() if not reason]
    config.hook.pytest_deselected(items=[item for item, reason in reasons.items() if reason])
    note_left_out(config, filter(None, reasons.values()))


def keep_one_case_of_each(config, items):
    """The tests take their cases in turn, so that every engine has its share."""
    cases = {}
    for item in items:
        if not item.get_closest_marker("slow"):
            cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
    kept = {of_one_test[turn % len(of_one_test)] for turn, of_one_test in enumerate(cases.values())}
    leave_out(config, items, lambda item: None if item in kept else "`--quick` runs one case of each fast test")


def note_left_out(config, reasons):
    config.stash.setdefault(_LEFT_OUT, Counter()).update(reasons)


def pytest_terminal_summary(terminalreporter, config):
    for reason, count in config.stash.get(_LEFT_OUT, Counter()).most_common():
        terminalreporter.write_line(f"Left out {count} test{'s' * (count > 1)}: {reason}.")
