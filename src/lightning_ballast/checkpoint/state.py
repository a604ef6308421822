"""The format of what Ballast adds to a checkpoint, and the checks that it is whole and fits the model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any, TypeVar

from torch import nn

from lightning_ballast.classes import is_a
from lightning_ballast.errors import CheckpointError
from lightning_ballast.names import clean, listed, named_modules
from lightning_ballast.state import with_extra_state
from lightning_ballast.strategy import Shard, ShardedModel

FORMAT_VERSION = 3
NOTES_KEY = "ballast_run"
"""Under it, a checkpoint records what belongs to the run and to none of its callbacks."""
_GENERATION_KEY = "ballast_generation_configs"

_Counts = TypeVar("_Counts")


def seal(state: dict[str, Any]) -> dict[str, Any]:
    """Adds the format version to a callback's state."""
    return {"format_version": FORMAT_VERSION, **state}


def check_version(state: Any, owner: str) -> None:
    """Refuses a state that Ballast did not write, or that a newer release wrote."""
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


def check_fit(
    shapes: Mapping[str, Sequence[int]],
    shards: Mapping[str, Shard],
    owner: str,
    way_out: str = "",
    lacking: Sequence[str] = (),
) -> None:
    """Refuses a state that belongs to another model. `lacking` is what the model needs and the state does not have."""
    faults = [f"it lacks {listed(lacking)}"] if lacking else []
    faults += [
        f"{name} is not in the model"
        if name not in shards
        else f"{name} has the shape {tuple(shape)}, but {shards[name].layout.shape} in the model"
        for name, shape in shapes.items()
        if name not in shards or shards[name].layout.shape != tuple(shape)
    ]
    if faults:
        way_out = way_out or (
            f"Use the model that it was made for, or remove {owner!r} from the checkpoint's 'callbacks' to start "
            "that callback afresh."
        )
        raise CheckpointError(f"The state of {owner} is for another model: {listed(faults, most=3)}. {way_out}")


def fitting_keys(
    keys: Iterable[str], shape_of: Callable[[str], Sequence[int]], model: ShardedModel, owner: str, way_out: str
) -> dict[str, str]:
    """The key in a whole `state_dict` for each of a model's tensors and extra states, after `check_fit`.

    As in Lightning, a module with `strict_loading = False` allows gaps. `way_out` is the start of a sentence.
    """
    module, shards, name_map = model.module, model.tensors, model.name_map
    by_spelling, wanted = {clean(key): key for key in keys}, [*shards, *with_extra_state(module)]
    found = {name: by_spelling[spelling] for name in wanted if (spelling := name_map.find(name, by_spelling))}
    shapes, lacking = {name: shape_of(key) for name, key in found.items() if name in shards}, []
    if getattr(module, "strict_loading", True) or not found:
        known = {*name_map, *wanted, *(clean(name) for name, _ in module.named_buffers())}
        metrics = {path for path, part in named_modules(module) if is_a(part, "Metric")}
        shapes |= {key: () for key in by_spelling if key not in known and key.rpartition(".")[0] not in metrics}
        lacking = [name for name in wanted if name not in found]
    has_gaps = lacking or not shapes.keys() <= shards.keys()
    allowing_gaps = ", or set `strict_loading = False` on the module" if has_gaps and found else ""
    check_fit(shapes, shards, owner, f"{way_out}{allowing_gaps}.", lacking)
    return found


def generation_entries(root: nn.Module) -> dict[str, Any]:
    """The entries that record the generation configs of Hugging Face models. Most models have none.

    Such a config holds settings like the stop tokens, which neither the weights nor the model's config have.
    """
    found = {}
    for name, module in named_modules(root):
        if is_a(config := vars(module).get("generation_config"), "GenerationConfig"):
            with suppress(TypeError, ValueError):  # A setting that JSON cannot hold must not cost the checkpoint.
                found[name] = {"json": config.to_json_string(), "source": str(getattr(module, "name_or_path", ""))}  # type: ignore[union-attr]
    return {_GENERATION_KEY: found} if found else {}


def recorded_generation(contents: Mapping[str, Any], module: str | None) -> Mapping[str, str] | None:
    """The recorded generation config of the outermost model in `module`."""
    start = f"{module.rstrip('.')}." if module else ""
    return next(
        (each for name, each in contents.get(_GENERATION_KEY, {}).items() if f"{name}.".startswith(start)), None
    )
