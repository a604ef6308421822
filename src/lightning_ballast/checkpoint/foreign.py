"""Averages that other callbacks have stored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_ballast.checkpoint.average_state import AverageState
from lightning_ballast.checkpoint.state import check_fit
from lightning_ballast.shardwise.average import Average
from lightning_ballast.shardwise.swap import live_values, overwrite
from lightning_ballast.shardwise.transfer import Part
from lightning_ballast.strategy import Adapter, Layout


@dataclass(frozen=True)
class ForeignAverage:
    """The average that Lightning's `WeightAveraging`, or a callback with an `ema_state_dict`, has stored."""

    writer: str
    ready: bool
    updates: int | None
    average: Mapping[str, Any] | None
    """None if it is the checkpoint's `state_dict`,"""
    live: Mapping[str, Any] | None
    """and then the live weights are here."""

    @classmethod
    def find(cls, checkpoint: Mapping[str, Any]) -> "ForeignAverage | None":
        if "current_model_state" in checkpoint and "averaging_state" in checkpoint:
            updates = int(checkpoint["averaging_state"]["n_averaged"])
            return cls("Lightning's WeightAveraging", updates > 0, updates, None, checkpoint["current_model_state"])
        if "ema_state_dict" in checkpoint and "_ema_state_dict_ready" in checkpoint:
            ready = bool(checkpoint["_ema_state_dict_ready"] and checkpoint["ema_state_dict"])
            return cls("an `ema_state_dict`", ready, None, checkpoint["ema_state_dict"] or {}, None)
        return None

    def adopt(self, adapter: Adapter, wanted: Callable[[str], bool], step: int, start_step: int) -> AverageState:
        """Takes it over as Ballast's own, and puts the live weights into the model.

        Call it on all ranks, once the Trainer has loaded the checkpoint.
        """
        average = live_values(adapter, but=()) if self.average is None else self._whole(self.average, adapter)
        live = self.live and self._whole(self.live, adapter)
        state = AverageState(applied_steps=step)
        if self.ready:
            parts = {name: Part(p.layout, _widened(p.values)) for name, p in average.parts.items() if wanted(name)}
            state.averaged_steps = max(step - start_step, 1)
            state.average, state.num_updates = Average(adapter.group, parts), self.updates or state.averaged_steps
        if live:
            overwrite(adapter, live)
        return state

    def _whole(self, state_dict: Mapping[str, Any], adapter: Adapter) -> Average:
        shards, name_map = adapter.tensors, adapter.name_map
        found = {
            name_map.name_of(key): value
            for key, value in state_dict.items()
            if isinstance(value, Tensor) and value.layout == torch.strided and not key.endswith("_extra_state")
        }
        way_out = "Its keys must be those of the LightningModule's `state_dict`."
        check_fit({name: value.shape for name, value in found.items()}, shards, self.writer, way_out)
        group, present = adapter.group, (name for name in shards if name in found)
        return Average(group, {name: Part(Layout.whole(found[name].shape, group), found[name]) for name in present})


def _widened(values: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return values.to("cpu", torch.promote_types(values.dtype, torch.float32), copy=True)
