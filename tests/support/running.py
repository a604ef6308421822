"""Builds Trainers, and looks at their results through the engines' own public functions."""

import json
import os
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loops import _TrainingEpochLoop
from loguru import logger
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from lightning_ballast.hosts.lightning import patches
from lightning_ballast.patching import LastingPatch, Wrapper
from lightning_ballast.shardwise import shipping
from lightning_ballast.testing import ENGINES, engine_trainer
from tests.support.models import Unit
from tests.support.releases import DEVICE, is_before
from tests.support.standin.accelerator import unknown_accelerators_trainer

_OFFLOAD = {"strategy_options": {"offload_optimizer": True}}
VARIANTS = {
    "fsdp1-grad-op": {"strategy_options": {"sharding_strategy": "SHARD_GRAD_OP"}},
    "fsdp1-no-shard": {"strategy_options": {"sharding_strategy": "NO_SHARD"}},
    "fsdp2-children": {},
    "zero2-round-robin": {"zero_options": {"round_robin_gradients": True}},
    "zero2-aligned": {"zero_options": {"parameter_alignment": True}},
    "zero2-offload": _OFFLOAD,
    "zero3-offload": _OFFLOAD,
    "zero3-offload-all": {"strategy_options": {"offload_optimizer": True, "offload_parameters": True}},
    "zero3-small-groups": {
        "strategy_options": {"sub_group_size": 20},
        "zero_options": {"stage3_param_persistence_threshold": 0},
    },
}
"""Settings that move an engine's data. "fsdp2-children" has no root unit."""

HALF_VARIANTS = {
    "zero1-fp32-accumulation": {"config": {"data_types": {"grad_accum_dtype": "fp32"}}},
    "zero2-fp32-accumulation": {"config": {"data_types": {"grad_accum_dtype": "fp32"}}},
    "zero2-bf16-masters": {
        "config": {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}}
    },
}
"""The same, for bf16 alone."""

LASTING_PATCHES = {patch.method for patch in patches.PATCHES if patch.lasts} | {"_get_shared_params"}
"""The methods that may stay patched after a run. The last is the strategy layer's."""

ALL_SETUPS = (*ENGINES, *VARIANTS)
ZERO = ("zero0", "zero1", "zero2", "zero3")
TORCH_ENGINES = ("single", "ddp", "fsdp1", "fsdp2", "tp")


def on_engines(*engines, ranks=2):
    """Runs the test once for each `engine`, on all of that engine's ranks."""

    def decorate(test):
        return pytest.mark.ranks(ranks)(pytest.mark.parametrize("engine", engines or ENGINES)(test))

    return decorate


def make_trainer(engine, callbacks=(), *, config=None, loss_scale=None, **options):
    variant = dict({**VARIANTS, **HALF_VARIANTS}.get(engine, {}))
    config = {**variant.pop("config", {}), **(config or {})}
    for key in ("strategy_options", "zero_options"):
        options[key] = {**variant.get(key, {}), **options.get(key, {})}
    if loss_scale is not None:
        options["precision"] = "16-mixed"
        if engine.startswith("zero"):
            # Stage 0 is right only with no scaling.
            scaling = {"loss_scale": 1} if engine == "zero0" else {"initial_scale_power": loss_scale.bit_length() - 1}
            options["strategy_options"] |= scaling
    defaults = {"num_sanity_val_steps": 0, "max_epochs": 1, "use_distributed_sampler": False, "log_every_n_steps": 1}
    defaults["default_root_dir"] = os.environ["BALLAST_TEST_FOLDER"]
    if engine.startswith(("fsdp2", "tp")) and dist.is_initialized() and dist.get_world_size() == 1:
        defaults["inference_mode"] = False  # FSDP2 on one rank fails in it, with or without callbacks.
    defaults["accelerator"] = DEVICE
    if (
        options.get("accelerator", DEVICE) == "standin"
    ):  # Lightning would put the model of an accelerator that it does not know on the CPU.
        return unknown_accelerators_trainer(callbacks=list(callbacks), **defaults | options)
    trainer = engine_trainer(engine.split("-")[0], units=[Unit], callbacks=list(callbacks), **defaults | options)
    trainer.shard_root = engine != "fsdp2-children"
    if loss_scale is not None and not engine.startswith("zero"):
        scaler = trainer.precision_plugin.scaler
        scaler.load_state_dict(scaler.state_dict() | {"scale": float(loss_scale)})
    if config:
        trainer.strategy.config.update(config)
    return trainer


def fit(engine, model, callbacks=(), *, ckpt_path=None, **options):
    trainer = make_trainer(engine, callbacks, **options)
    trainer.fit(model, ckpt_path=ckpt_path)
    return trainer


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def from_all_ranks(value):
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def collectives_so_far():
    if not dist.is_initialized():
        return 0
    return dist.group.WORLD._get_backend(torch.device(DEVICE))._get_sequence_number_for_group()


def collectives_added_to_a_step():
    """Ballast's one all-reduce takes the place of a broadcast, which Lightning has had since 2.5.2."""
    return int(dist.is_initialized() and not hasattr(_TrainingEpochLoop, "_broadcast_sigterm_tensor"))


def full_weights(trainer):
    """The whole parameters that training would go on from, on the host."""
    with shipping.showing_live_weights(trainer.lightning_module, None):
        return held_weights(trainer)


def held_weights(trainer):
    """Those that the module holds, which after `fit` may be an average."""
    return weights_of(trainer.lightning_module, trainer.strategy.model)


def weights_of(model, wrapped):
    if any(isinstance(module, FullyShardedDataParallel) for module in wrapped.modules()):
        with FullyShardedDataParallel.summon_full_params(wrapped, writeback=False):
            return _copies(model, lambda parameter: parameter)
    for module in wrapped.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return _copies(model, _whole)


def saved_average(ema):
    stored = from_all_ranks(ema.state_dict())[0]["average"]
    return stored and stored["tensors"]


def local_moments(trainer):
    """Copies of this rank's optimizer state, in the engine's own layout."""
    outer = trainer.optimizers[0]
    states = [state for state in getattr(outer, "optimizer", outer).state.values() if state and state.get("step", 1)]
    return [{key: getattr(value, "_local_tensor", value).clone() for key, value in state.items()} for state in states]


def incidents(folder):
    path = folder / "ballast_incidents.jsonl"
    from_all_ranks(None)  # rank 0 has written by now
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def wrapped_methods(trainer):
    """Ballast's wrappers on each owner of the table, and on the engine's parts, by the owner's kind and the name."""
    owners = [(kind, owner) for kind, find in patches.OWNERS.items() for owner in find(trainer)]
    loops = (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop)
    owners += [("evaluation loop", loop) for loop in loops] + [("callback", each) for each in trainer.callbacks]
    engine = trainer.strategy.model
    handles = [unit._handle for unit in engine.modules() if getattr(unit, "_handle", None)]
    owners += [("engine", part) for part in (engine, *handles)]
    found = [(kind, name, value) for kind, owner in owners for name, value in vars(owner).items()]
    return {(kind, name): value for kind, name, value in found if isinstance(value, Wrapper)}


def leftovers(trainer):
    """The hooks and wrappers of Ballast's that are still on the model, its optimizers and the Trainer."""
    module = trainer.lightning_module
    found = [hook for part in module.modules() for hook in (part._forward_pre_hooks | part._forward_hooks).values()]
    for parameter in module.parameters():
        found += [*(parameter._backward_hooks or {}).values(), *(parameter._post_accumulate_grad_hooks or {}).values()]
    for outer in trainer.optimizers:
        found += getattr(outer, "optimizer", outer)._optimizer_step_pre_hooks.values()
    found += [vars(module).get("forward")]
    hooks = [hook for hook in found if "lightning_ballast" in f"{hook!r}{getattr(hook, '__code__', '')}{type(hook)}"]
    return hooks + [
        place
        for place, wrapper in wrapped_methods(trainer).items()
        if place[1] not in LASTING_PATCHES or list(map(type, wrapper.subscribers)) != [LastingPatch]
    ]


def assert_close(actual, expected, tolerance=1e-5):
    """Within an absolute tolerance, whatever the dtypes. A tolerance of 0 asks for the same bits."""
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_dtype=False, check_device=False)


def assert_same(actual, expected, tolerance):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key], tolerance)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(expected, torch.Tensor):
        assert actual.dtype == expected.dtype
        assert_close(actual.nan_to_num(-1), expected.nan_to_num(-1), tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=0)
    else:
        assert actual == expected


@contextmanager
def logged_messages():
    messages = []
    sink = logger.add(lambda message: messages.append(message.record["message"]))
    try:
        yield messages
    finally:
        logger.remove(sink)


class Metrics(Logger):
    """Keeps what the Trainer logs, on every rank."""

    name, version = "metrics", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(dict(metrics))

    def log_hyperparams(self, *args, **kwargs):
        pass

    def __getitem__(self, key):
        return [row[key] for row in self.rows if key in row]


def at(hook, action):
    """A callback that calls `action(trainer, module)` in the named hook."""
    callback = Callback()
    setattr(callback, hook, lambda trainer, module, *args, **kwargs: action(trainer, module))
    return callback


def saving_on_exception(folder, name):
    """Lightning's own way to do it in this release. The Trainer needs `enable_checkpointing`."""
    if is_before("lightning", "2.5.3"):
        return OnExceptionCheckpoint(folder, name)
    return ModelCheckpoint(folder, name, save_on_exception=True, every_n_epochs=9)


def whole_dtensor(tensor):
    """gloo cannot run `full_tensor` on a GPU, so a tensor that is split in one way alone is joined on the host."""
    (placement, *others), local = tensor.placements, tensor.to_local().detach().cpu()
    if others or tensor.device_mesh.size() != dist.get_world_size() or not placement.is_shard():
        return local if all(each.is_replicate() for each in tensor.placements) else tensor.full_tensor()
    return torch.cat(from_all_ranks(local.clone()), placement.dim)


def _whole(parameter):
    if isinstance(parameter, DTensor):
        return whole_dtensor(parameter)
    if not any(hasattr(parameter, mark) for mark in ("ds_id", "_hp_mapping")):
        return parameter
    import deepspeed

    if hasattr(parameter, "ds_id") and parameter.device.type != DEVICE:
        # DeepSpeed gathers a weight onto the device of its placeholder, which Lightning has moved to the host.
        with torch.inference_mode(parameter.is_inference()):
            parameter.data = parameter.data.to(DEVICE)
    optimizer = getattr(parameter, "_z3_optimizer", None)
    if optimizer is not None and any(parameter is held for group in optimizer.fp16_groups for held in group):
        with torch.inference_mode(parameter.is_inference()):  # A gather in inference mode has made it such a tensor.
            flag, parameter.requires_grad = parameter.requires_grad, True  # or DeepSpeed gives None
            whole, parameter.requires_grad = deepspeed.utils.safe_get_full_fp32_param(parameter), flag
        return whole
    with deepspeed.zero.GatheredParameters(parameter):
        return parameter.clone()


def _copies(module, whole):
    with torch.no_grad():
        return {
            _plain_name(name): whole(parameter).to("cpu", copy=True) for name, parameter in module.named_parameters()
        }


def _plain_name(name):
    for part in ("_fsdp_wrapped_module.", "_checkpoint_wrapped_module.", "_orig_mod."):
        name = name.replace(part, "")
    return name
