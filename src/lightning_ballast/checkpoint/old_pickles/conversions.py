"""From the attributes of each callback of 632921e and 72aaecd to its arguments, and its state in format 2.

An object of a private class is only read, field by field, under the names that those releases gave them.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from lightning_ballast.checkpoint.old_pickles import fetched

_Old = dict[str, Any]
_Converted = tuple[dict[str, Any], dict[str, Any]]
"""The arguments that no attribute of the same name holds, and the state."""

_FORMAT = {"format_version": 2}


def convert(class_name: str, attributes: _Old) -> dict[str, Any]:
    """Turns the attributes of an old callback into its arguments, the user's attributes and its state.

    Each conversion takes out what it reads. What then remains is a public attribute, or the user's own.
    """
    old = dict(attributes)
    conversion, left_behind = _CONVERSIONS.get(class_name, (_stateless, ""))
    arguments, state = conversion(old)
    for name in ("_loaded_in_this_run", *left_behind.split()):
        old.pop(name, None)
    return _FORMAT | {"arguments": arguments, "attributes": old, "state": _FORMAT | state}


def _stateless(old: _Old) -> _Converted:
    return {}, {}


def _ema(old: _Old) -> _Converted:
    (track,) = _tracks(old)
    arguments = {"decay": track.rule, "every_n_steps": track.every_n_steps, "start_step": track.start_step}
    return arguments | _read(track.location, "placement device pin_memory"), _average(track.state)


def _posthoc(old: _Old) -> _Converted:
    tracks, folder = _tracks(old), _path(old.pop("folder"))
    arguments = {
        "folder": folder,
        "sigma_rels": [track.rule.sigma_rel for track in tracks],
        "snapshot_every": math.lcm(old["snapshot_every"], tracks[0].every_n_steps),
        "every_n_steps": tracks[0].every_n_steps,
        "device": _read(tracks[0].location, "device")["device"],
    }
    return arguments, {
        "folder": folder,
        "run_id": old.pop("_run_id"),
        "sigma_rels": old["sigma_rels"],
        "snapshots": old.pop("_snapshots"),
        "averages": {index: _average(track.state) for index, track in enumerate(tracks)},
    }


def _teacher(old: _Old) -> _Converted:
    (track,) = _tracks(old)
    rule = track.rule
    arguments = {"decay": rule.first, "final_decay": rule.last} if old.pop("_spans_the_run") else {"decay": rule}
    return arguments, _average(track.state)


def _tracks(old: _Old) -> list[SimpleNamespace]:
    if "_tracks" in old:
        return [_view(track) for track in old.pop("_tracks")]
    return [SimpleNamespace(**vars(track), location=vars(track)["storage"]) for track in old.pop("_trackers")]


def _average(average_state: Any) -> dict[str, Any]:
    state, stored = _read(average_state, "applied_steps averaged_steps num_updates aliases"), _view(average_state)
    if stored.average is None:
        return state | {"average": stored.stored}
    group, parts = stored.average.group, {name: _view(part) for name, part in stored.average.parts.items()}
    layouts = {name: _read(part.layout, "shape ranges flat replicas counted source") for name, part in parts.items()}
    average = {
        "shapes": {name: list(layout["shape"]) for name, layout in layouts.items()},
        "dtypes": {name: str(part.values.dtype).removeprefix("torch.") for name, part in parts.items()},
        "tensors": {name: part.values for name, part in parts.items()},
    }
    if any(layout["ranges"] or layout["source"] is not None for layout in layouts.values()):
        average["share"] = _read(group, "rank size device") | {"layouts": layouts, "interrupted": stored.interrupted}
    return state | {"average": average}


def _clip(old: _Old) -> _Converted:
    rules = old["rule"] if isinstance(old["rule"], tuple) else (old["rule"],)
    records = {}
    for index, record in old.pop("_records").items():
        clipped = fetched(vars(record)["clipped_steps"])
        records[index] = _read(record, "history steps names")
        records[index]["clipped_steps"] = 0 if clipped.is_meta else int(clipped)
    return {"max_norm": old["rule"]}, {"rule": ", ".join(type(rule).__name__ for rule in rules), "optimizers": records}


def _freezer(old: _Old) -> _Converted:
    def bounds(window: SimpleNamespace) -> list[float]:
        return [window.start, -1 if window.stop == math.inf else window.stop - (old.get("unit") != "fraction")]

    schedule = {name: [bounds(_view(each)) for each in windows] for name, windows in old.pop("schedule").items()}
    if "_memory" in old:
        state = _read(old.pop("_memory"), "frozen thaws calls new_calls plateaus checked_at warming")
        state["plateaus"] = _read(state["plateaus"], "count best checks_since_best")
    else:
        state = {"frozen": old.pop("_frozen"), "thaws": old.pop("_thaws"), "calls": {}, "new_calls": []}
    return {"schedule": schedule | dict.fromkeys(old.pop("manual", ()), "manual")}, _notes(old) | state


def _guard(old: _Old) -> _Converted:
    return {}, _notes(old) | {"optimizers": {index: dict(vars(each)) for index, each in old.pop("_counts").items()}}


def _rollback(old: _Old) -> _Converted:
    detectors = {index: _detector(detector) for index, detector in old.pop("_detectors").items()}
    state = {"counts": dict(vars(old.pop("_counts"))), "optimizers": detectors}
    return {}, _notes(old) | state | {"expects_spike": old.pop("_expects_spike", False)}


def _detector(detector: Any) -> dict[str, Any]:
    history = _view(vars(detector)["history"])
    losses, norms = _view(history.losses), _view(history.norms)
    return _read(detector, "restored non_finite_in_a_row") | {
        "losses": list(losses.values),
        "peak_loss": losses.peak,
        "norms": list(norms.values),
        "peak_norm": norms.peak,
        "frozen": history.frozen,
    }


def _normalizer(old: _Old) -> _Converted:
    fields = {path: _read(spec, "mean std dim min_std") for path, spec in old.pop("_specs").items()}
    scalers = {path: {"mean": it.mean, "std": it.std, "dim": it.dim} for path, it in old.pop("_scalers").items()}
    return {"fields": fields}, {"fields": scalers, "optional": sorted(old["optional"])}


def _exact_resume(old: _Old) -> _Converted:
    saved = old.pop("_saved")
    if failure := old.pop("_after_failure"):
        own, group = failure
        saved = {key: own[key] for key in ("seed", "step", "engine")}
        rank = {key: value for key, value in own.items() if key not in (*saved, "live_buffers")}
        saved |= {"world_size": group.size, "ranks": [rank]}
    return {}, _notes(old) | {"resume": saved}


def _preemption(old: _Old) -> _Converted:
    return {"dirpath": _path(old.pop("dirpath"))}, {"made_at": old.pop("_made_at")}


def _black_box(old: _Old) -> _Converted:
    return {"folder": _path(old.pop("folder"))}, {}


def _watchdog(old: _Old) -> _Converted:
    return {}, {"longest": old.pop("_longest")}


def _notes(old: _Old) -> dict[str, Any]:
    return {"optimizer_notes": old.pop("step_history" if "step_history" in old else "_notes", None)}


def _path(place: Any) -> str | None:
    """A `Url` has its text in a field."""
    return None if place is None else getattr(place, "__dict__", {}).get("text") or str(place)


def _view(private: Any) -> SimpleNamespace:
    """The pickled fields, with none of the properties of a present class that has the old name."""
    return SimpleNamespace(**vars(private))


def _read(private: Any, names: str) -> dict[str, Any]:
    """Those of the fields that its release had."""
    return {name: vars(private)[name] for name in names.split() if name in vars(private)}


_CONVERSIONS: dict[str, tuple[Callable[[_Old], _Converted], str]] = {
    "BlackBox": (_black_box, ""),
    "EMA": (
        _ema,
        "_evaluation _foreign _has_warned_of_lag _has_warned_of_lost_average _has_warned_of_writes _loading _model "
        "_swap _written_buffers",
    ),
    "EMATeacher": (_teacher, "_buffers _has_masters _laid_out_alike _loading _weights"),
    "EmbeddingCache": (_stateless, "_cache _hooks _keys"),
    "ExactResume": (_exact_resume, ""),
    "GradientClip": (_clip, "_clipped _metrics _model _threshold"),
    "InputNormalizer": (_normalizer, "_fitting _interceptors _model _on_device"),
    "LayerFreezer": (_freezer, "_model _run _wrapping"),
    "NonFiniteGuard": (_guard, "_failure _incidents"),
    "PostHocEMA": (_posthoc, "_loading _snapshot_is_due"),
    "Preemption": (_preemption, ""),
    "SpikeRollback": (_rollback, "_announced_bytes _points _spikes _state _uncut_rates"),
    "StepTimer": (_stateless, "_run"),
    "UnusedParameters": (_stateless, "_frozen _usage _watch"),
    "Watchdog": (_watchdog, ""),
}
"""For each class, its conversion, and the private attributes that meant something only during a run."""
