"""Compares whole checkpoints with their checksums. The readers check each tensor that they read by themselves."""

from lightning_ballast.checkpoint.readers.archives import check_archive
from lightning_ballast.checkpoint.readers.pickles import readable
from lightning_ballast.locations import Location, files_below, is_file
from lightning_ballast.strategy.versions import importing


def check_engine_files(path: Location, rank: int = 0, ranks: int = 1) -> None:
    """Checks one rank's share of what torch has written. Files that lie on another node are not missed."""
    share = slice(rank, None, ranks)
    if is_file(path):
        check_file(path, share)
        return
    files = dict(files_below(path))
    for file in [file for name, file in files.items() if name.endswith(".pt")][share]:
        check_file(file)
    if ".metadata" in files:
        with importing("sharded checkpoints"):
            from lightning_ballast.checkpoint.readers.shard_folder import ShardFolder
        ShardFolder(path).check_values([name for name in files if name.endswith(".distcp")][share])


def check_file(file: Location, share: slice = slice(None), *, shown_as: Location | None = None) -> None:
    with readable(shown_as or file), file.open("rb") as opened:
        check_archive(opened, share)
