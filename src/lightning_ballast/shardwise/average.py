"""A running average of shards, in fp32 or wider."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_ballast.errors import ConfigurationError
from lightning_ballast.shardwise.buckets import buckets, slices
from lightning_ballast.shardwise.placement import place
from lightning_ballast.shardwise.transfer import Part, deliver
from lightning_ballast.strategy import Group, Layout, Shard

_Pair = tuple[Tensor, Callable[[], Tensor]]
"""A part of the average, and the function that reads the live values that it follows."""


@dataclass(frozen=True)
class Storage:
    """Where an average is kept."""

    placement: str
    device: torch.device | None
    """None keeps each part beside its weights."""
    pin_memory: bool

    def copy(self, values: Tensor, beside: Tensor) -> Tensor:
        device = self.device or beside.device
        pinned = self.pin_memory and device.type == "cpu" and beside.is_cuda
        dtype = torch.promote_types(beside.dtype, torch.float32)
        # An inference tensor could never be updated by a later `fit`.
        with torch.inference_mode(False):
            return torch.empty_like(values, dtype=dtype, device=device, pin_memory=pinned).copy_(values.detach())


class Average:
    """Holds this rank's `parts`. While it follows a model, `update` moves them towards that model's weights."""

    def __init__(self, group: Group, parts: dict[str, Part] | None = None) -> None:
        self.group = group
        self.parts = parts or {}
        self.release()

    @property
    def local_bytes(self) -> int:
        return sum(part.values.nbytes for part in self.parts.values())

    @property
    def replicated(self) -> bool:
        """Whether each rank has all of it, so that using it needs no other rank."""
        return all(part.layout.replicated for part in self.parts.values())

    def follow(self, shards: Iterable[Shard], storage: Storage, group: Group) -> None:
        """Lays the existing parts out to match these shards, and drops the others. A collective."""
        by_name = {shard.name: shard for shard in shards}
        layouts = place(by_name.values(), storage.placement, group)
        moved = {
            name: Part(layouts[name], storage.copy(values, by_name[name].read()))
            for name, values in deliver(self.parts, layouts, self.group)
        }
        self.group, self.parts = group, {}
        self.release()
        for name, shard in by_name.items():
            self._keep(shard, moved[name])

    def add(self, shards: list[Shard], storage: Storage) -> None:
        """Starts to average these shards too, from their present values. No communication."""
        layouts = place(shards, storage.placement, self.group)
        for shard in shards:
            layout, live = layouts[shard.name], shard.read()
            self._keep(shard, Part(layout, storage.copy(_reader(shard, layout)(), live)))

    def keep_only(self, shards: Iterable[Shard]) -> None:
        parts, self.parts = self.parts, {}
        self.release()
        for shard in shards:
            self._keep(shard, parts[shard.name])

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """No communication."""
        for name, (first_shape, read) in self._buffer_shapes.items():
            if (shape := read().shape) != first_shape:
                raise ConfigurationError(
                    f"The buffer {name!r} changed its shape from {tuple(first_shape)} to {tuple(shape)}, so it has "
                    f"no average. Use `EMA(exclude=[{name!r}])` or `EMA(buffers='copy')`."
                )
        for pairs in self._direct.values():
            torch._foreach_lerp_([average for average, _ in pairs], [read() for _, read in pairs], 1 - decay)
        for averages, lives in _converted(self._converting):
            torch._foreach_lerp_(averages, lives, 1 - decay)
        for averages, lives in _converted(self._buffers):
            _lerp_keeping_infinities(averages, lives, 1 - decay)

    def collect(self, layouts: Mapping[str, Layout]) -> dict[str, Part]:
        """A copy in host memory, laid out as asked. A collective, unless the average is replicated."""
        with torch.inference_mode(False):
            moved = {
                name: values.to("cpu", copy=True, memory_format=torch.contiguous_format)
                for name, values in deliver(self.parts, layouts, self.group)
            }
        return {name: Part(layout, moved[name]) for name, layout in layouts.items()}

    def replicate_on_host(self) -> None:
        self.parts = self.collect({name: Layout.whole(p.layout.shape, self.group) for name, p in self.parts.items()})
        self.release()

    def release(self) -> None:
        """Lets go of the model."""
        self._direct: dict[tuple[torch.device, torch.dtype], list[_Pair]] = {}
        self._converting: list[_Pair] = []
        self._buffers: list[_Pair] = []
        self._buffer_shapes: dict[str, tuple[torch.Size, Callable[[], Tensor]]] = {}

    def __reduce__(self) -> tuple[type["Average"], tuple[Group, dict[str, Part]]]:
        return Average, (self.group, self.parts)

    def _keep(self, shard: Shard, part: Part) -> None:
        self.parts[shard.name] = part
        average, live = part.values, shard.read()
        if shard.parameter is None:  # on every rank, so that all raise together
            self._buffer_shapes[shard.name] = live.shape, shard.read
        if not average.numel():
            return
        pair = average, _reader(shard, part.layout)
        if shard.parameter is None:
            self._buffers.append(pair)
        elif (average.device, average.dtype) == (live.device, live.dtype):
            self._direct.setdefault((average.device, average.dtype), []).append(pair)
        else:
            self._converting.append(pair)


def _reader(shard: Shard, layout: Layout) -> Callable[[], Tensor]:
    if layout == shard.layout or not layout.ranges:
        return shard.read
    return lambda: layout.cut(shard.read())


def _converted(pairs: Iterable[_Pair]) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    """Buckets of averages, each with its live values on the same device and in the same dtype."""
    kinds: dict[tuple[torch.device, torch.dtype], list[tuple[Tensor, Tensor]]] = {}
    for average, read in pairs:
        kinds.setdefault((average.device, average.dtype), []).extend(slices(average, read()))
    for (device, dtype), pieces in kinds.items():
        for bucket in buckets(pieces, lambda piece: piece[0].numel()):
            averages = [average for average, _ in bucket]
            flat = torch.cat([live.reshape(-1) for _, live in bucket]).to(device).to(dtype)
            yield averages, _split_like(flat, averages)


def _lerp_keeping_infinities(averages: list[Tensor], lives: list[Tensor], weight: float) -> None:
    """Masks and running minima hold infinities, which `lerp` turns into NaN for good. Those take the live value."""
    old, live = (torch.cat([tensor.reshape(-1) for tensor in tensors]) for tensors in (averages, lives))
    new = old.lerp_(live, weight)
    torch._foreach_copy_(averages, _split_like(torch.where(new.isfinite(), new, live), averages))


def _split_like(flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]
