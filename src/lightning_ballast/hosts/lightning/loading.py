"""Ballast's part when a strategy loads `ckpt_path`: it checks the checksums, and fetches what lies in a store."""

import re
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from glob import has_magic
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils._pytree import tree_iter, tree_map_only

from lightning_ballast import names
from lightning_ballast.checkpoint.folder_saves import check_finished
from lightning_ballast.checkpoint.readers import check_engine_files, check_file, open_file
from lightning_ballast.checkpoint.readers.loop_folder import INDEX
from lightning_ballast.classes import is_a, is_exactly
from lightning_ballast.core import Run
from lightning_ballast.errors import CheckpointError
from lightning_ballast.files import scratch_folder
from lightning_ballast.hosts.lightning import patches
from lightning_ballast.hosts.lightning.packages import is_users
from lightning_ballast.hosts.lightning.setup import engine_of, group_of, saves_folders
from lightning_ballast.locations import Location, Url, exists, files_below, hiding_secrets, is_file, is_folder, locate
from lightning_ballast.strategy import Group
from lightning_ballast.strategy.fingerprints import Fingerprints
from lightning_ballast.strategy.patches import gathering_moments_from_all_ranks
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
        from lightning_ballast.checkpoint.readers.dcp_folder import DcpFolder
    for name in ("meta.pt", ".metadata"):
        if not is_file(url / name):
            raise CheckpointError(
                f"{url} has no {name!r}, so it is no sharded checkpoint. To load another engine's, add `ExactResume`."
            )
        _download(url / name, copy / name)
    return DcpFolder(url).filling(copy, group)


def _download(url: Url, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    url.download(target)
    if target.name.endswith((".pt", ".ckpt")):
        check_file(target, shown_as=url)


# MERGED: FSDP, `ModelParallelStrategy` and DeepSpeed take local paths alone, so a local folder stands in for
# MERGED: a URL.

_NAME = "ballast-stand-in.ckpt"


@contextmanager
def local_stand_in(trainer: Trainer) -> Iterator[Path]:
    """Gives each rank a temporary path of its own, which does not exist yet. Enter it on all ranks."""

    def unless_a_stand_in(broadcast: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
        """The strategies would hand rank 0's path to ranks on other nodes."""
        return value if isinstance(value, Path) and value.name == _NAME else broadcast(value, *args, **kwargs)

    with ExitStack() as blocks:
        with group_of(trainer).failing_together():
            folder = blocks.enter_context(scratch_folder())
        blocks.enter_context(patches.subscribed(trainer, {patches.BROADCAST: unless_a_stand_in}))
        yield folder / _NAME


# MERGED: `ModelParallelStrategy` restores a one-file checkpoint by broadcasting each tensor's raw memory from
# MERGED: rank 0.  A tensor that is not contiguous in the file then arrives scrambled on the other ranks, with
# MERGED: no error. torch before 2.13 saves uneven tensor-parallel shards that way, and every release does so
# MERGED: with channels_last weights.

_BROADCAST = ("state_dict", "optimizer_states")


def make_contiguous(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Call on a checkpoint that is about to be saved."""
    if is_a(trainer.strategy, "ModelParallelStrategy") and not saves_folders(trainer):
        for key in checkpoint.keys() & _BROADCAST:
            checkpoint[key] = tree_map_only(Tensor, _contiguous, checkpoint[key])


@contextmanager
def refusing_scrambled_loads(trainer: Trainer) -> Iterator[None]:
    """Enters `checking_loads`, and adds a check for files that were saved without Ballast or as weights only."""
    strategy = trainer.strategy

    def check_and_load(load: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        file = locate(strategy.broadcast(path))
        with group_of(trainer).failing_together():
            if is_file(file):
                _check(file, strategy.root_device)
        return load(path, *args, **kwargs)

    scrambles = is_a(strategy, "ModelParallelStrategy") and trainer.world_size > 1
    with checking_loads(trainer), patches.subscribed(trainer, {patches.READ: check_and_load} if scrambles else {}):
        yield


def _check(file: Location, device: torch.device) -> None:
    contents = open_file(file).contents
    for tensor in tree_iter([contents.get(key) for key in _BROADCAST]):
        if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
            # A copy to an accelerator closes the gaps in a tensor, but keeps the order of its dimensions.
            sent = tensor if device.type == "cpu" else torch.empty_like(tensor, device="meta")
            if not sent.is_contiguous():
                raise CheckpointError(
                    f"{file} holds a tensor of shape {tuple(tensor.shape)} that is not contiguous, and "
                    "ModelParallelStrategy would load wrong values from it on every rank but the first. Load the file "
                    "with `torch.load`, replace each tensor in its 'state_dict' and 'optimizer_states' with "
                    "`tensor.contiguous()`, and save it again."
                )


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.layout == torch.strided else tensor


# MERGED: `FSDPStrategy` loads wrong optimizer moments from a sharded checkpoint under hybrid sharding.


def mending_hybrid_loads(trainer: Trainer) -> AbstractContextManager[None]:
    def load(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with gathering_moments_from_all_ranks():
            return stock(*args, **kwargs)

    return patches.subscribed(trainer, {patches.READ: load} if engine_of(trainer) == "FSDP" else {})


# MERGED: Finds the tensors that the user's `on_load_checkpoint` hooks change. A job with no such hook pays
# MERGED: nothing.


def noticing_edits(trainer: Any, run: Run) -> AbstractContextManager[None]:
    """Adds their names to `run.edited`, on all ranks alike."""
    connector = trainer._checkpoint_connector

    def in_the_checkpoint() -> dict[str, Any]:
        return _by_name(connector._loaded_checkpoint.get("state_dict", {}))

    def in_the_model() -> dict[str, Any]:
        adapter = run.host.make_adapter()
        return _by_name(adapter.working_values(adapter.tensors))

    def compare(look: Callable[[], dict[str, Any]], call_hooks: Callable[[], None]) -> None:
        before = Fingerprints(look, on_host=True)
        call_hooks()
        # A key that the hook adds is no edit: it may undo what `on_save_checkpoint` has renamed or left out.
        edited = set(before.changed())
        if edited and look is in_the_checkpoint:  # A hook may have loaded a tensor by itself, or only have cast it.
            edited.intersection_update(before.changed(in_the_model()))
        run.edited.update(*run.host.group.gather_objects(edited))

    def restore_model(stock: Callable[[], None]) -> None:
        if not connector._loaded_checkpoint:
            return stock()
        # The engines that shard have put the weights into the model by now, and have left none in the checkpoint.
        return compare(in_the_checkpoint if "state_dict" in connector._loaded_checkpoint else in_the_model, stock)

    def restore_callbacks(stock: Callable[[], None]) -> None:
        return compare(in_the_model, stock) if connector._loaded_checkpoint else stock()

    subscribers: patches.Subscribers = {}
    if is_users(trainer.lightning_module.on_load_checkpoint):
        subscribers[patches.RESTORE_MODEL] = restore_model
    if any(is_users(callback.on_load_checkpoint) for callback in trainer.callbacks):
        subscribers[patches.RESTORE_CALLBACKS] = restore_callbacks
    return patches.subscribed(trainer, subscribers)


def _by_name(values: Mapping[str, Any]) -> dict[str, Any]:
    return {names.clean(key): _widened(value) for key, value in values.items()}


def _widened(value: Any) -> Any:
    """A hook that only undoes a cast to 16 bits changes no value."""
    is_half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.detach().float() if is_half else value
