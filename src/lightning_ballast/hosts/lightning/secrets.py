"""Keeps the secrets of URLs out of what Lightning itself stores and says."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lightning.pytorch import Trainer
from torch.utils._pytree import tree_any, tree_map_only

from lightning_ballast.core import Feature
from lightning_ballast.hosts.lightning import patches
from lightning_ballast.locations import Url
from lightning_ballast.redaction import is_redacted, redacted, with_secrets_of

_PACKAGES = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_PATHS = ("dirpath", "best_model_path", "kth_best_model_path", "last_model_path")


def redact_checkpoint(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Hides the secrets in a checkpoint that is about to be saved. The objects that it refers to stay as they are."""
    for saver, state in _saver_states(trainer, checkpoint):
        checkpoint["callbacks"][saver.state_key] = _redacted_paths(state)
    for key in checkpoint.keys() & _HYPERPARAMETERS:
        values = checkpoint[key]
        if type(values) is dict:  # Another container, such as OmegaConf's, holds no callback.
            checkpoint[key] = {name: _with_redacted_callbacks(value) for name, value in values.items()}


@contextmanager
def keeping_secrets(trainer: Any) -> Iterator[None]:
    """Hides the secrets in Lightning's messages and warnings, and gives a resumed saver its own back."""
    connector = trainer._checkpoint_connector

    def resume(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        checkpoint = connector._loaded_checkpoint
        for saver, state in _saver_states(trainer, checkpoint):
            checkpoint["callbacks"][saver.state_key] = _usable_paths(state, str(saver.dirpath))

    def show(stock: Callable[..., None], message: Any, *args: Any, **kwargs: Any) -> None:
        stock(redacted(str(message)) if _has_secrets(message) else message, *args, **kwargs)

    def redact(record: logging.LogRecord) -> bool:
        if _has_secrets(record.msg):
            record.msg = redacted(str(record.msg))
        return True

    subscribers: patches.Subscribers = {patches.RESUME: resume}
    folders = [trainer.default_root_dir, *(getattr(saver, "dirpath", "") for saver in trainer.checkpoint_callbacks)]
    if any(map(_has_secrets, folders)):
        subscribers[patches.WARNING] = show
    with patches.subscribed(trainer, subscribers), ExitStack() as afterwards:
        for logger in (logging.getLogger(f"{package}.utilities.rank_zero") for package in _PACKAGES):
            logger.addFilter(redact)
            afterwards.callback(logger.removeFilter, redact)
        yield


def _has_secrets(value: object) -> bool:
    return redacted(str(value)) != str(value)


def _saver_states(trainer: Trainer, checkpoint: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    """The states in which a `ModelCheckpoint` has a URL, each with its saver."""
    states = [(saver, checkpoint.get("callbacks", {}).get(saver.state_key)) for saver in trainer.checkpoint_callbacks]
    return [
        (saver, state)
        for saver, state in states
        if isinstance(state, dict) and "best_k_models" in state and any("://" in str(state.get(key)) for key in _PATHS)
    ]


def _redacted_paths(state: dict[str, Any]) -> dict[str, Any]:
    def change(path: str) -> str:
        # Lightning appends a file's name to the query string, and that name has to stay.
        folder = state["dirpath"] if path.startswith(str(state["dirpath"])) else path.rpartition("/")[0]
        return redacted(folder) + path.removeprefix(folder)

    return _with_paths(state, change)


def _usable_paths(state: dict[str, Any], dirpath: str) -> dict[str, Any]:
    """Puts the secrets back. The saver removes the files that it knows, so it forgets those that it cannot reach."""

    def change(path: str) -> str:
        return "" if is_redacted(usable := with_secrets_of(dirpath, path)) else usable

    return _with_paths(_redacted_paths(state), change)


def _with_paths(state: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    paths = {key: change(state[key]) for key in _PATHS if isinstance(state.get(key), str)}
    return state | paths | {"best_k_models": {change(path): score for path, score in state["best_k_models"].items()}}


def _secret_urls(callback: Feature) -> dict[str, Url]:
    return {name: value for name, value in vars(callback).items() if isinstance(value, Url) and _has_secrets(value)}


def _with_redacted_callbacks(hyperparameter: Any) -> Any:
    with suppress(RecursionError):  # A value that contains itself can be pickled, but not walked.
        if tree_any(lambda value: isinstance(value, Feature) and bool(_secret_urls(value)), hyperparameter):
            return tree_map_only(Feature, _redacted_callback, hyperparameter)
    return hyperparameter


def _redacted_callback(callback: Feature) -> Feature:
    twin = copy.copy(callback)
    vars(twin).update({name: Url(redacted(url.text)) for name, url in _secret_urls(callback).items()})
    return twin
