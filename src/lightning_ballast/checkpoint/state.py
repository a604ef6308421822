"""The envelope around each callback's state."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

from lightning_ballast.errors import CheckpointError

FORMAT_VERSION = 3
NOTES_KEY = "ballast_run"
"""Under it, a checkpoint records what belongs to the run and to none of its callbacks."""

_Counts = TypeVar("_Counts")


def seal(state: dict[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **state}


def check_version(state: Any, owner: str) -> None:
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if not isinstance(version, int) or version < 1:
        raise CheckpointError(
            f"The state given to {owner} has no valid format version (got {version!r}), so Ballast did not write it. "
            f"Pass what `state_dict()` returned, or remove {owner!r} from the checkpoint's 'callbacks'."
        )
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"The state of {owner} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning-ballast."
        )


def check_fields(state: Any, owner: str, **kinds: Any) -> None:
    """Refuses a state in which a field is missing or has another type."""
    for field, kind in kinds.items():
        if not isinstance(state, Mapping) or field not in state or not isinstance(state[field], kind):
            raise CheckpointError(
                f"The state of {owner} is damaged: {field!r} is missing or has the wrong type. Use another "
                f"checkpoint, or remove {owner!r} from this one's 'callbacks' to start that callback afresh."
            )


def load_counts(kind: type[_Counts], state: Any, owner: str) -> _Counts:
    """A dataclass of whole numbers, from what `asdict` made of it."""
    keys = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    check_fields(state, owner, **dict.fromkeys(keys, int))
    return kind(*(state[key] for key in keys))
