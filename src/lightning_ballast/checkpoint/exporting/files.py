"""An export that is one file."""

from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lightning_ballast import names
from lightning_ballast.checkpoint.exporting.output import publish, staging
from lightning_ballast.checkpoint.exporting.weights import Selection
from lightning_ballast.checkpoint.readers import Opaque, SavedCheckpoint
from lightning_ballast.checkpoint.reading import PREFIX
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.locations import Location
from lightning_ballast.redaction import has_credentials

_TRAINING_STATE = frozenset(
    {"callbacks", "loop", "loops", "optimizer_states", "lr_schedulers", "current_model_state", "averaging_state"}
    | {"ema_state_dict", "_ema_state_dict_ready", "ballast_run", "ds_config"}
)


def write_safetensors(weights: Selection, out: Location) -> int:
    """Returns the number of tensors."""
    with staging(out) as folder:
        values = {names.clean(key): value for key, value in weights.spool(folder).items()}
        if other := [key for key, value in values.items() if not isinstance(value, Tensor) or value.is_sparse]:
            raise ConfigurationError(
                f"safetensors holds dense tensors only, and not {names.listed(other)}. Export a .ckpt."
            )
        safetensors.torch.save_file(values, folder / "export", {"format": "pt"})
        publish({out: folder / "export"})
    return len(values)


def write_checkpoint(weights: Selection, out: Location, stored: SavedCheckpoint) -> tuple[int, list[str]]:
    """Returns the number of tensors, and the entries that had to be left out."""
    entries, left_out = _lightning_entries(stored)
    with staging(out) as folder:
        with (folder / "export").open("wb") as file:
            torch.save(entries | {"state_dict": weights.spool(folder)}, file)
        publish({out: folder / "export"})
    return len(weights.keys), left_out


def _lightning_entries(stored: SavedCheckpoint) -> tuple[dict[str, Any], list[str]]:
    """What `load_from_checkpoint`, the module's own hooks and an `InputNormalizer` read."""
    left_out: list[str] = []

    def plain(entries: Mapping[str, Any]) -> dict[str, Any]:
        left_out.extend(key for key, value in entries.items() if _must_stay_out(value))
        return {key: value for key, value in entries.items() if not _must_stay_out(value)}

    entries = {key: value for key, value in stored.contents.items() if key not in _TRAINING_STATE}
    if isinstance(entries.get("hyper_parameters"), Mapping):
        entries["hyper_parameters"] = plain(entries["hyper_parameters"])
    entries = plain(entries)
    if normalizer := stored.contents.get("callbacks", {}).get(f"{PREFIX}InputNormalizer"):
        entries["callbacks"] = {f"{PREFIX}InputNormalizer": normalizer}
    return stored.fetch(entries), left_out


def _must_stay_out(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_must_stay_out, (*value, *value.values())))
    if isinstance(value, list | tuple | set):
        return any(map(_must_stay_out, value))
    return has_credentials(value) if isinstance(value, str) else isinstance(value, Opaque) or callable(value)
