"""What torch knows of the collectives that this rank has begun. Any thread may ask."""

import json
import re
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

_KEPT = 64


def ranks() -> int:
    """The number of ranks in the default process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def counts() -> dict[str, int]:
    """How many collectives this rank has begun, in each of its process groups."""
    found = {}
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map) if dist.is_initialized() else []
    for group in groups:
        with suppress(RuntimeError):  # Only gloo and NCCL count.
            found[group.group_name] = group._get_sequence_number_for_group()
    return found


def recent() -> dict[str, str]:
    """The last collectives, by group and number. It is empty where torch's flight recorder is off or missing."""
    found = {}
    for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json") if dist.is_initialized() else ():
        dump = getattr(torch._C._distributed_c10d, name, lambda: "{}")
        entries = [entry for entry in json.loads(dump()).get("entries", ()) if not entry["is_p2p"]]
        for entry in entries[-_KEPT:]:
            found[f"{entry['process_group'][0]}/{entry['collective_seq_id']}"] = _described(entry)
    return found


def is_from_a_collective(error: BaseException | None) -> bool:
    """Whether a collective has raised it. gloo raises a plain `RuntimeError` when a peer has gone."""
    is_runtime_error = isinstance(error, RuntimeError)
    return isinstance(error, dist.DistError) or (is_runtime_error and bool(re.search("gloo/|NCCL", str(error))))


def is_from_a_lost_peer(error: BaseException) -> bool:
    """Whether a collective has raised it only because another rank has gone."""
    signs = "closed by peer|reset by peer|Broken pipe|remote process exited|ncclRemoteError"
    return is_from_a_collective(error) and bool(re.search(signs, str(error)))


def _described(entry: dict[str, Any]) -> str:
    """Its name, and the shapes of an all-reduce. Other collectives may rightly have another size on each rank."""
    name = entry["profiling_name"].partition(":")[2]
    return f"{name} of the shapes {entry['input_sizes']}" if name == "all_reduce" else name
