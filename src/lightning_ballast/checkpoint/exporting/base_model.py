"""What an export takes from the pretrained model that a run began with. It downloads no weights."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from lightning_ballast.checkpoint.readers import open_file
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.locations import is_folder

GENERATION_CONFIG = "generation_config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def base_weights(sources: Iterable[Any]) -> dict[str, Callable[[], Tensor]]:
    """Readers by stored name, of the first of these folders or model names whose weights are on this machine."""
    files = next(filter(None, map(_weight_files, filter(None, sources))), [])
    readers: dict[str, Callable[[], Tensor]] = {}
    for file in files:
        if file.suffix == ".bin":
            saved = open_file(file)
            readers |= {name: partial(saved.fetch, value) for name, value in saved.contents.items()}
        else:
            with safetensors.safe_open(file, "pt") as opened:
                readers |= {name: partial(_read, file, name) for name in opened.keys()}  # noqa: SIM118
    return readers


def has_moved(value: Tensor, pretrained: Tensor) -> bool:
    """The run may have loaded the model in 16 bits, and may have widened it again."""
    dtypes = (pretrained.dtype, torch.bfloat16, torch.float16)
    return not any(torch.equal(value, pretrained.to(dtype).to(value.dtype)) for dtype in dtypes)


def generation_config(given: Any, others: Iterable[Any], recorded: Mapping[str, str] | None) -> str | None:
    """The text of the file, or None if the model has only the defaults.

    What the run has used counts, unless `given` has a file of its own and is not where the run loaded the model from.
    """
    is_named = isinstance(given, str | os.PathLike)
    if is_named and not (recorded and _is_same(given, recorded["source"])) and (own := _file(given, GENERATION_CONFIG)):
        return own.read_text("utf-8")
    if recorded:
        return recorded["json"]
    if own := next(filter(None, (_file(source, GENERATION_CONFIG) for source in others if source)), None):
        return own.read_text("utf-8")
    if is_named and is_folder(Path(given)) and not any(map(_weight_files, filter(None, (given, *others)))):
        raise ConfigurationError(
            f"Neither the checkpoint nor {given} has the model's generation config, so the export would lose its stop "
            "tokens. Add it to that folder with `model.generation_config.save_pretrained`."
        )
    return None


def _is_same(first: Any, second: str) -> bool:
    return bool(second) and Path(first).resolve() == Path(second).resolve()


def _weight_files(source: Any) -> list[Path]:
    for name in _WEIGHTS:
        if index := _file(source, f"{name}.index.json", local_files_only=True):
            parts = sorted(set(json.loads(index.read_text("utf-8"))["weight_map"].values()))
            return list(filter(None, (_file(source, part, local_files_only=True) for part in parts)))
        if file := _file(source, name, local_files_only=True):
            return [file]
    return []


def _file(source: Any, name: str, **options: Any) -> Path | None:
    from transformers.utils import cached_file

    with suppress(OSError, ValueError):  # The model has no such file, or `source` was a folder on another machine.
        if found := cached_file(os.fspath(source), name, **options):
            return Path(found)
    return None


def _read(file: Path, name: str) -> Tensor:
    with safetensors.safe_open(file, "pt") as opened:
        return opened.get_tensor(name)
