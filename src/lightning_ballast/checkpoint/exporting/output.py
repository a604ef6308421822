"""Writes an export as one file, and puts the files of any export in place whole or not at all."""

import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from lightning_ballast import locations, names
from lightning_ballast.checkpoint.contents import PREFIX
from lightning_ballast.checkpoint.exporting.weights import Selection
from lightning_ballast.checkpoint.readers import Opaque, SavedCheckpoint
from lightning_ballast.errors import BallastError, ConfigurationError, StorageError
from lightning_ballast.files import replacing
from lightning_ballast.locations import Location, Url, entries
from lightning_ballast.redaction import has_credentials
from lightning_ballast.signals import uninterrupted

_SUFFIXES = (".safetensors", ".ckpt")
_TRAINING_STATE = frozenset(
    {"callbacks", "loop", "loops", "optimizer_states", "lr_schedulers", "current_model_state", "averaging_state"}
    | {"ema_state_dict", "_ema_state_dict_ready", "ballast_run", "ds_config"}
)


def check_output(out: Location, source: Location, *, is_folder: bool, force: bool) -> None:
    """Refuses a destination whose format is unclear, or that must not be overwritten."""
    if out.name.endswith(_SUFFIXES) == is_folder:
        raise ConfigurationError(
            f"Cannot tell the format of {out}. Give a name that ends in .safetensors or .ckpt, or give the name of a "
            "folder together with `config` (--config) or `adapter_config` (--adapter-config)."
        )
    if (locations.is_file(out) if is_folder else locations.is_folder(out)) or out.resolve() == source.resolve():
        kind = "file" if is_folder else "folder"
        raise ConfigurationError(f"{out} is a {kind}, or the checkpoint itself. Give another name.")
    if not force and (entries(out) if is_folder else locations.exists(out)):
        raise ConfigurationError(f"{out} exists. Give another name, or pass --force (`force=True`) to overwrite it.")


def write_safetensors(weights: Selection, out: Location) -> int:
    """Writes a .safetensors file, and returns the number of tensors."""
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
    """Writes a .ckpt file, and returns the number of tensors and the entries that had to be left out."""
    entries, left_out = _lightning_entries(stored)
    with staging(out) as folder:
        with (folder / "export").open("wb") as file:
            torch.save(entries | {"state_dict": weights.spool(folder)}, file)
        publish({out: folder / "export"})
    return len(weights.keys), left_out


@contextmanager
def staging(out: Location) -> Iterator[Path]:
    """A temporary folder. For a local export it lies on the same disk, from where a file moves in one step."""
    try:
        beside = None if isinstance(out, Url) else out if locations.is_folder(out) else out.parent
        # Windows and NFS cannot remove a file while a tensor is mapped from it.
        with tempfile.TemporaryDirectory(dir=beside, prefix=".ballast-", ignore_cleanup_errors=True) as folder:
            yield Path(folder)
    except BallastError:
        raise
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        if isinstance(error, RuntimeError) and not isinstance(error.__context__, OSError):
            raise  # `torch.save` raises this kind too when the disk is full, but then on top of the cause.
        cause = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", None) or str(error)
        way_out = "Set TMPDIR to" if isinstance(out, Url) else "Give a path in"
        raise StorageError(
            f"Cannot write {out}: {cause.splitlines()[0]}. {way_out} a folder that exists, is writable and has room."
        ) from None


def publish(files: Mapping[Location, Path], outdated: Sequence[Location] = ()) -> None:
    """Puts the staged files in place, in their order. Nothing is removed or replaced until all lie whole beside it."""
    if not outdated and not any(map(locations.exists, files)):
        for out, staged in files.items():
            _put(staged, out)
        return
    prefix = f".ballast-{uuid.uuid4().hex[:8]}-"
    waiting: dict[Location, Any] = {out: out.parent / f"{prefix}{out.name}" for out in files}
    try:
        for out, staged in files.items():
            _put(staged, waiting[out])
    except BaseException:
        with suppress(OSError):
            for file in waiting.values():
                file.unlink(missing_ok=True)
        raise
    try:
        with uninterrupted():
            for file in outdated:
                file.unlink()
            for out, file in waiting.items():
                file.replace(out)
    except OSError as error:
        raise StorageError(
            f"The export is whole, but not all of it is in place: {str(error).rstrip('.')}. Export again, or take "
            f"{prefix!r} off the names of the files in {next(iter(files)).parent}."
        ) from error


def _put(staged: Path, out: Location) -> None:
    if isinstance(out, Url):
        out.upload(staged)
        return
    out.parent.mkdir(exist_ok=True)
    with replacing(out, partial := staged.with_name("partial")):
        staged.replace(partial)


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
