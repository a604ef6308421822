"""A folder that DeepSpeed wrote. Its own reader unpickles with no restriction."""

import math
import zipfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_ballast.checkpoint.readers.pickles import load_file, readable
from lightning_ballast.checkpoint.readers.record import SavedCheckpoint

# The model file has these beside Lightning's own entries.
_ENGINE_KEYS = frozenset(
    "module buffer_names optimizer param_shapes frozen_param_shapes frozen_param_fragments shared_params lr_scheduler "  # noqa: SIM905
    "data_sampler random_ltd sparse_tensor_module_names skipped_steps global_steps global_samples dp_world_size "
    "mp_world_size ds_config ds_version".split()
)


def read_deepspeed(path: Path) -> SavedCheckpoint:
    with readable(path):
        folder = path / Path((path / "latest").read_text().strip()).name
        for file in sorted(folder.glob("*.pt")):
            with file.open("rb") as opened:  # Given a path, `is_zipfile` would hide a file that may not be read.
                if not zipfile.is_zipfile(opened):
                    raise EOFError(f"{file.name} is cut short")
        is_stage_3 = not (first := folder / "mp_rank_00_model_states.pt").exists()
        state = load_file(folder / "zero_pp_rank_0_mp_rank_00_model_states.pt" if is_stage_3 else first)
        contents, module = {key: value for key, value in state.items() if key not in _ENGINE_KEYS}, state["module"]
        read = _Stage3(folder, state).read if is_stage_3 else module.__getitem__
        # Of a tied weight that `exclude_frozen_parameters` has dropped, stage 3 leaves an empty twin behind.
        first_names = (is_stage_3 and state.get("shared_params")) or {}
        keys = [key for key in module if first_names.get(key, key) in module]
        check_files = partial(_check_files, folder, state["dp_world_size"])
        return SavedCheckpoint(path, "DeepSpeed", contents, keys, read, check_files)


def _check_files(folder: Path, ranks: int) -> None:
    with readable(folder.parent):
        for kind in ("model", "optim"):  # by stage, every rank writes such a file or none does
            if 0 < (count := len(list(folder.glob(f"*zero_pp_rank_*_{kind}_states.pt")))) < ranks:
                raise EOFError(f"the '{kind}_states' of {ranks - count} of {ranks} ranks are missing")


class _Stage3:
    """A parameter is cut into equal, padded ranges. Trained ones lie end to end in each rank's optimizer file."""

    def __init__(self, folder: Path, state: dict[str, Any]) -> None:
        self._folder, self._state = folder, state
        self._ranks = range(state["dp_world_size"])
        self._load = cache(self._load_file)
        self._trained: dict[str, tuple[torch.Size, int]] = {}
        offset = 0
        for group in state["param_shapes"] or ():
            for name, shape in group.items():
                self._trained[name] = shape, offset
                offset += self._share(shape)

    def read(self, key: str) -> Any:
        name = (self._state.get("shared_params") or {}).get(key, key)
        with readable(self._folder.parent):
            if name in self._trained:
                shape, offset = self._trained[name]
                pieces = [self._master(rank, offset, self._share(shape)) for rank in self._ranks]
            elif name in (self._state.get("frozen_param_shapes") or ()):
                shape = self._state["frozen_param_shapes"][name]
                pieces = [self._load(rank, "model")["frozen_param_fragments"][name] for rank in self._ranks]
            else:
                return self._state["module"][key]
            return torch.cat(pieces)[: math.prod(shape)].view(shape)

    def _share(self, shape: torch.Size) -> int:
        return -(-math.prod(shape) // len(self._ranks))

    def _master(self, rank: int, offset: int, size: int) -> Tensor:
        for flat in self._load(rank, "optim")["optimizer_state_dict"]["fp32_flat_groups"]:
            if offset < flat.numel():
                return flat.detach()[offset : offset + size]
            offset -= flat.numel()
        raise ValueError(f"the masters of rank {rank} are incomplete")

    def _load_file(self, rank: int, kind: str) -> Any:
        name = f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt"
        return load_file(next(self._folder.glob(f"*{name}"), self._folder / name))  # a 16-bit run adds a prefix
