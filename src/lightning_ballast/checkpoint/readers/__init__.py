"""Reads any engine's checkpoint in one plain process. It runs no pickled code, and needs no DeepSpeed."""

from typing import Any

from lightning_ballast.checkpoint.leftovers import check_finished
from lightning_ballast.checkpoint.readers import loop_folder
from lightning_ballast.checkpoint.readers.archives import check_archive
from lightning_ballast.checkpoint.readers.deepspeed_folder import read_deepspeed
from lightning_ballast.checkpoint.readers.pickles import Opaque, load_file, open_file, readable
from lightning_ballast.checkpoint.readers.saved import SavedCheckpoint, SavedOptimizer, small_entries
from lightning_ballast.errors import NotResumableError, UnfinishedCheckpointError
from lightning_ballast.locations import Location, exists, files_below, is_file
from lightning_ballast.strategy.optimizer_state import LazyTensor, read_all
from lightning_ballast.strategy.versions import importing

__all__ = ["Opaque", "SavedCheckpoint", "open_file", "read_checkpoint"]


def read_checkpoint(path: Location) -> SavedCheckpoint:
    """Opens a file or a folder of any kind. Each tensor is read, and compared with its checksum, only when needed."""
    stored = _read_file(path) if is_file(path) else _read_folder(path)
    if "pytorch-lightning_version" not in stored.contents:
        raise NotResumableError(f"{path} is no Lightning checkpoint. Give one that a Trainer saved.")
    return stored


def check_engine_files(path: Location, rank: int = 0, ranks: int = 1) -> None:
    """Compares one rank's share of what torch has written with its checksums. Files on another node are not missed."""
    share = slice(rank, None, ranks)
    if is_file(path):
        check_file(path, share)
        return
    files = dict(files_below(path))
    for file in [file for name, file in files.items() if name.endswith(".pt")][share]:
        check_file(file)
    if ".metadata" in files:
        with importing("sharded checkpoints"):
            from lightning_ballast.checkpoint.readers.dcp_folder import DcpFolder
        DcpFolder(path).check_values([name for name in files if name.endswith(".distcp")][share])


def check_file(file: Location, share: slice = slice(None), *, shown_as: Location | None = None) -> None:
    with readable(shown_as or file), file.open("rb") as opened:
        check_archive(opened, share)


def _read_folder(path: Location) -> SavedCheckpoint:
    if not exists(path):
        raise UnfinishedCheckpointError(f"{path} does not exist. Give the path of a checkpoint file or folder.")
    check_finished(path)
    if is_file(path / loop_folder.INDEX):
        return loop_folder.read_loop_folder(path, load_file(path / loop_folder.INDEX))
    if is_file(path / "latest"):
        return read_deepspeed(path)
    if is_file(path / "meta.pt"):
        return _read_shards(path)
    raise UnfinishedCheckpointError(
        f"{path} has neither 'meta.pt' nor 'latest', so it is no FSDP or DeepSpeed checkpoint, or its save did "
        "not finish. Give the path of one checkpoint. `lb.latest_checkpoint(folder)` finds the newest of a run."
    )


def _read_file(path: Location) -> SavedCheckpoint:
    file = open_file(path)
    contents = dict(file.contents) if isinstance(file.contents, dict) else {}
    weights = contents.pop("state_dict", {})
    file.fetch(small_entries(contents))

    def optimizers() -> list[SavedOptimizer]:
        return [SavedOptimizer.from_state_dict(each) for each in file.fetch(contents.get("optimizer_states", ()))]

    def read(key: str) -> Any:
        return file.fetch(weights[key])

    keys, writer = list(weights), _recorded_engine(contents)
    return SavedCheckpoint(
        path, "one file", contents, keys, read, optimizers=optimizers, written_by=writer, fetch=file.fetch
    )


def _recorded_engine(contents: dict[str, Any]) -> str:
    """The engine that has written one file. Only the state of an `ExactResume` tells."""
    states = contents.get("callbacks")
    ours = [each for key, each in states.items() if str(key).startswith("ballast.")] if isinstance(states, dict) else []
    positions = (state.get("resume") for state in ours if isinstance(state, dict))
    return next((each.get("engine", "") for each in positions if isinstance(each, dict)), "")


def _read_shards(path: Location) -> SavedCheckpoint:
    with importing("sharded checkpoints"):
        from lightning_ballast.checkpoint.readers.dcp_folder import DcpFolder, read_entries
    folder = DcpFolder(path)
    with readable(path):
        tree, file = folder.tree(), open_file(path / "meta.pt")
        file.fetch(small_entries(contents := dict(file.contents)))
    # FSDP1 and ModelParallelStrategy name the weights differently.
    engine, weights = ("FSDP", tree["model"]) if "model" in tree else ("ModelParallel", tree.get("state_dict", {}))

    def optimizers() -> list[SavedOptimizer]:
        saved = (tree[f"optimizer_{index}"] for index in range(sum(key.startswith("optimizer_") for key in tree)))
        return [SavedOptimizer.from_state_dict(read_entries(each)) for each in saved]

    def read(key: str) -> Any:
        return read_all(read_entries(weights[key]))

    shapes = {key: entry.shape for key, entry in weights.items() if isinstance(entry, LazyTensor)}
    return SavedCheckpoint(
        path,
        "sharded",
        contents,
        list(weights),
        read,
        folder.check_files,
        optimizers,
        engine,
        shapes=shapes,
        fetch=file.fetch,
    )
