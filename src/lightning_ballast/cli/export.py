"""`ballast export`: writes a checkpoint's averaged weights as a file of their own."""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from lightning_ballast import names
from lightning_ballast.checkpoint.readers import Opaque, SavedCheckpoint
from lightning_ballast.checkpoint.reading import PREFIX, averaged_entries, open_checkpoint
from lightning_ballast.errors import BallastError, ConfigurationError, StorageError
from lightning_ballast.files import bytes_of, replacing

_DTYPES = ("float32", "bfloat16", "float16")
_TRAINING_STATE = frozenset(
    {"callbacks", "loop", "loops", "optimizer_states", "lr_schedulers", "current_model_state", "averaging_state"}
    | {"ema_state_dict", "_ema_state_dict_ready"}
)


def add_command(commands: Any) -> None:
    summary = "write a checkpoint's averaged weights as safetensors, or as a .ckpt for load_from_checkpoint"
    parser = commands.add_parser("export", help=summary, description=summary)
    parser.add_argument("checkpoint", metavar="CKPT", type=Path, help="one file, or a folder")
    parser.add_argument("out", metavar="OUT", type=Path, help="a name that ends in .safetensors or .ckpt")
    parser.add_argument("--module", metavar="NAME", help="only this submodule, with names that start inside it")
    parser.add_argument("--dtype", choices=_DTYPES, help="of all floats (default: the average is in float32)")
    parser.add_argument("--name", help="of one EMA among several (default: the one that evaluates)")
    parser.add_argument("--sigma-rel", metavar="X", help="rebuild the average of this width from a PostHocEMA")
    parser.add_argument("--snapshots", metavar="FOLDER", help="that callback's folder, if it has moved")
    parser.add_argument("--force", action="store_true", help="overwrite OUT")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    out: Path = options.out
    _check_output(out, options.checkpoint, force=options.force)
    stored = open_checkpoint(options.checkpoint)
    entries = averaged_entries(stored, options.name, options.sigma_rel, options.snapshots)
    renamed = _inside(stored.keys, options.module)
    dtype = options.dtype and getattr(torch, options.dtype)
    with _staging(out) as partial:
        weights = {
            renamed[key]: _spooled(_cast(value, dtype), partial.with_name(str(index)))
            for index, (key, value) in enumerate(entries)
            if key in renamed
        }
        if out.suffix == ".safetensors":
            _write_safetensors(weights, partial)
        else:
            with partial.open("wb") as file:
                torch.save(_lightning_entries(stored) | {"state_dict": weights}, file)
    print(f"Wrote {len(weights):,} tensors of step {stored.contents.get('global_step')} to {out}.")


def _check_output(out: Path, source: Path, *, force: bool) -> None:
    if out.suffix not in (".safetensors", ".ckpt"):
        raise ConfigurationError(f"Cannot tell the format of {out}. Give a name that ends in .safetensors or .ckpt.")
    if out.is_dir() or out.resolve() == source.resolve():
        raise ConfigurationError(f"{out} is a folder, or the checkpoint itself. Give another name.")
    if out.exists() and not force:
        raise ConfigurationError(f"{out} exists. Give another name, or pass --force to overwrite it.")


def _inside(keys: list[str], module: str | None) -> dict[str, str]:
    """From the keys that are exported to their new names."""
    if module is None:
        return {key: key for key in keys}
    known, start = {key: names.clean(key) for key in keys}, f"{module.rstrip('.')}."
    if inside := {key: name.removeprefix(start) for key, name in known.items() if name.startswith(start)}:
        return inside
    tops = dict.fromkeys(repr(name.partition(".")[0]) for name in known.values() if "." in name)
    raise ConfigurationError(f"--module {module!r} is no submodule with weights. The model has {names.listed(tops)}.")


def _spooled(value: Any, path: Path) -> Any:
    """The tensor, mapped from a file of its own. Both writers want all tensors at once, and these take no memory."""
    if not isinstance(value, Tensor) or value.is_sparse:
        return value
    if not value.numel():
        return value.clone()
    path.write_bytes(bytes_of(value.detach().contiguous()))
    return torch.from_file(str(path), False, value.numel(), dtype=value.dtype).view(value.shape)


def _write_safetensors(weights: Mapping[str, Any], path: Path) -> None:
    if other := [key for key, value in weights.items() if not isinstance(value, Tensor) or value.is_sparse]:
        raise ConfigurationError(
            f"safetensors holds dense tensors only, and not {names.listed(other)}. Export a .ckpt."
        )
    safetensors.torch.save_file({names.clean(key): value for key, value in weights.items()}, path, {"format": "pt"})


def _lightning_entries(stored: SavedCheckpoint) -> dict[str, Any]:
    """What `load_from_checkpoint`, the module's own hooks and an `InputNormalizer` read."""
    dropped: list[str] = []

    def plain(entries: Mapping[str, Any]) -> dict[str, Any]:
        dropped.extend(key for key, value in entries.items() if _has_opaque(value))
        return {key: value for key, value in entries.items() if not _has_opaque(value)}

    entries = {key: value for key, value in stored.contents.items() if key not in _TRAINING_STATE}
    if isinstance(entries.get("hyper_parameters"), Mapping):
        entries["hyper_parameters"] = plain(entries["hyper_parameters"])
    entries = plain(entries)
    if normalizer := stored.contents["callbacks"].get(f"{PREFIX}InputNormalizer"):
        entries["callbacks"] = {f"{PREFIX}InputNormalizer": normalizer}
    if dropped:
        print(
            f"ballast: left out {names.listed(dropped)}, which only pickled code could rebuild. "
            "Pass such hyperparameters to `load_from_checkpoint`.",
            file=sys.stderr,
        )
    return entries


def _has_opaque(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_opaque, (*value, *value.values())))
    if isinstance(value, list | tuple | set):
        return any(map(_has_opaque, value))
    return isinstance(value, Opaque) or callable(value)


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    return value.to(dtype) if dtype and isinstance(value, Tensor) and value.is_floating_point() else value


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """The file that will become `out`, in a temporary folder of its own."""
    try:
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".ballast-") as folder:
            partial = Path(folder, out.name)
            with replacing(out, partial):
                yield partial
    except BallastError:
        raise
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        cause = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", None) or str(error)
        raise StorageError(
            f"Cannot write {out}: {cause.splitlines()[0]}. Give a path in a folder that has room."
        ) from None
