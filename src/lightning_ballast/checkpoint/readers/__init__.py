"""Reads any engine's checkpoint in one plain process. It runs no pickled code, and needs no DeepSpeed."""

from pathlib import Path

from lightning_ballast.checkpoint.marks import check_finished
from lightning_ballast.checkpoint.readers import loop_folder
from lightning_ballast.checkpoint.readers.deepspeed_folder import read_deepspeed
from lightning_ballast.checkpoint.readers.pickles import Opaque, load_file, readable
from lightning_ballast.checkpoint.readers.record import SavedCheckpoint
from lightning_ballast.errors import NotResumableError, UnfinishedCheckpointError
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
    return SavedCheckpoint(path, "one file", contents, list(weights), weights.__getitem__)


def _read_shards(path: Path) -> SavedCheckpoint:
    with importing("sharded checkpoints"):
        from lightning_ballast.checkpoint.readers.shard_folder import ShardFolder
    folder = ShardFolder(path)
    with readable(path):
        # FSDP1 and ModelParallelStrategy name the weights differently.
        keys = {key.partition(".")[2]: key for key in folder.keys() if key.startswith(("model.", "state_dict."))}  # noqa: SIM118
        contents = dict(load_file(path / "meta.pt"))
        return SavedCheckpoint(
            path, "sharded", contents, list(keys), lambda key: folder.read(keys[key]), folder.check_files
        )
