"""A `Loop`'s saves and loads. Each rank writes its own shards, by name, so any engine and world size can load them."""

import copy
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_iter
from typing_extensions import override

from lightning_ballast.checkpoint import latest, leftovers, publishing
from lightning_ballast.checkpoint.contents import check_whole
from lightning_ballast.checkpoint.folder_saves import FolderSave
from lightning_ballast.checkpoint.readers import read_checkpoint
from lightning_ballast.checkpoint.readers.loop_folder import INDEX, read_loop_folder
from lightning_ballast.checkpoint.restore import Restore, Target
from lightning_ballast.checkpoint.staged_save import StagedSave
from lightning_ballast.checkpoint.state import generation_entries, seal
from lightning_ballast.classes import is_a
from lightning_ballast.core import Phases, Run, SavedFeature
from lightning_ballast.core.notes import RunNotes, warn_of_the_scale
from lightning_ballast.core.rates import notice_new_rates
from lightning_ballast.errors import StorageError, UnfinishedCheckpointError, UnsupportedError
from lightning_ballast.files import sync
from lightning_ballast.hosts.lightning import LightningHooks
from lightning_ballast.hosts.plain import user_state
from lightning_ballast.hosts.plain.host import LoopHost
from lightning_ballast.hosts.plain.resuming import LoopResuming, progress_in
from lightning_ballast.locations import Location, is_file, remove_folder
from lightning_ballast.shardwise.average import Average
from lightning_ballast.shardwise.transfer import Part, place
from lightning_ballast.state import sparse_buffers, with_extra_state
from lightning_ballast.state.unsaved_changes import gather_exports
from lightning_ballast.strategy import Adapter, Group, Layout
from lightning_ballast.strategy.shard import is_bulky, local_values


def save(run: Run, host: LoopHost, state: Mapping[str, Any], folder: Location) -> None:
    """Writes a checkpoint folder. Call it on all ranks."""
    group = host.group
    with group.failing_together():
        run.saves.prepare(folder, host.step, group)
        if group.rank == 0 and is_file(folder) and not folder.name.endswith(".ckpt"):
            raise StorageError(f"{folder} is a file, and a Loop saves a folder. Remove it, or give another path.")
        is_a_loops = group.rank == 0 and is_file(folder / INDEX) and not leftovers.is_marked(folder)
    folder, is_a_loops, save_id = group.gather_objects((folder, is_a_loops, uuid.uuid4().hex[:8]))[0]
    with nullcontext(folder) if is_a_loops else publishing.publishing_together(group, folder) as place:
        _write(run, host, state, place, save_id)


def stage(run: Run, host: LoopHost, state: Mapping[str, Any], folder: Location, staged: StagedSave) -> None:
    """Copies what `save` would write into `staged`. Call it on all ranks."""
    with host.group.failing_together():
        run.saves.prepare(folder, host.step, host.group)
    save_id = host.group.gather_objects(uuid.uuid4().hex[:8])[0]
    with _contents(run, host, state, save_id) as (folder_save, index, own_files), host.group.failing_together():
        staged.add_averages(folder_save)
        for name, contents in ({INDEX: index} if host.group.rank == 0 else own_files).items():
            staged.add_file(name, contents, check=partial(user_state.read_file, shown_as=folder / name))


def _write(run: Run, host: LoopHost, state: Mapping[str, Any], folder: Location, save_id: str) -> None:
    """Each save has subfolders of its own, and replaces the index last. Until then an earlier save there is whole."""
    with _contents(run, host, state, save_id) as (folder_save, index, own_files):
        with host.group.failing_together():
            for name, contents in own_files.items():
                user_state.write_file(contents, folder / name)
        folder_save.write(folder)
        with host.group.failing_together():
            if host.group.rank == 0:
                _sync_names(folder, folder_save.prefix)
                user_state.write_file(index, folder / INDEX)
                _sync_names(folder, folder_save.prefix)
    with suppress(OSError):  # The save is whole, and the next one removes what is left.
        for earlier in folder.glob(f"loop-{'[0-9a-f]' * 8}-*") if host.group.rank == 0 else ():
            if not earlier.name.startswith(folder_save.prefix):
                remove_folder(earlier)


@contextmanager
def _contents(
    run: Run, host: LoopHost, state: Mapping[str, Any], save_id: str
) -> Iterator[tuple[FolderSave, dict[str, Any], dict[str, Any]]]:
    """Gives the large tensors, the index, and this rank's file of `state`. They hold for the length of the block."""
    adapter, folder_save = run.adapter, FolderSave(host.group, prefix=f"loop-{save_id}-")
    with ExitStack() as blocks:
        for feature in run.features:
            blocks.enter_context(feature.showing_live_weights())
        with folder_save.collecting():
            callbacks = {feature.state_key: own for feature in _callbacks(run) if (own := feature.state_dict())}
        users, own_files = user_state.save(state, host.group, f"{folder_save.prefix}state")
        extra_states = {key: part.get_extra_state() for key, part in with_extra_state(adapter.module).items()}
        own_state = {
            "model": {
                "tensors": folder_save.add(_model_tensors(adapter), "model"),
                "aliases": adapter.name_map.aliases,
                "others": extra_states | sparse_buffers(adapter.module),
            },
            "optimizers": [
                _save_optimizer(adapter, optimizer, folder_save, f"optimizer-{index}")
                for index, optimizer in enumerate(host.optimizers)
            ],
            "unsaved": gather_exports(host.unsaved.export(), host.group),
            "scaler": None if host.scaler is None else host.scaler.state_dict(),
            **_progress_entry(run, host),
            **users,
        }
        index = {
            "global_step": host.step,
            "pytorch-lightning_version": lightning.__version__,  # `load_from_checkpoint` wants it in an export.
            "callbacks": callbacks,
            **generation_entries(adapter.module),
            **run.notes.entry(),
            "loop": seal(own_state),
        }
        yield folder_save, index, own_files


def _progress_entry(run: Run, host: LoopHost) -> dict[str, Any]:
    """After steps outside counted epochs, a place that was loaded no longer holds."""
    if host.epoch is None and host.step != host.run_start["step"]:
        return {}
    return {"progress": asdict(run.use(LoopResuming).resumable_progress())}


def _sync_names(folder: Location, prefix: str) -> None:
    """Makes the names of a save's files durable, as their contents are already."""
    if isinstance(folder, Path):
        for each in (*folder.glob(f"{prefix}*"), folder):
            sync(each, below=False)


class LoopLoad:
    """A checkpoint of a `Loop` or a Trainer, checked against the run. Make it on all ranks. That changes nothing."""

    def __init__(self, path: Location, run: Run, host: LoopHost, state: Mapping[str, Any]) -> None:
        self._host, self._state, group = host, state, host.group
        checked = latest.instead_if_damaged(path, group)
        path = checked or path
        with _noting_damage(path, group), group.failing_together():
            saved = read_checkpoint(path)
            if saved.kind == "Loop":  # torch's own loader knows all classes that the save has let through.
                saved = read_loop_folder(path, user_state.read_file(path / INDEX))
            self._saved, adapter = saved, host.make_adapter()
            # Damage that only showed in the middle of the load would leave the model half changed.
            check_whole(saved, every_value=path not in (checked, run.saves.verified), rank=group.rank, ranks=group.size)
            self._restore = Restore(saved, adapter, [Target.of(adapter, each) for each in host.optimizers])
            self._notes, self._user_values = RunNotes.of(saved.contents), user_state.read(state, group, saved)
            saved.fetch([value for key, value in saved.contents.items() if key != "optimizer_states"])
            states = saved.contents.get("callbacks", {})
            self._callback_states = {each.state_key: states.get(each.state_key) for each in _callbacks(run)}
            saved.without_pickled_code(self._callback_states)
        # Copies of the callbacks take their states first, so that a refusal finds nothing changed.
        trial = Run(host, [copy.deepcopy(feature) for feature in run.features if isinstance(feature, SavedFeature)])
        self._load_callbacks(trial)

    def load_into(self, run: Run) -> None:
        host, contents = self._host, self._saved.contents
        self._load_callbacks(run)
        run.restored_step_history = self._restore.load()
        host.unsaved.load_own(self._saved.unsaved_buffers(), host.group)
        for name, value in self._state.items():
            value.load_state_dict(self._user_values[name])
        host.step, host.resumed_from = contents["global_step"], str(self._saved.path)
        run.use(LoopResuming).go_to(progress_in(self._saved, host.group))
        run.saves.go_on_from(contents, self._saved.path)
        run.notes.loss_divisor = self._notes.loss_divisor
        if run.notes.loss_divisor > 1:
            warn_of_the_scale(run.notes.loss_divisor)
            run.phases_of_the_host.append(_KeepingTheScale(run.notes.loss_divisor))
        has_plateaus = any(is_a(value, "ReduceLROnPlateau") for value in self._state.values())
        notice_new_rates(run, self._notes, moves_without_a_trace=has_plateaus, where="after `loop.load`")

    def _load_callbacks(self, run: Run) -> None:
        run.loading_from = self._saved.path
        for feature in run.features:
            feature.see_checkpoint(run, {"callbacks": {}} | self._saved.contents)
        for feature in _callbacks(run):
            if state := self._callback_states[feature.state_key]:
                feature.load_state_dict(copy.deepcopy(state))


@dataclass(eq=False)
class _KeepingTheScale(Phases):
    """Goes on dividing the loss in a run that began with DeepSpeed's second division, as a Trainer does."""

    divisor: int

    @override
    def before_backward(self, loss: Tensor) -> None:
        loss.register_hook(lambda gradient: gradient / self.divisor)


@contextmanager
def _noting_damage(path: Location, group: Group) -> Iterator[None]:
    try:
        yield
    except UnfinishedCheckpointError:
        if group.rank == 0:
            latest.reject(path, is_damaged=True)
        raise


def _callbacks(run: Run) -> list[LightningHooks]:
    return [feature for feature in run.features if isinstance(feature, LightningHooks)]


def _model_tensors(adapter: Adapter) -> Average:
    """This rank's share of the model's tensors. Buffers are rank 0's, as under a Trainer."""
    shards = adapter.tensors
    layouts = place(shards.values(), "sharded", adapter.group)
    parts = {}
    for name, shard in shards.items():
        values = shard.read().data
        parts[name] = Part(layouts[name], values if layouts[name] == shard.layout else layouts[name].cut(values))
    return Average(adapter.group, parts)


def _save_optimizer(adapter: Adapter, optimizer: Optimizer, folder_save: FolderSave, subfolder: str) -> dict[str, Any]:
    """Adds an optimizer's large tensors to the save, each laid out like its parameter. Call it on all ranks.

    It returns the rest of the state, by parameter name.
    """
    group, kinds, parts = adapter.group, {}, {}
    small: dict[str, dict[str, Any]] = {}
    with group.failing_together():
        held = Target.of(adapter, optimizer).names
        if not _holds_all_its_state(optimizer):
            raise UnsupportedError(
                f"{type(optimizer).__name__} keeps state beside that of its parameters, which `loop.save` would lose. "
                "Use a Trainer, or another optimizer."
            )
        for name in (name for members in held for name in members):
            for field, value in optimizer.state.get(adapter.parameters[name], {}).items():
                if is_bulky(value) and value.numel() == 0:
                    continue
                if is_bulky(value):
                    parts[f"{name}/{field}"] = part = _part(adapter, name, field, value, optimizer)
                    kinds[name, field] = part.values.dtype
                elif not adapter.weights[name].layout.replicated and any(is_bulky(each) for each in tree_iter(value)):
                    raise _unmappable(optimizer, name, field, f"a {type(value).__name__}")
                else:
                    small.setdefault(name, {})[field] = _plain(value)
    # Under FSDP1, a rank has no state at all for a parameter of which it holds nothing.
    for their_small, their_kinds in reversed(group.gather_objects((small, kinds))):
        small, kinds = small | their_small, kinds | their_kinds
    for (name, field), dtype in kinds.items():
        parts.setdefault(f"{name}/{field}", Part(adapter.weights[name].layout, torch.empty(0, dtype=dtype)))
    return {
        "kind": type(optimizer).__name__,
        "names": held,
        "param_groups": [{k: v for k, v in each.items() if k != "params"} for each in optimizer.param_groups],
        "small": small,
        "others": {key: _plain(value) for key, value in optimizer.state.items() if not isinstance(key, Tensor)},
        "tensors": folder_save.add(Average(group, parts), subfolder),
    }


def _holds_all_its_state(optimizer: Optimizer) -> bool:
    """Whether `state` and `param_groups` have it all. A wrapper may keep some in an inner optimizer."""
    if is_a(optimizer, "ZeroRedundancyOptimizer"):  # Its `state_dict` needs a collective first.
        return False
    saved = optimizer.state_dict()
    return set(saved) == {"state", "param_groups"} and len(saved["state"]) == len(optimizer.state)


def _part(adapter: Adapter, name: str, field: str, value: Tensor, optimizer: Optimizer) -> Part:
    shard, local = adapter.weights[name], local_values(value).detach()
    if value.shape == adapter.parameters[name].shape and local.shape == shard.layout.local_shape:
        return Part(shard.layout, local)
    if shard.layout.replicated:
        return Part(Layout.whole(local.shape, adapter.group), local)
    raise _unmappable(optimizer, name, field, f"the shape {tuple(value.shape)}")


def _unmappable(optimizer: Optimizer, name: str, field: str, form: str) -> UnsupportedError:
    return UnsupportedError(
        f"{type(optimizer).__name__} keeps {field!r} of {name} in {form}, which cannot be mapped to that sharded "
        "parameter. Use DDP, or an optimizer that works element by element."
    )


def _plain(value: Any) -> Any:
    return local_values(value).detach().cpu() if isinstance(value, Tensor) else value
