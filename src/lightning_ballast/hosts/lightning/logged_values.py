"""What `self.log` has added up in the running epoch, and the values that callbacks and schedulers monitor."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from numbers import Real
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ballast.devices import moved_to
from lightning_ballast.hosts.lightning import patches

_SETTINGS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "metric_attribute")


class LoggedValues:
    """A Trainer's `LoggedSums`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._loop: Any = trainer.fit_loop.epoch_loop
        self._restored: set[str] = set()

    def about_to_be_reset(self, stage: str) -> set[int]:
        """The ids of the logged metric objects that Lightning resets once the hooks of this stage have run."""
        loop = {"validated": self._loop.val_loop, "epoch_ended": self._loop}.get(stage)
        return set() if loop is None else {id(item.value) for item in loop._results.values() if not item.is_tensor}

    def take(self, *, with_sums: bool) -> dict[str, Any]:
        """Returns this rank's values. Lightning replaces these tensors and never writes to them, so it copies none."""
        items = self._loop._results.values() if with_sums else ()
        running = [item for item in items if item.meta.on_epoch and not item.has_reset and item.meta.sync.group is None]
        return {
            "sums": [_described(each) for each in running],
            "monitored": {
                name: value if isinstance(value, Tensor) else float(value)
                for name, value in self._trainer._logger_connector._callback_metrics.items()
                if isinstance(value, Tensor | Real)
            },
        }

    def restore(self, saved_ranks: list[dict[str, Any]], *, is_own: bool, shares: int = 1) -> None:
        """Takes this rank's own values, or its share of those of all ranks if their number has changed."""
        trainer, device = self._trainer, self._trainer.strategy.root_device
        for name, value in saved_ranks[0]["monitored"].items():
            monitored = moved_to(device, value) if isinstance(value, Tensor) else value
            trainer._logger_connector._callback_metrics[name] = monitored
        results = self._loop._results
        if saved_ranks[0]["sums"]:  # Lightning would take the next batch for an epoch's first, and clear the sums.
            trainer._logger_connector._first_loop_iter = False
        for saved in saved_ranks[0]["sums"]:
            settings, attribute = saved["settings"], saved["settings"]["metric_attribute"]
            value = (
                torch.zeros(()).to(device) if attribute is None else trainer.lightning_module.get_submodule(attribute)
            )
            syncs = saved["sync_dist"] and trainer._accelerator_connector.is_distributed
            results.log(value=value, batch_size=1, sync_dist=syncs, sync_dist_fn=trainer.strategy.reduce, **settings)
            item = results[key := f"{settings['fx']}.{settings['name']}"]
            item._forward_cache = None
            self._restored.add(key)
            alike = [each for rank in saved_ranks for each in rank["sums"] if each["settings"] == settings]
            for state in saved["values"]:
                values = torch.stack([each["values"][state] for each in alike])
                own = values[0] if is_own else _share(values, settings["reduce_fx"], shares)
                setattr(item, state, moved_to(device, own))

    def adopting_new_settings(self) -> AbstractContextManager[None]:
        """Gives a restored sum the settings with which it is next logged.

        Lightning refuses a key that is logged with two settings, and `sync_dist` is off in one process.
        """
        results = self._loop._results

        def log(stock: Callable[..., None], fx: str, name: str, *args: Any, **kwargs: Any) -> None:
            if (key := f"{fx}.{name}") not in self._restored:
                stock(fx, name, *args, **kwargs)
                return
            self._restored.remove(key)
            earlier = results.pop(key)
            stock(fx, name, *args, **kwargs)
            now = results[key]
            if (
                now.is_tensor
                and earlier.is_tensor
                and now.meta.on_epoch
                and now.meta.reduce_fx is earlier.meta.reduce_fx
            ):
                is_extreme = now.meta.is_max_reduction or now.meta.is_min_reduction
                now.value = (now.meta.reduce_fx if is_extreme else torch.add)(earlier.value, now.value)
                if now.meta.is_mean_reduction:
                    now.cumulated_batch_size = earlier.cumulated_batch_size + now.cumulated_batch_size

        return patches.subscribed(self._trainer, {patches.LOGGED_VALUE: log})


def _share(values: Tensor, reduction: str, shares: int) -> Tensor:
    return getattr(values, reduction)() if reduction in ("max", "min") else values.sum() / shares


def _described(item: Any) -> dict[str, Any]:
    meta = item.meta
    settings = {name: getattr(meta, name) for name in _SETTINGS}
    settings |= {"reduce_fx": meta.reduce_fx.__name__, "rank_zero_only": meta.sync.rank_zero_only}
    states = ["value", "cumulated_batch_size"][: 1 + meta.is_mean_reduction] if item.is_tensor else []
    return {"settings": settings, "sync_dist": meta.sync.should, "values": {key: getattr(item, key) for key in states}}
