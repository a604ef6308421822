"""Has each engine hand out its state for a save as it lies: with no gather, no copy to the host, and no write."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ballast.classes import is_exactly
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.patching import all_intercepted, intercepted
from lightning_ballast.strategy.adapter import Adapter
from lightning_ballast.strategy.shard import Layout, is_bulky
from lightning_ballast.strategy.versions import importing, require


class FlatShard(Tensor):
    """This rank's range of a tensor that FSDP1 has sharded, with the whole one's shape.

    The user's hooks may see it, and can keep, drop, copy or cast it, as they can FSDP's own `ShardedTensor`.
    """

    place: Layout
    local: Tensor

    def __new__(cls, place: Layout, local: Tensor) -> "FlatShard":
        shard: Any = Tensor._make_wrapper_subclass(cls, place.shape, dtype=local.dtype, device=local.device)
        shard.place, shard.local = place, local
        return shard

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        aten = torch.ops.aten
        if function.overloadpacket not in (aten.detach, aten.clone, aten.to, aten._to_copy):
            raise _refusal(f"compute `{function.overloadpacket.__name__}` of")
        return cls(args[0].place, function(args[0].local, *args[1:], **kwargs or {}))

    def __reduce_ex__(self, _: Any) -> Any:
        raise _refusal("store a second copy of")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FlatShard({self.place})"


def _refusal(action: str) -> UnsupportedError:
    return UnsupportedError(
        f"A save in the background keeps FSDP's weights sharded, so a hook such as `on_save_checkpoint` cannot "
        f"{action} one. Leave the weights and the optimizers' states alone there, or save with `ModelCheckpoint`."
    )


def without_offloading() -> AbstractContextManager[None]:
    """Keeps torch's `get_model_state_dict` and `get_optimizer_state_dict` from copying DTensors to the host."""
    with importing("sharded checkpoints"):
        from torch.distributed.checkpoint import state_dict
    require(state_dict, "_offload_state_dict_to_cpu")
    return intercepted(state_dict, "_offload_state_dict_to_cpu", lambda _, state: state)


def without_gathering(adapter: Adapter) -> AbstractContextManager[None]:
    """Makes FSDP1's sharded state dicts of `FlatShard`s. FSDP would gather each tensor, and then cut it anew."""
    with importing("FSDP1"):
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp import _state_dict_utils as hooks
    moves, finish = ("_enter_unshard_params_ctx", "_exit_unshard_params_ctx"), "_common_unshard_post_state_dict_hook"
    require(hooks, *moves, finish, "_param_name_infos")
    adapter.working_values({})  # This drops what a validation has left gathered.
    shards = {id(each.parameter): FlatShard(each.layout, each.read()) for each in adapter.weights.values()}

    def with_own_shards(stock: Callable[..., Any], module: Any, unit: Any, state: Any, prefix: str, _: Any) -> Any:
        flat = unit._handle.flat_param if unit._handle else None
        parameters = iter([*flat._params, *flat._shared_params] if flat is not None else ())

        def put(state: dict[str, Any], _: str, key: str) -> None:  # FSDP calls it for each of them, in that order.
            shard = shards[id(next(parameters))]
            state[key] = shard.local if shard.place.replicated else shard

        return stock(module, unit, state, prefix, put)

    def optimizer_state(_: Any, model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
        return _by_name(model, optimizer, shards)

    idle = [(hooks, name, lambda *_, **__: None) for name in moves]
    return all_intercepted(
        [*idle, (hooks, finish, with_own_shards), (FullyShardedDataParallel, "optim_state_dict", optimizer_state)]
    )


def _by_name(model: nn.Module, optimizer: Optimizer, shards: dict[int, FlatShard]) -> dict[str, Any]:
    """What `FSDP.optim_state_dict` gives, but only of the parameters of which this rank holds some."""
    from torch.distributed.fsdp._common_utils import clean_tensor_name

    name_of = {id(parameter): clean_tensor_name(name) for name, parameter in model.named_parameters()}
    saved, held = optimizer.state_dict(), dict[int, int]()
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        held |= zip(saved_group["params"], map(id, group["params"]), strict=True)
    state = {key: value for key, value in saved["state"].items() if key not in held}
    for key, fields in saved["state"].items():
        if key in held and (shard := shards[held[key]]).local.numel():
            state[name_of[held[key]]] = {field: _like(shard, field, value) for field, value in fields.items()}
    groups = [group | {"params": [name_of[held[key]] for key in group["params"]]} for group in saved["param_groups"]]
    return {"state": state, "param_groups": groups}


def _like(shard: FlatShard, field: str, value: Any) -> Any:
    if shard.place.replicated or not is_bulky(value):
        return value
    if value.shape != shard.local.shape:
        raise UnsupportedError(
            f"The optimizer keeps {field!r} in the shape {tuple(value.shape)}, which cannot be mapped to its sharded "
            "parameter. Use DDP, or an optimizer that works element by element."
        )
    return FlatShard(shard.place, value)


def deepspeed_only_pickles(engine: Any) -> bool:
    """Whether all that it saves goes through `torch.save`, into a folder that the ranks share."""
    is_stock = is_exactly(engine.checkpoint_engine, "TorchCheckpointEngine")
    return is_stock and not (engine.zero_nvme_offload_optimizer() or engine.use_node_local_storage())


@contextmanager
def catching_deepspeed_files(engine: Any, scratch: Path) -> Iterator[dict[str, Any]]:
    """Gives what the engine saves inside the block, by file name: a state to pickle, or the bytes of a small file.

    The engine makes its folders and copies its scripts by itself, so it gets a `scratch` folder for that.
    """
    require(engine, "_get_param_fragment_func")
    files: dict[str, Any] = {}

    def into_scratch(stock: Callable[..., Any], _: Any, *, tag: str, **options: Any) -> Any:
        result = stock(str(scratch), tag=tag, **options | {"save_latest": False})
        files.update({script.name: script.read_bytes() for script in scratch.glob("*.py")})
        if engine.global_rank == 0:
            files["latest"] = tag.encode()
        return result

    def catch(_: Any, state_dict: Any, path: str) -> None:
        files[Path(path).relative_to(scratch).as_posix()] = state_dict

    def frozen_where_it_lies(stock: Callable[..., Tensor], parameter: Any) -> Tensor:
        partition = getattr(parameter, "ds_tensor", parameter)
        return partition.detach() if partition.is_floating_point() else stock(parameter)

    with all_intercepted(
        [
            (engine, "save_checkpoint", into_scratch),
            (engine.checkpoint_engine, "save", catch),
            (engine, "_get_param_fragment_func", frozen_where_it_lies),
        ]
    ):
        yield files
