"""A folder that DeepSpeed wrote. Its own reader unpickles with no restriction."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import filter as matching
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from lightning_ballast.checkpoint.readers.archives import DamageError, open_archive
from lightning_ballast.checkpoint.readers.pickles import SavedFile, open_file, readable
from lightning_ballast.checkpoint.readers.saved import SavedCheckpoint, SavedOptimizer, small_entries
from lightning_ballast.locations import Location, entries
from lightning_ballast.strategy.optimizer_state import LazyTensor

# The model file has these beside Lightning's own entries.
_ENGINE_KEYS = frozenset(
    "module buffer_names optimizer param_shapes frozen_param_shapes frozen_param_fragments shared_params lr_scheduler "  # noqa: SIM905
    "data_sampler random_ltd sparse_tensor_module_names skipped_steps global_steps global_samples dp_world_size "
    "mp_world_size ds_config ds_version".split()
)
_ONLY_MODEL_FILE = "mp_rank_00_model_states.pt"
"""Below stage 3, one file has the whole model."""

_Shapes = list[dict[str, torch.Size]]
"""For each flat tensor, in its order. ZeRO-3 may split a parameter group into several."""


def read_deepspeed(path: Location) -> SavedCheckpoint:
    with readable(path):
        tag = (path / "latest").read_bytes().decode(errors="replace").strip()
        if (folder := next((each for each in entries(path) if each.name == tag), None)) is None:
            raise DamageError("its file 'latest' is damaged, or names a folder that is missing")
        files = _Files(folder)
        state, module = files.state, files.state["module"]
        contents = {key: value for key, value in state.items() if key not in _ENGINE_KEYS}
        # A resume needs the accumulation, to tell whether the loss was divided twice.
        accumulation = state["ds_config"].get("gradient_accumulation_steps", 1)
        contents["ds_config"] = {"gradient_accumulation_steps": accumulation}
        files.first.fetch(small_entries(contents))
        # Of a tied weight that `exclude_frozen_parameters` has dropped, stage 3 leaves an empty twin behind.
        first_names = (files.is_stage_3 and state.get("shared_params")) or {}
        keys = [key for key in module if first_names.get(key, key) in module]
        shapes = {name: shape for group in state["param_shapes"] or () for name, shape in group.items()}
        engine = deepspeed_engine(state["ds_config"].get("zero_optimization", {}), state["dp_world_size"])
        return SavedCheckpoint(
            path,
            "DeepSpeed",
            contents,
            keys,
            files.read,
            files.check,
            files.optimizers,
            engine,
            files.loss_scale,
            shapes,
            files.first.fetch,
            files.read_master,
        )


def deepspeed_engine(zero: dict[str, Any], ranks: int) -> str:
    """Describes a layout. DeepSpeed can load a folder of the same one, and would not notice another order."""
    layout = [zero.get(key) or None for key in ("round_robin_gradients", "parameter_alignment", "sub_group_size")]
    return f"ZeRO-{zero.get('stage', 0)} on {ranks} ranks, laid out as {layout}"


class _Files:
    """The files of one save, each opened when it is first needed."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._names = sorted(file.name for file in entries(folder))
        self.is_stage_3 = _ONLY_MODEL_FILE not in self._names
        self._open: Callable[[int, str], SavedFile] = cache(self._open_file)
        self.first = self._open(0, "model") if self.is_stage_3 else open_file(folder / _ONLY_MODEL_FILE)
        self.state = self.first.contents
        self._ranks = range(self.state["dp_world_size"])

    def check(self) -> None:
        with readable(self._folder.parent):
            for kind in ("model", "optim"):  # By stage, every rank writes such a file or none does.
                count, ranks = len(matching(self._names, f"*zero_pp_rank_*_{kind}_states.pt")), len(self._ranks)
                if 0 < count < ranks:
                    raise EOFError(f"the '{kind}_states' of {ranks - count} of {ranks} ranks are missing")
        for name in matching(self._names, "*.pt"):
            with readable(self._folder / name), (self._folder / name).open("rb") as file:
                open_archive(file)

    def read(self, key: str) -> Any:
        if not self.is_stage_3:
            return self.first.fetch(self.state["module"][key])
        name = (self.state.get("shared_params") or {}).get(key, key)
        with readable(self._folder.parent):
            if any(name in group for group in self.state["param_shapes"] or ()):
                return self._partitions.master(name)
            if name not in (self.state.get("frozen_param_shapes") or ()):
                return self.first.fetch(self.state["module"][key])
            shape, files = self.state["frozen_param_shapes"][name], [self._open(rank, "model") for rank in self._ranks]
            pieces: list[Tensor] = [file.fetch(file.contents["frozen_param_fragments"][name]) for file in files]
            return torch.cat(pieces)[: math.prod(shape)].view(shape)

    def read_master(self, key: str) -> Any:
        """Reads the fp32 master, unless the model's own value is not its rounding, and so was written to later."""
        value, name = self.read(key), (self.state.get("shared_params") or {}).get(key, key)
        is_partitioned = len(matching(self._names, "*zero_pp_rank_*_optim_states.pt")) == len(self._ranks)
        has_master = is_partitioned and any(name in group for group in self.state["param_shapes"] or ())
        if not has_master or value.dtype not in (torch.float16, torch.bfloat16):
            return value
        with readable(self._folder.parent):
            master = self._partitions.master(name)
        return master if torch.equal(master.to(value.dtype), value) else value

    def optimizers(self) -> list[SavedOptimizer]:
        with readable(self._folder.parent):
            if (whole := self.first.fetch(self.state["optimizer"])) is None:
                for file in (self._open(rank, "optim") for rank in self._ranks):
                    file.fetch(file.contents)
                return [self._partitions.optimizer()]
            if "fp32_groups" not in whole:
                return [SavedOptimizer.from_state_dict(whole)]
            masters = dict(enumerate(master.detach for group in whole["fp32_groups"] for master in group))
            return [SavedOptimizer.from_state_dict(whole["optimizer_state_dict"], masters=masters)]

    def loss_scale(self) -> dict[str, Any] | None:
        file = self.first if self.state["optimizer"] else self._open(0, "optim")
        saved = self.state["optimizer"] or file.contents["optimizer_state_dict"]
        if not saved.get("dynamic_loss_scale"):
            return None
        scaler = saved.get("loss_scaler")
        fields = saved if scaler is None else getattr(scaler, "state", None) or vars(scaler)
        return {"scale": float(file.fetch(fields["cur_scale"]))}

    @cached_property
    def _partitions(self) -> "_Partitions":
        """The partitions with their masters read. The moments are twice as large, and only `optimizers` needs them."""
        files = [self._open(rank, "optim") for rank in self._ranks]
        ranks = [file.contents["optimizer_state_dict"] for file in files]
        partitions = (_stage_3 if self.is_stage_3 else _stages_1_and_2)(self.state["param_shapes"], ranks)
        for file, masters in zip(files, partitions.masters, strict=True):
            file.fetch(masters)
        return partitions

    def _open_file(self, rank: int, kind: str) -> SavedFile:
        name = f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt"
        return open_file(self._folder / next(iter(matching(self._names, f"*{name}")), name))  # 16 bits add a prefix.


@dataclass(frozen=True)
class _Place:
    """Where one parameter lies in the flat partitions."""

    shape: torch.Size
    flat: int
    """Which of each rank's flat tensors holds it."""
    ranges: list[tuple[int, slice]]
    """Its pieces in order, each with its rank. The last may end in padding."""


@dataclass(frozen=True)
class _Partitions:
    """Finds each parameter, and its optimizer state, in the flat partitions that ZeRO's ranks have saved."""

    shapes: _Shapes
    places: dict[str, _Place]
    masters: list[list[Tensor]]
    """By rank, and then by flat tensor."""
    optimizers: list[dict[str, Any]]
    """Each rank's `state_dict` of the inner optimizer."""

    def master(self, name: str) -> Tensor:
        place = self.places[name]
        return _joined(place, [flats[place.flat] for flats in self.masters])

    def optimizer(self) -> SavedOptimizer:
        named = [
            {**group, "params": [name for flat in group["params"] for name in self.shapes[flat]]}
            for group in self.optimizers[0]["param_groups"]
            if group["params"]
        ]
        states = {name: state for name in self.places if (state := self._state(name))}
        masters = {name: partial(self.master, name) for name in self.places}
        return SavedOptimizer(named, states, dict(masters), shares_step_counts=True)

    def _state(self, name: str) -> dict[str, Any]:
        place = self.places[name]
        states = [optimizer["state"].get(place.flat, {}) for optimizer in self.optimizers]
        # A rank makes a field only once something in its own partition has stepped.
        own: dict[str, Any] = max((states[rank] for rank, _ in place.ranges), key=len, default={})
        size, found = self.masters[0][place.flat].numel(), {}
        for field, value in own.items():
            if not isinstance(value, Tensor):
                found[field] = value
            elif value.ndim == 1 and len(value) >= size:
                flats = [state.get(field, value) for state in states]
                found[field] = LazyTensor(tuple(place.shape), partial(_joined, place, flats))
            elif value.numel() == 1:
                found[field] = LazyTensor(tuple(value.shape), value.detach)
            else:
                raise ValueError(f"the optimizer's {field!r} is not shaped like its partition, so it has no owner")
        return found


def _stages_1_and_2(shapes: _Shapes, ranks: list[dict[str, Any]]) -> _Partitions:
    """A group's parameters lie end to end, and that is cut into one equal range for each rank."""
    masters, places = [rank["single_partition_of_fp32_groups"] for rank in ranks], {}
    for flat, group in enumerate(shapes):
        size = masters[0][flat].numel() + ranks[0]["group_paddings"][flat]
        gaps = (ranks[0].get("param_alignment_paddings") or [[0] * len(each) for each in shapes])[flat]
        start = 0
        for (name, shape), gap in zip(group.items(), gaps, strict=True):
            stop = start + math.prod(shape)
            holders = range(start // size, -(-stop // size))
            ranges = [(rank, slice(max(start - rank * size, 0), min(stop - rank * size, size))) for rank in holders]
            places[name], start = _Place(shape, flat, ranges), stop + gap
    return _Partitions(shapes, places, masters, [rank["base_optimizer_state"] for rank in ranks])


def _stage_3(shapes: _Shapes, ranks: list[dict[str, Any]]) -> _Partitions:
    """Each parameter is cut into equal, padded ranges. A rank's ranges lie end to end, in one or more flat tensors."""
    masters, places = [rank["fp32_flat_groups"] for rank in ranks], {}
    flat = start = 0
    for name, shape in (item for group in shapes for item in group.items()):
        share = -(-math.prod(shape) // len(ranks))
        while start + share > masters[0][flat].numel():
            flat, start = flat + 1, 0
        places[name] = _Place(shape, flat, [(rank, slice(start, start + share)) for rank in range(len(ranks))])
        start += share
    return _Partitions(shapes, places, masters, [rank["optimizer_state_dict"] for rank in ranks])


def _joined(place: _Place, flats: list[Tensor]) -> Tensor:
    pieces = [flats[rank].detach()[window] for rank, window in place.ranges]
    return torch.cat(pieces or [flats[0].new_empty(0)])[: math.prod(place.shape)].view(place.shape)
