"""A `Loop`'s checkpoint. Each rank writes its own shards, by clean name, so any engine and world size can load it."""

import copy
import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any

import lightning

from lightning_ballast import names
from lightning_ballast.checkpoint import tensors
from lightning_ballast.checkpoint.folder_saves import FolderSave
from lightning_ballast.checkpoint.generation import generation_entries
from lightning_ballast.checkpoint.readers import read_checkpoint
from lightning_ballast.checkpoint.readers.loop_folder import INDEX
from lightning_ballast.checkpoint.reading import check_whole
from lightning_ballast.checkpoint.shard_files import ShardFiles
from lightning_ballast.checkpoint.state import seal
from lightning_ballast.classes import is_a
from lightning_ballast.core import Run, SavedFeature
from lightning_ballast.core.notes import RunNotes
from lightning_ballast.core.rates import notice_new_rates
from lightning_ballast.errors import CheckpointError, StorageError
from lightning_ballast.locations import Location, is_file, remove_folder
from lightning_ballast.loops.lightning import LightningHooks
from lightning_ballast.loops.plain import index_files, optimizers, user_state
from lightning_ballast.loops.plain.host import LoopHost
from lightning_ballast.shardwise.average import Average
from lightning_ballast.shardwise.placement import place
from lightning_ballast.shardwise.transfer import Part
from lightning_ballast.strategy import Adapter
from lightning_ballast.strategy.module_state import with_extra_state


def save(run: Run, host: LoopHost, state: Mapping[str, Any], folder: Location) -> None:
    """Each save has subfolders of its own, and replaces the index last. Until then the earlier save is whole."""
    adapter = run.adapter
    folder, save_id = host.group.gather_objects((folder, uuid.uuid4().hex[:8]))[0]
    folder_save = FolderSave(host.group, prefix=f"loop-{save_id}-")
    with host.group.failing_together():
        if is_file(folder):
            raise StorageError(f"{folder} is a file, and a Loop saves a folder. Remove it, or give another path.")
    with ExitStack() as blocks:
        for feature in run.features:
            blocks.enter_context(feature.showing_live_weights())
        with folder_save.collecting():
            callbacks = {feature.state_key: own for feature in _callbacks(run) if (own := feature.state_dict())}
        own_state = {
            "model": {
                "tensors": folder_save.add(_model_tensors(adapter), "model"),
                "aliases": adapter.name_map.aliases,
                "others": {key: part.get_extra_state() for key, part in with_extra_state(adapter.module).items()},
            },
            "optimizers": [
                optimizers.describe(adapter, optimizer, folder_save, f"optimizer-{index}")
                for index, optimizer in enumerate(host.optimizers)
            ],
            "scaler": None if host.scaler is None else host.scaler.state_dict(),
            **user_state.save(state, host.group, folder, f"{folder_save.prefix}state"),
        }
        index = {
            "global_step": host.step,
            "pytorch-lightning_version": lightning.__version__,  # `load_from_checkpoint` wants it in an export.
            "callbacks": callbacks,
            **generation_entries(adapter.module),
            **run.notes.entry(),
            "loop": seal(own_state),
        }
        folder_save.write(folder)
        with host.group.failing_together():
            if host.group.rank == 0:
                index_files.write(index, folder / INDEX)
    with suppress(OSError):  # The save is whole, and the next one removes what is left.
        for earlier in folder.glob(f"loop-{'[0-9a-f]' * 8}-*") if host.group.rank == 0 else ():
            if not earlier.name.startswith(folder_save.prefix):
                remove_folder(earlier)


class SavedLoop:
    """Making it checks the folder against the run, on all ranks, and changes nothing."""

    def __init__(self, folder: Location, run: Run, host: LoopHost, state: Mapping[str, Any]) -> None:
        self._folder, self._host, self._state, rank = folder, host, state, host.group.rank
        with host.group.failing_together():
            saved = read_checkpoint(folder)
            if saved.kind != "Loop":
                raise CheckpointError(
                    f"{folder} was saved by a Trainer, and a Loop resumes only from `loop.save`. To start from its "
                    "average, use `model.load_state_dict(lb.load_averaged(path))` before you wrap the model."
                )
            check_whole(saved)
            self._index = index_files.read(folder / INDEX)
            self._own, self._notes = self._index["loop"], RunNotes.of(self._index)
            self._user_values = user_state.read(state, host.group, folder, self._own)
            self._check_fit(host.make_adapter())
            # Damage that only showed in the middle of the load would leave the model half changed.
            for part in (self._own["model"], *self._own["optimizers"]):
                ShardFiles(folder, part["tensors"]).check(every_value=True, share=slice(rank, None, host.group.size))
        # Copies of the callbacks take their states first, so that a refusal finds nothing changed.
        trial = Run(host, [copy.deepcopy(feature) for feature in run.features if isinstance(feature, SavedFeature)])
        self._load_callbacks(trial)

    def load_into(self, run: Run) -> None:
        adapter, host, own = run.adapter, self._host, self._own
        self._load_callbacks(run)
        files = ShardFiles(self._folder, own["model"]["tensors"])
        with adapter.edit_weights(), host.group.failing_together():
            for name, shard in adapter.tensors.items():
                shard.read().data.copy_(files.read(name, shard.layout, host.group.rank))
        for key, part in with_extra_state(adapter.module).items():
            part.set_extra_state(own["model"]["others"][key])
        with host.group.failing_together():
            for optimizer, saved in zip(host.optimizers, own["optimizers"], strict=True):
                optimizers.load(adapter, optimizer, saved, self._folder)
        if host.scaler is not None and own["scaler"]:
            host.scaler.load_state_dict(own["scaler"])
        for name, value in self._state.items():
            value.load_state_dict(self._user_values[name])
        host.step, host.resumed_from = self._index["global_step"], str(self._folder)
        has_plateaus = any(is_a(value, "ReduceLROnPlateau") for value in self._state.values())
        notice_new_rates(run, self._notes, moves_without_a_trace=has_plateaus, where="after `loop.load`")

    def _check_fit(self, adapter: Adapter) -> None:
        own, shapes = self._own, self._own["model"]["tensors"]["shapes"]
        tensors.check_fit(shapes, adapter.tensors, "lb.Loop", way_out="Use the model that it was saved for.")
        lacking = [name for name in adapter.tensors if name not in shapes]
        lacking += [key for key in with_extra_state(adapter.module) if key not in own["model"]["others"]]
        lacking += [f"`state[{name!r}]`" for name in self._state if name not in self._user_values]
        if lacking:
            raise CheckpointError(f"{self._folder} lacks {names.listed(lacking)}. Use the set-up that saved it.")
        held = [(type(each).__name__, optimizers.names_by_group(adapter, each)) for each in self._host.optimizers]
        if held != [(saved["kind"], saved["names"]) for saved in own["optimizers"]]:
            kinds = names.listed(saved["kind"] for saved in own["optimizers"])
            raise CheckpointError(
                f"{self._folder} was saved with {kinds}, and this loop's optimizers are of another kind, or hold or "
                "group the parameters otherwise. Build them as the run that saved it did."
            )

    def _load_callbacks(self, run: Run) -> None:
        run.loading_from = self._folder
        for feature in _callbacks(run):
            if (state := self._index["callbacks"].get(feature.state_key)) is not None:
                feature.load_state_dict(copy.deepcopy(state))


def _callbacks(run: Run) -> list[LightningHooks]:
    return [feature for feature in run.features if isinstance(feature, LightningHooks)]


def _model_tensors(adapter: Adapter) -> Average:
    """Each rank writes its share of what all of them hold. Buffers are rank 0's, as under a Trainer."""
    shards = adapter.tensors
    layouts = place(shards.values(), "sharded", adapter.group)
    parts = {}
    for name, shard in shards.items():
        values = shard.read().data
        parts[name] = Part(layouts[name], values if layouts[name] == shard.layout else layouts[name].cut(values))
    return Average(adapter.group, parts)
