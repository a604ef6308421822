"""The tensors of an export, read one at a time."""

import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from lightning_ballast import arguments, names
from lightning_ballast.checkpoint.contents import AveragedWeights
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.files import bytes_of

_PROGRESS_AFTER_SECONDS = 2.0


class Selection:
    """The weights of the whole model or of one submodule, under the keys that they are exported with."""

    def __init__(self, weights: AveragedWeights, module: str | None, dtype: Any) -> None:
        renamed = _inside(list(weights.readers), module)
        self._readers = {new: weights.readers[key] for key, new in renamed.items()}
        self.keys, self.dtype = list(self._readers), dtype
        self.averaged = {new for key, new in renamed.items() if key in weights.averaged}

    def read(self, key: str) -> Any:
        """Reads one tensor, in the dtype that it is stored in."""
        return self._readers[key]()

    def spool(self, folder: Path, keys: Iterable[str] | None = None, *, cast: bool = True) -> dict[str, Any]:
        """The tensors, mapped from files in `folder`. The writers want all at once, and these take no memory."""
        wanted, dtype = self.keys if keys is None else list(keys), self.dtype if cast else None
        progress = tqdm(wanted, "Reading", unit=" tensors", delay=_PROGRESS_AFTER_SECONDS, leave=False, disable=None)
        return {key: _spooled(_cast(self.read(key), dtype), folder / uuid.uuid4().hex) for key in progress}


def _inside(keys: list[str], module: str | None) -> dict[str, str]:
    """From the keys that are exported to their new names."""
    if module is None:
        return {key: key for key in keys}
    known, start = {key: names.clean(key) for key in keys}, f"{arguments.text('module', module).rstrip('.')}."
    if inside := {key: name.removeprefix(start) for key, name in known.items() if name.startswith(start)}:
        return inside
    tops = dict.fromkeys(repr(name.partition(".")[0]) for name in known.values() if "." in name)
    raise ConfigurationError(
        f"`module` (--module) is {module!r}, which is no submodule with weights. The model has {names.listed(tops)}."
    )


def _spooled(value: Any, path: Path) -> Any:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return value
    if not value.numel():
        return value.clone()
    path.write_bytes(bytes_of(value.detach().contiguous()))
    # The mapping is shared, so that what a merge writes into it takes no memory either.
    return torch.from_file(str(path), True, value.numel(), dtype=value.dtype).view(value.shape)


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    return value.to(dtype) if dtype and isinstance(value, Tensor) and value.is_floating_point() else value
