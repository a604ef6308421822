"""A checkpoint on disk, whatever wrote it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class SavedCheckpoint:
    path: Path
    kind: str
    contents: dict[str, Any]
    """Lightning's dict, without the model's `state_dict`."""
    keys: list[str]
    """Those of the `state_dict`."""
    read: Callable[[str], Any]
    """Gives one entry of the `state_dict`, whole."""
    check_files: Callable[[], None] = lambda: None
    """Refuses a folder that lacks one of the engine's files, even if only a resume would need that."""
