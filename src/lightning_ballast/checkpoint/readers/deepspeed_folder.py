"""A folder that DeepSpeed wrote. Its own reader unpickles with no restriction."""

import math
import zipfile
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_ballast.checkpoint.readers.pickles import load_file, readable
from lightning_ballast.checkpoint.readers.record import SavedCheckpoint, SavedOptimizer
from lightning_ballast.checkpoint.readers.zero_partitions import Partitions, stage_3, stages_1_and_2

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
        files = _Files(folder)
        state, module = files.state, files.state["module"]
        contents = {key: value for key, value in state.items() if key not in _ENGINE_KEYS}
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
        )


def deepspeed_engine(zero: dict[str, Any], ranks: int) -> str:
    """DeepSpeed can load a folder by itself if this is the same. It would not notice another order of parameters."""
    layout = [zero.get(key) or None for key in ("round_robin_gradients", "parameter_alignment", "sub_group_size")]
    return f"ZeRO-{zero.get('stage', 0)} on {ranks} ranks, laid out as {layout}"


class _Files:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.is_stage_3 = not (first := folder / "mp_rank_00_model_states.pt").exists()
        self._load: Callable[[int, str], Any] = cache(self._load_file)
        self.state = self._load(0, "model") if self.is_stage_3 else load_file(first)
        self._ranks = range(self.state["dp_world_size"])

    def check(self) -> None:
        with readable(self._folder.parent):
            for kind in ("model", "optim"):  # By stage, every rank writes such a file or none does.
                count, ranks = len(list(self._folder.glob(f"*zero_pp_rank_*_{kind}_states.pt"))), len(self._ranks)
                if 0 < count < ranks:
                    raise EOFError(f"the '{kind}_states' of {ranks - count} of {ranks} ranks are missing")

    def read(self, key: str) -> Any:
        if not self.is_stage_3:
            return self.state["module"][key]
        name = (self.state.get("shared_params") or {}).get(key, key)
        with readable(self._folder.parent):
            if any(name in group for group in self.state["param_shapes"] or ()):
                return self._partitions.master(name)
            if name not in (self.state.get("frozen_param_shapes") or ()):
                return self.state["module"][key]
            shape = self.state["frozen_param_shapes"][name]
            pieces: list[Tensor] = [self._load(rank, "model")["frozen_param_fragments"][name] for rank in self._ranks]
            return torch.cat(pieces)[: math.prod(shape)].view(shape)

    def optimizers(self) -> list[SavedOptimizer]:
        with readable(self._folder.parent):
            if (whole := self.state["optimizer"]) is None:
                return [self._partitions.optimizer()]
            if "fp32_groups" not in whole:
                return [SavedOptimizer.from_state_dict(whole)]
            masters = dict(enumerate(master.detach for group in whole["fp32_groups"] for master in group))
            return [SavedOptimizer.from_state_dict(whole["optimizer_state_dict"], masters=masters)]

    def loss_scale(self) -> dict[str, Any] | None:
        saved = self.state["optimizer"] or self._load(0, "optim")["optimizer_state_dict"]
        if not saved.get("dynamic_loss_scale"):
            return None
        scaler = saved.get("loss_scaler")
        return {
            "scale": float((saved if scaler is None else getattr(scaler, "state", None) or vars(scaler))["cur_scale"])
        }

    @cached_property
    def _partitions(self) -> Partitions:
        ranks = [self._load(rank, "optim")["optimizer_state_dict"] for rank in self._ranks]
        return (stage_3 if self.is_stage_3 else stages_1_and_2)(self.state["param_shapes"], ranks)

    def _load_file(self, rank: int, kind: str) -> Any:
        name = f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt"
        return load_file(next(self._folder.glob(f"*{name}"), self._folder / name))  # A 16-bit run adds a prefix.
