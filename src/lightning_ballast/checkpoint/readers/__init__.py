"""Reads any engine's checkpoint in one plain process. It runs no pickled code, and needs no DeepSpeed."""

from pathlib import Path
from typing import Any

from lightning_ballast.checkpoint.marks import check_finished
from lightning_ballast.checkpoint.readers import loop_folder
from lightning_ballast.checkpoint.readers.deepspeed_folder import read_deepspeed
from lightning_ballast.checkpoint.readers.pickles import Opaque, load_file, readable
from lightning_ballast.checkpoint.readers.record import SavedCheckpoint, SavedOptimizer
from lightning_ballast.errors import NotResumableError, UnfinishedCheckpointError
from lightning_ballast.strategy.loading import Unread, read_all
from lightning_ballast.strategy.versions import importing

__all__ = ["Opaque", "SavedCheckpoint", "load_file", "read_checkpoint"]


def read_checkpoint(path: Path) -> SavedCheckpoint:
    if not path.exists():
        raise UnfinishedCheckpointError(f"{path} does not exist. Give the path of a checkpoint file or folder.")
    check_finished(path)
    if (path / loop_folder.INDEX).is_file():
        return loop_folder.read_loop_folder(path)
    if path.is_file():
        stored = _read_file(path)
    elif (path / "latest").is_file():
        stored = read_deepspeed(path)
    elif (path / "meta.pt").is_file():
        stored = _read_shards(path)
    else:
        raise UnfinishedCheckpointError(
            f"{path} has neither 'meta.pt' nor 'latest', so it is no FSDP or DeepSpeed checkpoint, or its save did "
            "not finish. Give the path that Lightning saved to."
        )
    if "pytorch-lightning_version" not in stored.contents:
        raise NotResumableError(f"{path} is no Lightning checkpoint. Give one that a Trainer saved.")
    return stored


def _read_file(path: Path) -> SavedCheckpoint:
    contents = load_file(path)
    contents = dict(contents) if isinstance(contents, dict) else {}
    weights = contents.pop("state_dict", {})

    def optimizers() -> list[SavedOptimizer]:
        return list(map(SavedOptimizer.from_state_dict, contents.get("optimizer_states", ())))

    return SavedCheckpoint(path, "one file", contents, list(weights), weights.__getitem__, optimizers=optimizers)


def _read_shards(path: Path) -> SavedCheckpoint:
    with importing("sharded checkpoints"):
        from lightning_ballast.checkpoint.readers.shard_folder import ShardFolder, read_entries
    folder = ShardFolder(path)
    with readable(path):
        tree, contents = folder.tree(), dict(load_file(path / "meta.pt"))
    # FSDP1 and ModelParallelStrategy name the weights differently.
    engine, weights = ("FSDP", tree["model"]) if "model" in tree else ("ModelParallel", tree.get("state_dict", {}))

    def optimizers() -> list[SavedOptimizer]:
        saved = (tree[f"optimizer_{index}"] for index in range(sum(key.startswith("optimizer_") for key in tree)))
        return [SavedOptimizer.from_state_dict(read_entries(each)) for each in saved]

    def read(key: str) -> Any:
        return read_all(read_entries(weights[key]))

    shapes = {key: entry.shape for key, entry in weights.items() if isinstance(entry, Unread)}
    return SavedCheckpoint(
        path, "sharded", contents, list(weights), read, folder.check_files, optimizers, engine, shapes=shapes
    )
