"""Every change that Ballast makes to Lightning, and every private name that it reads there.

A `Patch` is a method that the host runs code around, where Lightning has no hook. It is wrapped once, on the object
and not its class, and only while something subscribes. The check at the start of a run, the manual's table and the
tests for leftovers all come from these rows.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from lightning_ballast.classes import is_a
from lightning_ballast.core import Event
from lightning_ballast.hosts.lightning.packages import lightning_of, package_of
from lightning_ballast.patching import Around, all_intercepted, patch_for_good
from lightning_ballast.strategy.optimizers import with_wrapped
from lightning_ballast.strategy.versions import check_release, is_before, require


@dataclass(frozen=True)
class Patch:
    """A method of Lightning's that the host runs code around."""

    owner: str
    """A key of `OWNERS`."""
    method: str
    gap: str
    """What Lightning lacks or gets wrong."""
    needs: Sequence[str] = ()
    """The owner's private names that the subscribers use."""
    event: Event | None = None
    """What features know it as. Without one, they reach it through a capability or a method that they override."""
    closed_in: str | None = None
    """The release of Lightning from which it is not applied."""
    lasts: bool = False
    """Whether it stays after the run, for a later `save_checkpoint`."""
    is_optional: bool = False
    """Whether an owner may lack the method."""
    issues: tuple[int, ...] = ()
    """The reports of the gap, by their numbers at github.com/Lightning-AI/pytorch-lightning/issues."""

    def owners(self, trainer: Any, only: object = None) -> list[Any]:
        if self.closed_in is not None and not is_before(package_of(trainer), self.closed_in):
            return []
        owners = OWNERS[self.owner](trainer) if only is None else [only]
        return [each for each in owners if not self.is_optional or hasattr(type(each), self.method)]


@dataclass(frozen=True)
class Write:
    """Attributes that the host sets."""

    owner: str
    names: Sequence[str]
    reason: str


Subscribers = dict[Patch, Around]


def _strategy(kind: str) -> Callable[[Any], list[Any]]:
    return lambda trainer: [trainer.strategy] if is_a(trainer.strategy, kind) else []


def _callbacks(*kinds: str) -> Callable[[Any], list[Any]]:
    return lambda trainer: [each for each in trainer.callbacks if is_a(each, *kinds)]


def _loggers(kind: str) -> Callable[[Any], list[Any]]:
    return lambda trainer: [each for each in trainer.loggers if is_a(each, kind)]


def _evaluation_loop(trainer: Any) -> list[Any]:
    loops = {"fit": trainer.fit_loop.epoch_loop.val_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
    return [loop for stage, loop in loops.items() if trainer.state.fn == stage]


def _optimization(trainer: Any) -> list[Any]:
    loop, is_automatic = trainer.fit_loop.epoch_loop, trainer.lightning_module.automatic_optimization
    return [loop.automatic_optimization if is_automatic else loop.manual_optimization]


def _optimizers(trainer: Any) -> list[Any]:
    members = [member for optimizer in trainer.strategy.optimizers for member in with_wrapped(optimizer)]
    return [*members, *trainer.strategy._lightning_optimizers]


def _combined_loader(trainer: Any) -> list[Any]:
    """A `CombinedLoader` for the check, since the run's own is made later."""
    loader = lightning_of(trainer).utilities.CombinedLoader([range(1)], "max_size_cycle")
    iter(loader)
    return [loader]


def _wrapped_plugin(trainer: Any) -> list[Any]:
    inner = getattr(trainer.strategy.checkpoint_io, "checkpoint_io", None)
    return [] if inner is None else [inner]


def _made_later(_: Any) -> list[Any]:
    return []


OWNERS: dict[str, Callable[[Any], Sequence[Any]]] = {
    "Trainer": lambda trainer: [trainer],
    "Trainer that has its data": _made_later,
    "LightningModule": lambda trainer: [trainer.lightning_module],
    "fit loop": lambda trainer: [trainer.fit_loop],
    "epoch loop": lambda trainer: [trainer.fit_loop.epoch_loop],
    "optimization loop": _optimization,
    "evaluation loop": _evaluation_loop,
    "prediction loop": lambda trainer: [trainer.predict_loop],
    "accelerator connector": lambda trainer: [trainer._accelerator_connector],
    "checkpoint connector": lambda trainer: [trainer._checkpoint_connector],
    "data connector": lambda trainer: [trainer._data_connector],
    "logger connector": lambda trainer: [trainer._logger_connector],
    "signal connector": lambda trainer: [trainer._signal_connector],
    "results of self.log": lambda trainer: [trainer.fit_loop.epoch_loop._results],
    "logged value": _made_later,
    "data fetcher": _made_later,
    "CombinedLoader": _combined_loader,
    "iterator of a CombinedLoader": lambda trainer: [_combined_loader(trainer)[0]._iterator],
    "precision plugin": lambda trainer: [trainer.precision_plugin],
    "CheckpointIO": lambda trainer: [trainer.strategy.checkpoint_io],
    "AsyncCheckpointIO": lambda trainer: (
        [io] if is_a(io := trainer.strategy.checkpoint_io, "AsyncCheckpointIO") else []
    ),
    "CheckpointIO inside another": _wrapped_plugin,
    "strategy": lambda trainer: [trainer.strategy],
    "DDPStrategy": _strategy("DDPStrategy"),
    "DeepSpeedStrategy": _strategy("DeepSpeedStrategy"),
    "FSDPStrategy": _strategy("FSDPStrategy"),
    "ModelParallelStrategy": _strategy("ModelParallelStrategy"),
    "launcher's observer": _made_later,
    "DeepSpeed's engine": _made_later,
    "optimizer": _optimizers,
    "LightningOptimizer": lambda trainer: trainer.strategy._lightning_optimizers,
    "scheduler": lambda trainer: [config.scheduler for config in trainer.lr_scheduler_configs],
    "ReduceLROnPlateau": _made_later,
    "ModelCheckpoint": lambda trainer: trainer.checkpoint_callbacks,
    "stock ModelCheckpoint": _callbacks("ModelCheckpoint"),
    "callback": lambda trainer: trainer.callbacks,
    "EarlyStopping": _callbacks("EarlyStopping"),
    "LearningRateFinder": _callbacks("LearningRateFinder"),
    "Tuner's finder": _callbacks("LearningRateFinder", "BatchSizeFinder"),
    "user's last callback": _made_later,
    "CSVLogger": _loggers("CSVLogger"),
    "TensorBoardLogger": _loggers("TensorBoardLogger"),
    "writer of a CSVLogger": _made_later,
    "warnings": lambda _: [warnings],
    "Lightning's loggers of messages": _made_later,
}
"""The objects of each kind that a Trainer has. If it has none, a subscription does nothing."""

# A training step
CAST = Patch("precision plugin", "convert_input", "No hook comes before a batch is cast.", event=Event.CAST)
TRANSFER = Patch(
    "strategy", "batch_to_device", "A hook cannot replace a batch, and the Tuner calls none.", event=Event.TRANSFER
)
OPTIMIZATION = Patch("optimization loop", "run", "No hook comes after `training_step` and before all other callbacks.")
TRAINING_STEP = Patch("strategy", "training_step", "No hook is given its arguments.", event=Event.TRAINING_STEP)
BACKWARD = Patch(
    "strategy", "backward", "No hook comes around a backward, and a rerun needs its own.", event=Event.BACKWARD
)
OPTIMIZER_STEP = Patch("strategy", "optimizer_step", "No hook comes between the optimizer's step and the schedulers.")
BEFORE_UPDATE = Patch("precision plugin", "_after_closure", "No hook marks the moment from which the weights change.")
LOG = Patch("LightningModule", "log", "A step that is run again must log nothing.")
SCHEDULER_STEP = Patch("scheduler", "step", "A step that is run again must move no scheduler.", is_optional=True)

# Monitors
_NO_VALUE = "It has no value to go by while all steps so far were skipped."
EARLY_STOP = Patch(
    "EarlyStopping", "_run_early_stopping_check", f"{_NO_VALUE} A checkpoint does not record that the run has ended."
)
RANKING = Patch("ModelCheckpoint", "_save_topk_checkpoint", _NO_VALUE, is_optional=True)
SCHEDULERS = Patch("epoch loop", "_update_learning_rates", _NO_VALUE, needs=("_is_training_done",))

# The course of `fit`
STAGE = Patch("Trainer", "_run_stage", "A `fit` with nothing left to do calls no hook at the end of training.")
FIT = Patch(
    "fit loop",
    "run",
    "A resume guesses what was left to do, and drops a validation or a scheduler that was due.",
    needs=("_data_fetcher",),
    issues=(19549, 19617),
)
EPOCH_START_HOOKS = Patch(
    "fit loop", "on_advance_start", "A resumed epoch calls its start hooks again, and they must not move the schedules."
)
EPOCH_START = Patch("epoch loop", "on_run_start", "No hook comes where the loaders are opened.")
BATCH = Patch(
    "epoch loop",
    "advance",
    "No hook comes around a batch. Before 2.5, a resume after an epoch's last batch trains one more.",
    needs=("_num_ready_batches_reached", "_should_check_val_fx"),
)
VALIDATION_DUE = Patch(
    "epoch loop",
    "_should_check_val_fx",
    "It counts micro-batches, whose number depends on how a global batch is split.",
    needs=("_accumulated_batches_reached",),
)
BEFORE_FETCH = Patch("epoch loop", "_on_before_fetch", "No hook marks the start of a batch's fetch.")
AFTER_FETCH = Patch("epoch loop", "_on_after_fetch", "No hook marks the end of a batch's fetch.")
AFTER_BATCH = Patch("epoch loop", "on_advance_end", "No hook comes after a batch's validation and its schedulers.")
EPOCH_END = Patch("fit loop", "on_advance_end", "No hook comes around all that happens between two epochs.")
EPOCH_SCHEDULERS = Patch(
    "epoch loop", "update_lr_schedulers", "A resumed epoch steps its schedulers twice.", closed_in="2.5"
)
TRAINING_END = Patch("fit loop", "on_run_end", "No hook comes before all of `on_train_end`.")
SAVER_AT_BATCH_END = Patch(
    "ModelCheckpoint", "on_train_batch_end", "It saves before the module's hook, whose work a resume would lose."
)
AFTER_BATCH_HOOKS = Patch("logger connector", "on_batch_end", "No hook follows the module's `on_train_batch_end`.")
SAVER_AT_EPOCH_END = Patch("ModelCheckpoint", "on_train_epoch_end", "Nothing tells that all other hooks have run.")
SAVER_AT_TRAINING_END = Patch("ModelCheckpoint", "on_train_end", "It is the last chance for a save that has waited.")
VALIDATION_END_HOOK = Patch("callback", "on_validation_end", "An error in one keeps the savers from seeing the score.")
LOGGED_VALUE = Patch("results of self.log", "log", "The running sums of `self.log` are not saved.")

# Data
TRAINING_DATA = Patch(
    "fit loop",
    "setup_data",
    "No hook can replace a training loader.",
    needs=("_combined_loader", "_should_reload_train_dl"),
)
LOADER = Patch("data connector", "_prepare_dataloader", "No hook is shown a loader before Lightning rebuilds it.")
RATE_SEARCH = Patch(
    "LearningRateFinder",
    "lr_find",
    "The run goes on with the iterator that the search has begun.",
    closed_in="2.5.3",
    issues=(19575,),
)

# Evaluation
EVALUATION = Patch("evaluation loop", "run", "A rank with no batches calls no hook, while the others wait for it.")
EVALUATION_DATA = Patch("evaluation loop", "setup_data", "Nothing tells that a rank has no batches.")
EVALUATION_RESET = Patch("evaluation loop", "reset", "No hook can give all ranks the same number of batches.")
EVALUATION_START_HOOKS = Patch("evaluation loop", "_on_evaluation_start", "No hook comes before all start hooks.")
EVALUATION_BATCH = Patch("evaluation loop", "_evaluation_step", "No hook comes around a batch.")
LOADER_END = Patch(
    "evaluation loop", "_store_dataloader_outputs", "It reduces metrics while another rank may have batches left."
)
EVALUATION_END = Patch("evaluation loop", "on_run_end", "It reduces metrics too, and no hook comes before it.")
EVALUATION_END_HOOKS = Patch("evaluation loop", "_on_evaluation_end", "No hook comes around all end hooks.")
PREDICTION_RESET = Patch("prediction loop", "reset", "No hook can give all ranks the same number of batches.")
PREDICTION_BATCH = Patch(
    "prediction loop",
    "_predict_step",
    "No hook can keep a batch from the results.",
    needs=("_combined_loader", "_build_kwargs", "_build_step_args_from_hook_kwargs"),
)
PREDICTION_START_HOOKS = Patch("prediction loop", "_on_predict_start", "No hook comes before all start hooks.")
PREDICTION_END_HOOKS = Patch("prediction loop", "_on_predict_end", "No hook comes around all end hooks.")
LAST_END_HOOKS = {
    stage: Patch("user's last callback", f"on_{stage}_end", "No hook comes between the user's hooks and the savers.")
    for stage in ("validation", "test", "predict")
}
OPTIMIZER_MODES = [
    Patch(
        "optimizer",
        mode,
        "A schedule-free optimizer moves the weights in it, and its state belongs to the live ones. It stays while "
        "the module holds an average.",
        lasts=True,
        is_optional=True,
    )
    for mode in ("eval", "train")
]

# Logs
_NO_ROWS = "A checkpoint does not know what has been logged, so a restart loses rows or repeats them."
CSV_ROW = Patch("writer of a CSVLogger", "log_metrics", _NO_ROWS)
TENSORBOARD_ROW = Patch("TensorBoardLogger", "log_metrics", _NO_ROWS)

# Signals
SIGTERM = Patch(
    "signal connector", "_sigterm_notifier_fn", "The handler acts wherever each rank happens to be.", issues=(20806,)
)
REQUEUE_SIGNAL = Patch(
    "signal connector", "_slurm_sigusr_handler_fn", "The handler saves in the middle of a step.", issues=(21406,)
)
SIGTERM_BROADCAST = Patch(
    "epoch loop",
    "_broadcast_sigterm_tensor",
    "It asks rank 0 alone, and the step's all-reduce replaces it.",
    is_optional=True,
)

# Saving
SAVE = Patch(
    "Trainer",
    "save_checkpoint",
    "No hook comes before the weights are read, or after they are written.",
    event=Event.SAVE,
    lasts=True,
)
DUMP = Patch("checkpoint connector", "dump_checkpoint", "Nothing tells a callback of a weights-only save.")
WRITE = Patch(
    "strategy",
    "save_checkpoint",
    "No hook is told the path, and some strategies make a local path of a URL.",
    issues=(20406, 21779),
)
READ_WEIGHTS = Patch(
    "strategy",
    "lightning_module_state_dict",
    "A sharded one gathers or copies what a background save would copy again.",
)
READ_MOMENTS = Patch("strategy", "optimizer_state", "The same holds for the optimizer's state.")
UPLOAD = Patch(
    "CheckpointIO",
    "save_checkpoint",
    "It writes through TMPDIR, and ignores a `PermissionError`. Before 2.5.4, `AsyncCheckpointIO` writes the live "
    "tensors.",
    issues=(21800, 20953),
)
INNER_WRITE = Patch(
    "CheckpointIO inside another", "save_checkpoint", "The same, in the thread of `AsyncCheckpointIO`.", lasts=True
)
SAVE_TOP_K, SAVE_LAST = (
    Patch("stock ModelCheckpoint", method, "It cannot be told to wait.", needs=("_monitor_candidates",))
    for method in ("_save_topk_checkpoint", "_save_last_checkpoint")
)
BROADCAST = Patch("strategy", "broadcast", "It hands rank 0's temporary path to ranks on other nodes.")
REMOVE = Patch(
    "strategy",
    "remove_checkpoint",
    "It expands glob characters, can leave half a folder, and does not wait until the next checkpoint is written.",
)
WARNING = Patch("warnings", "showwarning", "`ModelCheckpoint` warns with the secrets of its URL.")

# Loading
RESTORE_START = Patch(
    "checkpoint connector",
    "_restore_modules_and_callbacks",
    "No hook can choose `ckpt_path`.",
    needs=("_hpc_resume_path", "_user_managed"),
)
FINDER = Patch(
    "Tuner's finder",
    "on_fit_start",
    "It ends with a load of its own, which drops the step and the optimizers of `ckpt_path`.",
    needs=("_early_exit",),
)
RESUME = Patch(
    "checkpoint connector",
    "resume_start",
    "No hook comes before a checkpoint is read.",
    needs=("_loaded_checkpoint",),
)
READ = Patch(
    "strategy",
    "load_checkpoint",
    "A strategy loads only its own local checkpoints, and checks nothing.",
    issues=(21779,),
)
RESTORE_FOR_EVALUATION = Patch(
    "checkpoint connector",
    "_restore_modules_and_callbacks",
    "Only `fit` restores callbacks.",
    closed_in="2.5",
    issues=(5542,),
)
RESTORE_MODEL = Patch("checkpoint connector", "restore_model", "Nothing tells what the module's hook has changed.")
LOAD_WEIGHTS = Patch("strategy", "load_model_state_dict", "It cannot load another engine's weights.")
RESTORE_CALLBACKS = Patch("checkpoint connector", "restore_callbacks", "Nothing tells what their hooks have changed.")
RESTORE_TRAINING = Patch("checkpoint connector", "restore_training_state", "No hook follows the optimizers' load.")
RESTORE_OPTIMIZERS = Patch("checkpoint connector", "restore_optimizers", "It cannot load another engine's moments.")
RESTORE_LOOPS = Patch(
    "checkpoint connector",
    "restore_loops",
    "A resume runs the saved batch's index again.",
    closed_in="2.5",
    issues=(18060, 19815),
)

# Engines
STRATEGY_SETUP = Patch("strategy", "setup", "No hook comes just after the optimizers are made.")
DDP_START = Patch("DDPStrategy", "_setup_model", "No hook comes between `configure_model` and the wrapping.")
DEEPSPEED_START = Patch("DeepSpeedStrategy", "_setup_model_and_optimizer", "No hook comes around the engine's start.")
ACCUMULATION = Patch(
    "epoch loop",
    "_should_accumulate",
    "Under DeepSpeed, an epoch's short last step is not taken.",
    needs=("_accumulated_batches_reached",),
)
ENGINE_BACKWARD = Patch(
    "precision plugin", "backward", "No hook can weight a loss, and Lightning and DeepSpeed both divide it."
)
ZERO_GRAD = Patch("LightningOptimizer", "zero_grad", "It leaves ZeRO's running sums in place.")
FSDP_MOMENTS = Patch(
    "FSDPStrategy", "optimizer_state", "FSDP1 refuses to save a parameter that never trained once it thaws.", lasts=True
)
ENGINE_LOAD = Patch("DeepSpeed's engine", "load_module_state_dict", "It goes by what is frozen at the moment.")
ENGINE_SAVES = [
    Patch("DeepSpeed's engine", method, "It goes by what is frozen at the moment.", lasts=True)
    for method in ("module_state_dict", "_get_zero_frozen_param_attributes")
]

_ONE_LOG = "A restarted run goes on in the folder of its log. They stay so after the run."
WRITES = [
    Write("Trainer", ("callbacks",), "The parts of a `Protection` are in the list for the length of a run."),
    Write("evaluation loop", ("_seen_batches_per_dataloader",), "A restart would log validation batches from 0 again."),
    Write("CSVLogger", ("_root_dir", "_save_dir", "_name", "_version"), _ONE_LOG),
    Write("writer of a CSVLogger", ("log_dir", "metrics_file_path", "metrics", "metrics_keys"), _ONE_LOG),
    Write("TensorBoardLogger", ("_root_dir", "_name", "_version", "_experiment", "_kwargs"), _ONE_LOG),
    Write("Trainer", ("callbacks",), "Savers that rank by a metric go first, so a periodic one knows of their choice."),
    Write("Trainer", ("accumulate_grad_batches",), "It follows from the global batch, for the length of a run."),
    Write("Trainer", ("limit_train_batches",), "While the loaders are set up, it is made to fit the global batch."),
    Write("Trainer that has its data", ("val_check_batch",), "For a moment, it stands for an interval in steps."),
    Write("DeepSpeedStrategy", ("config",), "It has copied the accumulation before that was known."),
    Write("Trainer", ("should_stop",), "An ended run stays ended. It is off for a moment, to ask what would happen."),
    Write("stock ModelCheckpoint", ("_last_global_step_saved",), "It must not save a bad state after an exception."),
    Write("EarlyStopping", ("patience",), "A load replaces the one with which the user wants an ended run to go on."),
    Write("Trainer", ("state", "_loggers"), "A rerun logs nothing, and a sample of the data counts as training."),
    Write("LightningModule", ("_trainer",), "`replay` lends the module an idle Trainer."),
    Write("Trainer", ("datamodule",), "That idle Trainer gets the data module that `replay` is given."),
    Write("fit loop", ("max_batches",), "That idle Trainer shows the length of the recorded epoch."),
    Write("strategy", ("global_rank",), "That idle Trainer shows the recorded rank."),
    Write("FSDPStrategy", ("_state_dict_type",), "A save in the background is always sharded."),
    Write("ModelParallelStrategy", ("_save_distributed_checkpoint",), "A save in the background is always sharded."),
    Write("strategy", ("model",), "DDP wraps the model anew when what trains has changed."),
    Write(
        "fit loop",
        ("epoch_progress", "_restarting", "_last_train_dl_reload_epoch"),
        "A resumed loop starts as if nothing had been loaded, and is then put in place.",
    ),
    Write(
        "epoch loop",
        ("batch_progress", "_batches_that_stepped", "_restarting"),
        "A resume puts the counters in place, and a rerun shows those of its batch.",
    ),
    Write(
        "epoch loop",
        ("automatic_optimization", "manual_optimization"),
        "Their step counts go on from a `Loop`'s, and a rerun shows those of its batch.",
    ),
    Write("evaluation loop", ("batch_progress", "_restarting"), "A resumed validation starts from its first batch."),
    Write("fit loop", ("_combined_loader",), "It is dropped, so that Lightning makes the loaders anew."),
    Write("data fetcher", ("fetched",), "Lightning ends an epoch by this count, which a resume puts in place."),
    Write("fit loop", ("_combined_loader_states_to_load",), "Lightning would give each rank the state of rank 0."),
    Write(
        "CombinedLoader",
        ("_iterables", "flattened"),
        "`trainer.train_dataloader` still shows the user's loaders, and they are put back at the end.",
    ),
    Write("CombinedLoader", ("_flattened",), "An evaluation of a `ShardedStream` has as many batches on each rank."),
    Write("iterator of a CombinedLoader", ("_consumed",), "A loader may have ended before the resume."),
    Write(
        "logger connector",
        ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter"),
        "A resume or a skip restores the logged values, and `self.log` is too slow for the metrics of every step.",
    ),
    Write(
        "logged value",
        ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_computed", "_update_count"),
        "A resume or a skip restores the running sums, and a batch that only fills a rank up adds nothing.",
    ),
    Write(
        "stock ModelCheckpoint",
        ("save_top_k", "best_model_path"),
        "The one that Lightning adds by itself leaves the saving to `Checkpoints`, and then names its last.",
    ),
    Write("EarlyStopping", ("wait_count",), "It must not run ahead of a thaw on a plateau, which renews its patience."),
    Write("ReduceLROnPlateau", ("num_bad_epochs",), "A thaw on a plateau renews its patience."),
    Write("checkpoint connector", ("_loaded_checkpoint",), "A resumed saver gets the secrets of its URL back."),
    Write("signal connector", ("received_sigterm", "_original_handlers"), "A signal takes effect at a safe point."),
    Write("launcher's observer", ("_child_processes",), "It would kill rank 0 when a preempted rank exits."),
    Write("Lightning's loggers of messages", ("filters",), "Lightning logs `ckpt_path` with the secrets of its URL."),
]

RESTART_FLAGS = ("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint")
"""A resume clears those of them that a release's loops have."""

READS = {
    "Trainer": (
        *("_accelerator_connector", "_checkpoint_connector", "_data_connector", "_logger_connector"),
        *("_signal_connector", "_active_loop"),
    ),
    "LightningModule": ("_current_fx_name", "_on_before_batch_transfer"),
    "fit loop": ("_data_source", "_skip_backward"),
    "epoch loop": ("_results",),
    "evaluation loop": ("_results", "_combined_loader"),
    "accelerator connector": ("_cluster_environment_flag",),
    "stock ModelCheckpoint": ("_find_last_checkpoints",),
    "CombinedLoader": ("_mode", "_spec", "_iterator"),
    "AsyncCheckpointIO": ("_executor", "_error"),
    "strategy": ("_lightning_optimizers",),
    "DDPStrategy": ("_ddp_comm_state",),
    "DeepSpeedStrategy": ("zero_stage_3",),
    "DeepSpeed's engine": ("_commit_decoupled_checkpoint",),
    "FSDPStrategy": ("_state_dict_type",),
    "ModelParallelStrategy": ("_save_distributed_checkpoint",),
}
"""The further names that the host reads.

The check leaves out the Trainer's `_val_check_time_interval`, which only later releases have, and the function
`_tree_flatten`, whose import checks it. Under Fabric, a `Loop` reads its `_connector` and a model's `_forward_module`.
"""

PATCHES = [
    *(each for each in list(globals().values()) if isinstance(each, Patch)),
    *(*LAST_END_HOOKS.values(), *OPTIMIZER_MODES, *ENGINE_SAVES),
]
OF_EVENT = {patch.event: patch for patch in PATCHES if patch.event is not None}


def check_lightning(trainer: Any) -> None:
    """Refuses a release that is too old, or that lacks a name of these tables."""
    check_release(package_of(trainer))
    for kind, find in OWNERS.items():
        written = [name for write in WRITES if write.owner == kind for name in write.names]
        for owner in find(trainer):
            require(owner, *READS.get(kind, ()), *written)
            for patch in (each for each in PATCHES if each.owner == kind and each.owners(trainer, owner)):
                require(owner, patch.method, *patch.needs)


def subscribed(trainer: Any, subscribers: Mapping[Patch, Around], only: object = None) -> AbstractContextManager[None]:
    """Runs each subscriber around its method inside the block, on all the Trainer's owners of it or `only` on one."""
    return all_intercepted(
        (owner, patch.method, around)
        for patch, around in subscribers.items()
        for owner in _checked(trainer, patch, only)
    )


def subscribe_for_good(trainer: Any, patch: Patch, around: Around, *arguments: Any, only: object = None) -> None:
    """The same for a patch that `lasts`. `around` gets the `arguments` first."""
    for owner in _checked(trainer, patch, only):
        patch_for_good(owner, patch.method, around, *arguments)


def _checked(trainer: Any, patch: Patch, only: object) -> list[Any]:
    for owner in (owners := patch.owners(trainer, only)):
        require(owner, patch.method)
    return owners
