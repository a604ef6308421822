"""Ballast's part when a strategy loads `ckpt_path`: it checks the checksums, and fetches what lies in a store."""

import re
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from glob import has_magic
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_ballast.checkpoint.checksums import check_engine_files, check_file
from lightning_ballast.checkpoint.marks import check_finished
from lightning_ballast.checkpoint.readers.loop_folder import INDEX
from lightning_ballast.classes import is_exactly
from lightning_ballast.errors import CheckpointError
from lightning_ballast.locations import Location, Url, exists, files_below, hiding_secrets, is_file, is_folder, locate
from lightning_ballast.loops.lightning import patches
from lightning_ballast.loops.lightning.adapters import engine_of, group_of
from lightning_ballast.loops.lightning.stand_ins import local_stand_in
from lightning_ballast.strategy import Group
from lightning_ballast.strategy.versions import importing

_PARTITION = re.compile(r"zero_pp_rank_(\d+)_")


def checking_loads(trainer: Trainer) -> AbstractContextManager[None]:
    def load(stock: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        group, source = group_of(trainer), locate(path)
        if is_left_to_the_plugin(trainer, source):
            with hiding_secrets(source):
                return stock(path, *args, **kwargs)
        if isinstance(source, Url) and engine_of(trainer) != "plain":
            with _local_copy(trainer, source) as copy:
                contents = stock(copy, *args, **kwargs)
        else:
            with group.failing_together():
                if is_folder(source):
                    _check_folder(source)
                check_engine_files(source, group.rank, group.size)
            with hiding_secrets(source), _under_a_plain_name(trainer, path) as name:
                contents = stock(name, *args, **kwargs)
        check_same_step(group, path, contents)
        return contents

    return intercepting_resumes(trainer, load)


def intercepting_resumes(trainer: Trainer, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """The Trainer's own loads run `around(load, path, ...)`, which may communicate.

    A user's call of `strategy.load_checkpoint` is left alone, since one rank may make it by itself.
    """
    is_resuming = False

    def resume(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        nonlocal is_resuming
        is_resuming = True
        try:
            stock(*args, **kwargs)
        finally:
            is_resuming = False

    def load(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs) if is_resuming else stock(*args, **kwargs)

    return patches.subscribed(trainer, {patches.RESUME: resume, patches.READ: load})


def is_left_to_the_plugin(trainer: Trainer, path: Location) -> bool:
    """Lightning downloads from the web by itself, and a user's `CheckpointIO` may have its own client and format."""
    is_on_the_web = str(path).startswith(("http://", "https://"))
    return engine_of(trainer) == "plain" and (is_on_the_web or not has_stock_plugin(trainer))


def has_stock_plugin(trainer: Trainer) -> bool:
    plugin = trainer.strategy.checkpoint_io
    return is_exactly(getattr(plugin, "checkpoint_io", plugin), "TorchCheckpointIO")


def check_same_step(group: Group, path: object, contents: Mapping[str, Any]) -> None:
    """A job that was still saving while this one started may have given its ranks different answers."""
    loaded = dict(group.gather_objects((contents.get("global_step"), str(path))))
    if len(loaded) > 1:
        listed = " and ".join(f"step {step} from {source}" for step, source in loaded.items())
        raise CheckpointError(f"The ranks have loaded {listed}. Let no other job write there, and start again.")


def _check_folder(folder: Location) -> None:
    check_finished(folder)
    if is_file(folder / INDEX):
        raise CheckpointError(f"{folder} was saved by a `Loop`. To load it, add `lb.ExactResume()` to the callbacks.")


@contextmanager
def _under_a_plain_name(trainer: Trainer, path: Any) -> Iterator[Any]:
    """DeepSpeed finds its files with `glob`, so for `gpus=[0,1]` it would load those of the run `gpus=1`."""
    if engine_of(trainer) == "DeepSpeed" and trainer.strategy.broadcast(has_magic(str(path)) and exists(Path(path))):
        with local_stand_in(trainer) as link:
            link.symlink_to(Path(path).absolute())
            yield link
    else:
        yield path


@contextmanager
def _local_copy(trainer: Trainer, url: Url) -> Iterator[Path]:
    """Gives a path to load from. Of a folder, it has what this rank will read."""
    group = group_of(trainer)
    with local_stand_in(trainer) as copy, ExitStack() as blocks:
        with group.failing_together():
            if not exists(url):
                raise CheckpointError(f"{url} does not exist. Give the URL of a checkpoint file or folder.")
            if has_files := is_folder(url):
                _check_folder(url)
                if engine_of(trainer) == "DeepSpeed":
                    _download_own_partitions(trainer, url, copy)
                else:
                    blocks.enter_context(_fetching_own_pieces(url, copy, group))
        yield copy if has_files else _download_once_a_node(group, url, copy)
        group.wait_for_all()  # Another rank may still be reading this one's copy.


def _download_once_a_node(group: Group, url: Url, own: Path) -> Path:
    node = socket.gethostname()
    offers = group.gather_objects((node, own))
    with group.failing_together():
        shared = next(path for host, path in offers if host == node and is_folder(path.parent))
        if shared == own:
            _download(url, own)
    return shared


def _download_own_partitions(trainer: Trainer, url: Url, copy: Path) -> None:
    """DeepSpeed looks for every rank's files, but opens the others only to partition them anew."""
    files = [name for name, _ in files_below(url) if not name.endswith((".safetensors", ".py"))]
    owners = {name: int(found[1]) for name in files if (found := _PARTITION.search(name))}
    settings = trainer.strategy.config.get("zero_optimization", {})  # type: ignore[attr-defined]
    needs_all = settings.get("elastic_checkpoint") or len(set(owners.values())) != trainer.world_size
    for name in files:
        if needs_all or owners.get(name, trainer.global_rank) == trainer.global_rank:
            _download(url / name, copy / name)
        else:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).touch()


def _fetching_own_pieces(url: Url, copy: Path, group: Group) -> AbstractContextManager[None]:
    with importing("sharded checkpoints"):
        from lightning_ballast.checkpoint.readers.shard_folder import ShardFolder
    for name in ("meta.pt", ".metadata"):
        if not is_file(url / name):
            raise CheckpointError(
                f"{url} has no {name!r}, so it is no sharded checkpoint. To load another engine's, add `ExactResume`."
            )
        _download(url / name, copy / name)
    return ShardFolder(url).filling(copy, group)


def _download(url: Url, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    url.download(target)
    if target.name.endswith((".pt", ".ckpt")):
        check_file(target, shown_as=url)
