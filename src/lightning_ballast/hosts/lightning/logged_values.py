"""What `self.log` has added up in the running epoch, and the values that callbacks and schedulers monitor."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from numbers import Real
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from typing_extensions import override

from lightning_ballast.core import Batch
from lightning_ballast.devices import moved_to
from lightning_ballast.hosts.lightning import patches
from lightning_ballast.state import Tally

_SETTINGS = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "metric_attribute")
_SUMS = ("value", "cumulated_batch_size")
"""The second is for a mean alone. Lightning replaces these tensors and never writes to them, so none is copied."""
_STATE = (*_SUMS, "has_reset", "_computed", "_update_count")


class LoggedValues(Tally):
    """A Trainer's `LoggedSums` for a resume, and a part of the training state for a skipped step."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer
        self._loop: Any = trainer.fit_loop.epoch_loop
        self._restored: set[str] = set()
        self._skipped: dict[str, Tensor] = {}
        """What a skipped step has for the loggers, whose curves are to show it."""
        self._placeholders: dict[str, Tensor | None] = {}
        """For each name that only skipped steps have logged, what `callback_metrics` has under it."""

    @override
    def progress(self) -> int:
        return self._trainer.current_epoch

    @override
    def mark(self) -> tuple[dict[str, list[Any]], dict[str, Any]]:
        tables = {key: vars(item) for key, item in self._loop._results.items()}
        states = {key: [table.get(name) for name in _STATE] for key, table in tables.items()}
        return states, dict(self._trainer._logger_connector._callback_metrics)

    @override
    def rewind(self, mark: tuple[dict[str, list[Any]], dict[str, Any]]) -> None:
        (states, monitored), results, connector = mark, self._loop._results, self._trainer._logger_connector
        before, emptied = results.metrics(on_step=True), []
        for key, item in list(results.items()):
            if key not in states:
                emptied.append(results.pop(key).meta)
            elif item._update_count != (state := dict(zip(_STATE, states[key], strict=True)))["_update_count"]:
                vars(item).update({name: state[name] for name in vars(item).keys() & state}, _forward_cache=None)
                emptied += [item.meta] * item.has_reset
        after = results.metrics(on_step=True)
        self._skipped |= {name: value for name, value in before["log"].items() if name not in after["log"]}
        connector._progress_bar_metrics.update(before["pbar"])
        connector._logged_metrics.update(before["log"])
        # The user's hooks may count on a name, so one that has no earlier value keeps the skipped step's.
        for name in before["callback"].keys() - after["callback"].keys():
            connector._callback_metrics[name] = monitored.get(name, before["callback"][name])
            if name not in monitored:
                self._placeholders[name] = before["callback"][name]
        for name in {name for meta in emptied if meta.on_epoch for name in (meta.name, meta.forked_name(False))}:
            if name not in connector._callback_metrics:
                if self._loop._is_training_done:
                    connector._callback_metrics[name] = torch.tensor(math.nan)
                self._placeholders[name] = connector._callback_metrics.get(name)

    def send_skipped_values(self) -> None:
        """Gives the loggers what the batch has logged in a skipped step, if they are due."""
        if self._skipped:
            values, self._skipped = self._skipped, {}
            if self._trainer._logger_connector.should_update_logs:
                self._trainer._logger_connector.log_metrics(values)

    def lacks(self, name: str | None) -> bool:
        """Whether only skipped steps have logged this name."""
        return name in self._placeholders and self._trainer.callback_metrics.get(name) is self._placeholders[name]

    def is_bad_in_this_batch(self, name: str) -> bool:
        value = self._loop._results.metrics(on_step=True)["callback"].get(name)
        return value is not None and not value.isfinite().all()

    def about_to_be_reset(self, stage: str) -> set[int]:
        """The ids of the logged metric objects that Lightning resets once the hooks of this stage have run."""
        loop = {"validated": self._loop.val_loop, "epoch_ended": self._loop}.get(stage)
        return set() if loop is None else {id(item.value) for item in loop._results.values() if not item.is_tensor}

    def take(self, *, with_sums: bool) -> dict[str, Any]:
        """Returns this rank's values, in the form that a checkpoint holds."""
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

    def leaving_out_empty_batches(self, running: Callable[[], Batch | None]) -> AbstractContextManager[None]:
        """Keeps what a batch with no items logs from the epoch's means, which its NaN would spoil."""
        results = self._loop._results

        def log(stock: Callable[..., None], fx: str, name: str, *args: Any, **kwargs: Any) -> None:
            before = dict(vars(results[key])) if (key := f"{fx}.{name}") in results else {}
            stock(fx, name, *args, **kwargs)
            weight, item = (batch := running()) and batch.weight, results.get(key)
            is_a_mean = item is not None and item.is_tensor and item.meta.on_epoch and item.meta.is_mean_reduction
            if is_a_mean and weight and weight.is_empty:
                for state in _SUMS:
                    setattr(item, state, before.get(state, torch.zeros_like(getattr(item, state))))

        return patches.subscribed(self._trainer, {patches.LOGGED_VALUE: torch.compiler.disable(log)})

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
            now._update_count += earlier._update_count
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
    states = _SUMS[: 1 + meta.is_mean_reduction] if item.is_tensor else ()
    return {"settings": settings, "sync_dist": meta.sync.should, "values": {key: getattr(item, key) for key in states}}
