"""Which parameter each key of a saved optimizer stands for.

torch numbers the parameters through the optimizer's groups, and DeepSpeed may leave the frozen ones out of that. In one
file, Lightning's FSDP and ModelParallel strategies number them through the model. A folder of theirs has names.
"""

from typing import Any

from lightning_ballast import names
from lightning_ballast.checkpoint.readers.record import SavedOptimizer
from lightning_ballast.errors import CheckpointError
from lightning_ballast.strategy import ShardedModel
from lightning_ballast.strategy.loading import Unread


def parameter_names(saved: SavedOptimizer, groups: list[list[str]], model: ShardedModel, writer: str) -> dict[Any, str]:
    """`groups` has the names in this run's optimizer. With no `writer`, the first numbering that fits is taken."""
    keys = [key for group in saved.groups for key in group["params"]]
    candidates = []
    if all(isinstance(key, str) for key in keys):
        first_names = {alias: name for name, shard in model.weights.items() for alias in (name, *shard.aliases)}
        candidates.append({key: first_names.get(names.clean(key), "") for key in keys})
    else:
        held = [name for group in groups for name in group]
        if writer not in ("FSDP", "ModelParallel") and keys == list(range(len(keys))):
            trained = [name for name in held if model.weights[name].trainable]
            candidates += [dict(enumerate(order)) for order in (held, trained) if len(order) == len(keys)]
        if writer in ("FSDP", "ModelParallel", ""):
            in_model = dict(enumerate(model.weights))
            candidates.append({key: in_model.get(key, "") for key in keys})
    for name_of in candidates:
        if _fits(saved, name_of, groups, model):
            return name_of
    raise CheckpointError(
        f"The checkpoint's optimizer has groups of {[len(group['params']) for group in saved.groups]} parameters, "
        f"which do not match this one's {list(map(len, groups))}. Build the optimizer as the run that saved it did."
    )


def _fits(saved: SavedOptimizer, name_of: dict[Any, str], groups: list[list[str]], model: ShardedModel) -> bool:
    members = [set(group) for group in groups]
    for group in saved.groups:
        if not any(each.issuperset(name_of[key] for key in group["params"]) for each in members):
            return False
    for key, name in name_of.items():
        shapes = {each.shape for each in saved.state.get(key, {}).values() if isinstance(each, Unread)} - {(), (1,)}
        # State of one shape alone belongs to a parameter of that shape.
        if (
            len(shapes) == 1
            and len(shape := shapes.pop()) == len(own := model.weights[name].layout.shape)
            and shape != own
        ):
            return False
    return True
