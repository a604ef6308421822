"""Lets `ckpt_path` take a checkpoint that the strategy cannot load by itself. Any other is left to the strategy."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils._pytree import tree_iter, tree_map_only

from lightning_ballast import log
from lightning_ballast.checkpoint.portable import Move, Target
from lightning_ballast.checkpoint.readers import Opaque, SavedCheckpoint, read_checkpoint
from lightning_ballast.checkpoint.readers.deepspeed_folder import deepspeed_engine
from lightning_ballast.checkpoint.reading import check_whole
from lightning_ballast.core import Run
from lightning_ballast.errors import CheckpointError, NotResumableError
from lightning_ballast.locations import Location, Url, exists, locate
from lightning_ballast.loops.lightning import patches
from lightning_ballast.loops.lightning.adapters import engine_of
from lightning_ballast.loops.lightning.loads import check_same_step, intercepting_resumes, is_left_to_the_plugin

_LOSS_SCALERS = ("MixedPrecision", "FSDPPrecision")
_NOT_RESUMED = ("hyper_parameters", "datamodule_hyper_parameters", "hparams_type", "datamodule_hparams_type")


@contextmanager
def moving_between_engines(trainer: Trainer, run: Run, state_key: str) -> Iterator[None]:
    """Enter it in the `setup` hook. The state under `state_key` tells which engine has written a single file."""
    mover = _Mover(trainer, run, state_key)
    subscribers: patches.Subscribers = {
        patches.LOAD_WEIGHTS: mover.unless_moving,
        patches.RESTORE_OPTIMIZERS: mover.unless_moving,
        patches.RESTORE_TRAINING: mover.load,
        patches.DEEPSPEED_START: mover.note_groups,
    }
    with intercepting_resumes(trainer, mover.read), patches.subscribed(trainer, subscribers):
        yield


class _Mover:
    def __init__(self, trainer: Trainer, run: Run, state_key: str) -> None:
        self._trainer: Any = trainer
        self._run, self._state_key = run, state_key
        self._saved: SavedCheckpoint | None = None
        self._groups_before_deepspeed: list[tuple[dict[str, Any], list[Tensor]]] = []

    def note_groups(self, start: Callable[..., Any], model: Any, optimizer: Any, *rest: Any) -> Any:
        self._groups_before_deepspeed = [
            (group, list(group["params"])) for group in getattr(optimizer, "param_groups", ())
        ]
        return start(model, optimizer, *rest)

    def read(self, stock: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        group = self._run.host.group
        with group.failing_together():
            self._saved = self._open_if_foreign(locate(path))
        if self._saved is None:
            return stock(path, *args, **kwargs)
        check_same_step(group, path, self._saved.contents)
        log.info(f"Moving {path} to this run's engine, one tensor at a time.")
        contents = {key: value for key, value in self._saved.contents.items() if key != "optimizer_states"}
        # The file may be replaced while the run goes on, so the small tensors must not stay mapped from it.
        contents |= {key: tree_map_only(Tensor, Tensor.clone, contents[key]) for key in contents.keys() - {"callbacks"}}
        return contents | {"state_dict": {}, "optimizer_states": []}

    def unless_moving(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._saved is None:
            stock(*args, **kwargs)

    def load(self, restore_the_rest: Callable[[], None]) -> None:
        """Here the model is wrapped and the optimizers exist, on every engine."""
        if (saved := self._saved) is not None:
            run, adapter = self._run, self._run.adapter
            with adapter.group.failing_together():
                strict = self._trainer.lightning_module.strict_loading
                move = Move(saved, adapter, self._targets(), writer=self._writer(saved), strict=strict)
            run.moved_step_history = move.load()
            scalers = (saved.contents.get(key) for key in _LOSS_SCALERS)
            if run.host.trains and (scaler := next(filter(None, scalers), None) or saved.loss_scale()):
                adapter.set_loss_scale(scaler)
        restore_the_rest()
        self._saved = None

    def _open_if_foreign(self, path: Location) -> SavedCheckpoint | None:
        if isinstance(path, Url) and is_left_to_the_plugin(self._trainer, path):
            return None
        if not exists(path):  # Lightning says so.
            return None
        try:
            saved = read_checkpoint(path)
        except NotResumableError:
            return None
        if saved.kind == "Loop":
            raise CheckpointError(f"{path} was saved by a `Loop`. To start from its average, use `lb.load_averaged`.")
        if self._is_native(saved):
            return None
        check_whole(saved)
        saved.fetch([value for key, value in saved.contents.items() if key != "optimizer_states"])
        needed = [value for key, value in saved.contents.items() if key not in _NOT_RESUMED]
        if unknown := [each.origin for each in tree_iter(needed) if isinstance(each, Opaque)]:
            raise CheckpointError(
                f"{path} holds a {unknown[0]}, and a move to another engine runs no pickled code. Allow the class with "
                "`torch.serialization.add_safe_globals`."
            )
        return saved

    def _is_native(self, saved: SavedCheckpoint) -> bool:
        engine, strategy, trains = engine_of(self._trainer), self._trainer.strategy, self._run.host.trains
        if engine == "DeepSpeed":
            zero = strategy.config.get("zero_optimization", {})
            stage = zero.get("stage", 0)
            if saved.kind == "one file":
                return stage == 3 and strategy.load_full_weights
            return saved.written_by == deepspeed_engine(zero, self._trainer.world_size) and (trains or stage < 3)
        if saved.kind == "one file" and not (trains and saved.contents.get("optimizer_states")):
            return True
        return (
            self._writer(saved) or ("plain" if engine == "plain" and _counts_through_groups(saved) else "")
        ) == engine

    def _writer(self, saved: SavedCheckpoint) -> str:
        state = saved.contents.get("callbacks", {}).get(self._state_key, {}).get("resume") or {}
        return saved.written_by or state.get("engine", "")

    def _targets(self) -> list[Target]:
        if not self._run.host.trains:
            return []
        name_of = {id(parameter): name for name, parameter in self._run.adapter.parameters.items()}
        targets = []
        for optimizer in self._trainer.optimizers:
            groups = [(group, group["params"]) for group in optimizer.param_groups]
            if engine_of(self._trainer) == "DeepSpeed":
                # With an optimizer from its config, one group has all that trains.
                trained = [each for each in self._trainer.lightning_module.parameters() if each.requires_grad]
                groups = self._groups_before_deepspeed or [(groups[0][0], trained)]
            if any(id(parameter) not in name_of for _, held in groups for parameter in held):
                raise CheckpointError(
                    f"{type(optimizer).__name__} holds a parameter that is not in the model, so its state has no name "
                    "to move under. Register it on the model."
                )
            held_names = [[name_of[id(parameter)] for parameter in held] for _, held in groups]
            targets.append(Target(optimizer, [group for group, _ in groups], held_names))
        return targets


def _counts_through_groups(saved: SavedCheckpoint) -> bool:
    """Whether the parameters may be numbered as torch does it. A wrapper's own `state_dict` counts as that."""
    for optimizer in saved.contents["optimizer_states"]:
        keys = [key for group in optimizer.get("param_groups", ()) for key in group["params"]]
        if keys != list(range(len(keys))):
            return False
    return True
