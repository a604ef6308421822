"""The small files of a `Loop`'s checkpoint, which hold only what loads under `weights_only=True`."""

import io
import pickle
from typing import Any

import torch

from lightning_ballast import names
from lightning_ballast.errors import BallastError, CheckpointError, StorageError
from lightning_ballast.files import writing
from lightning_ballast.locations import Location


def write(contents: dict[str, Any], file: Location) -> None:
    try:
        with writing(file) as partial:
            torch.save(contents, partial)
            read(partial, shown_as=file)  # What cannot be loaded is refused now, and not at the resume.
    except BallastError:
        raise
    except (OSError, RuntimeError) as error:
        raise StorageError(f"Cannot write {file}: {error}. Make room there, and save again.") from None


def read(file: Location, *, shown_as: Location | None = None) -> dict[str, Any]:
    data = file.read_bytes()
    try:
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        kinds = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        raise CheckpointError(
            f"The state for {shown_as or file} holds {names.listed(kinds)}, which only pickled code could rebuild. "
            "Keep to tensors and plain containers, or allow the class with `torch.serialization.add_safe_globals`."
        ) from error
