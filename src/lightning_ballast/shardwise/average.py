"""A running average of shards, in fp32 or wider."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from lightning_ballast.errors import UnsupportedError
from lightning_ballast.shardwise.offload import Offload
from lightning_ballast.shardwise.transfer import Part, buckets, place, redistribute, slices
from lightning_ballast.strategy import Cache, CacheKey, Group, Layout, Shard
from lightning_ballast.strategy.fingerprints import Fingerprint, differing
from lightning_ballast.strategy.large_buffers import is_large

_Lists = tuple[list[Tensor], list[Tensor]]
"""Averages of one device and dtype, and the live values that they follow."""

_Pairs = dict[str, tuple[Tensor, Callable[[], Tensor]]]
"""By name, each part of an average, with the function that reads the live values that it follows."""


@dataclass(frozen=True)
class AverageLocation:
    """Where an average is kept."""

    placement: str
    device: torch.device | None
    """None keeps each part beside its weights."""
    pin_memory: bool

    def copy(self, values: Tensor, beside: Tensor) -> Tensor:
        """Copies values to this place, with the strides of `beside`, the live values. A checkpoint's may differ."""
        device = self.device or beside.device
        pinned = self.pin_memory and device.type == "cpu" and beside.is_cuda
        dtype = torch.promote_types(beside.dtype, torch.float32)
        # An inference tensor could never be updated by a later `fit`.
        with torch.inference_mode(False):
            return torch.empty_like(beside, dtype=dtype, device=device, pin_memory=pinned).copy_(values.detach())


@dataclass(frozen=True)
class _Resting:
    """A large buffer that equals its average. That waits in host memory, and takes no updates, until it changes."""

    shard: Shard
    fingerprint: Fingerprint
    location: AverageLocation


class Average:
    """Holds this rank's `parts`. While it follows a model, `update` moves them towards that model's weights."""

    def __init__(self, group: Group, parts: dict[str, Part] | None = None) -> None:
        self.group = group
        self._parts = parts or {}
        self._offload = Offload()
        self.release()

    @property
    def parts(self) -> dict[str, Part]:
        """This rank's parts, once no update is under way."""
        self._offload.wait()
        return self._parts

    @property
    def local_bytes(self) -> int:
        return sum(part.values.nbytes for part in self._parts.values())

    @property
    def replicated(self) -> bool:
        """Whether each rank has all of it, so that using it needs no other rank."""
        return all(part.layout.replicated for part in self.parts.values())

    def follow(self, shards: Iterable[Shard], location: AverageLocation, group: Group) -> None:
        """Lays the existing parts out to match these shards, and drops the others. Call it on all ranks."""
        by_name = {shard.name: shard for shard in shards}
        layouts = place(by_name.values(), location.placement, group)
        old, moved = self.parts, {}
        resting: dict[str, _Resting] = {}
        for name, values in redistribute(old, layouts, self.group):
            moved[name] = old[name] = _part_for(
                by_name[name], layouts[name], values, location, resting
            )  # frees the old
        self.group, self._parts = group, {}
        self.release()
        self._resting = resting
        for name, shard in by_name.items():
            self._keep(shard, moved[name])

    def add(self, shards: list[Shard], location: AverageLocation) -> None:
        """Starts to average these shards too, from their present values. No communication."""
        layouts = place(shards, location.placement, self.group)
        for shard in shards:
            live = _reader(shard, layouts[shard.name])()
            self._keep(shard, _part_for(shard, layouts[shard.name], live, location, self._resting))

    def keep_only(self, shards: Iterable[Shard]) -> None:
        parts, resting, self._parts = self.parts, self._resting, {}
        self.release()
        for shard in shards:
            if shard.name in resting:
                self._resting[shard.name] = resting[shard.name]
            self._keep(shard, parts[shard.name])

    def misfits(self) -> list[str]:
        """The buffers that have vanished or changed their shape, and so can have no average. Call it in a phase."""
        return self._misfits.get()

    def without_misfits(self) -> "Average":
        """Itself, or the other parts in an average that follows no model. A buffer may go between two updates."""
        if not (misfits := _misfits(self._buffer_shapes)):
            return self
        return Average(self.group, {name: part for name, part in self.parts.items() if name not in misfits})

    def update(self, decay: float) -> None:
        """Moves it towards the live values. Call it in a phase, with autograd off. It needs no other rank."""
        if self._on_host:
            self._offload.wait()
        if self._resting:
            self._wake_changed()
        for lerp_group in self._beside.values():
            lerp_group.update(1 - decay)
        if self._on_host:
            weights, buffers = self._views_of_weights.get(), _read_all(self._staged_buffers)
            self._offload.start(
                [*self._staged_weights, *self._staged_buffers],
                weights + buffers,
                partial(self._update_on_host, 1 - decay),
                never_cloned=range(len(weights), len(weights) + len(buffers)),
            )

    def _wake_changed(self) -> None:
        earlier = {name: each.fingerprint for name, each in self._resting.items()}
        now = {name: Fingerprint.of(each.shard.read()) for name, each in self._resting.items()}
        for name in differing(earlier, now):
            woken, part = self._resting.pop(name), self._parts[name]
            self._keep(woken.shard, Part(part.layout, woken.location.copy(part.values, woken.shard.read())))

    def _update_on_host(self, weight: float) -> None:
        for lerp_group in self._on_host.values():
            lerp_group.update(weight)

    def collect(self, layouts: Mapping[str, Layout]) -> dict[str, Part]:
        """A copy in host memory, laid out as asked. Call it on all ranks, unless the average is replicated."""
        with torch.inference_mode(False):
            moved = {
                name: values.to("cpu", copy=True, memory_format=torch.contiguous_format)
                for name, values in redistribute(self.parts, layouts, self.group)
            }
        return {name: Part(layout, moved[name]) for name, layout in layouts.items()}

    def replicate_on_host(self) -> None:
        self._parts = self.collect({name: Layout.whole(p.layout.shape, self.group) for name, p in self.parts.items()})
        self.release()

    def release(self) -> None:
        """Lets go of the model."""
        self._offload.wait()
        self._beside: dict[bool, _LerpGroup] = {}
        """The key tells whether it is for buffers."""
        self._on_host: dict[bool, _LerpGroup] = {}
        self._staged_weights: dict[Tensor, Callable[[], Tensor]] = {}
        """Each place on the host that live values are copied to, with the function that reads them."""
        self._staged_buffers: dict[Tensor, Callable[[], Tensor]] = {}
        self._views_of_weights = Cache(partial(_read_all, self._staged_weights))
        self._buffer_shapes: dict[str, tuple[torch.Size, Callable[[], Tensor]]] = {}
        self._misfits = Cache(partial(_misfits, self._buffer_shapes))
        self._resting = {}

    def give_back_pinned_memory(self) -> None:
        """Frees the pinned memory of the tensors that it has let go of."""
        self._offload.close()

    def __reduce__(self) -> tuple[type["Average"], tuple[Group, dict[str, Part]]]:
        return Average, (self.group, self.parts)

    def _keep(self, shard: Shard, part: Part) -> None:
        self.parts[shard.name] = part
        average, live = part.values, shard.read()
        if shard.parameter is None:  # Each rank looks, so that all drop a misfit together.
            self._buffer_shapes[shard.name] = live.shape, shard.read
            self._misfits.add_key(shard.cache_key)
        if not average.numel() or shard.name in self._resting:
            return
        read, is_buffer = _reader(shard, part.layout), shard.parameter is None
        if is_offloaded(average, live):
            stage = torch.empty_like(average, dtype=live.dtype, pin_memory=average.is_pinned())
            (self._staged_buffers if is_buffer else self._staged_weights)[stage] = read
            if not is_buffer:
                self._views_of_weights.add_key(shard.cache_key)
            _lerp_group(self._on_host, is_buffer).add(shard.name, average, stage.detach, _never_moves)
        else:
            _lerp_group(self._beside, is_buffer).add(shard.name, average, read, shard.cache_key)


def _part_for(
    shard: Shard, layout: Layout, values: Tensor, location: AverageLocation, resting: dict[str, _Resting]
) -> Part:
    """A shard's average with these values. If it can rest, it joins the `resting`."""
    live = _reader(shard, layout)()
    if shard.parameter is None and is_large(live) and live.shape == values.shape:
        on_host = AverageLocation(location.placement, torch.device("cpu"), pin_memory=False).copy(values, live)
        if torch.equal(on_host, live.detach().cpu().to(on_host.dtype)):
            resting[shard.name] = _Resting(shard, Fingerprint.of(shard.read()), location)
            return Part(layout, on_host)
    return Part(layout, location.copy(values, live))


def is_offloaded(average: Tensor, live: Tensor) -> bool:
    return average.is_cpu and live.is_cuda


@dataclass
class _Sorted:
    """Pairs of averages and live values, by how they reach the kernel."""

    direct: list[_Lists] = field(default_factory=list)
    """The kernel takes these as they are."""
    flat: list[_Lists] = field(default_factory=list)
    """Buckets of flat views, whose live values are joined and converted first."""
    scattered: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """These live values have no flat view, so each update copies them."""


class _LerpGroup:
    """Moves many averages towards their live values, in as few calls as their kinds allow.

    Buffers have a group of their own. They may be assigned anew in each step, which must not slow the weights down.
    """

    def __init__(self, *, for_buffers: bool) -> None:
        self._for_buffers = for_buffers
        self._pairs: _Pairs = {}
        self._sorted = Cache(partial(_sort, self._pairs, may_go_direct=not for_buffers))

    def add(self, name: str, average: Tensor, read: Callable[[], Tensor], cache_key: CacheKey) -> None:
        self._pairs[name] = average, read
        self._sorted.add_key(cache_key)

    def update(self, weight: float) -> None:
        """Moves each by that share of the way. Call it with autograd off."""
        pairs = self._sorted.get()
        for averages, lives in pairs.direct:
            torch._foreach_lerp_(averages, lives, weight)
        for averages, lives in (pairs.flat + _in_buckets(pairs.scattered)) if pairs.scattered else pairs.flat:
            joined = torch.cat(lives).to(averages[0].device).to(averages[0].dtype)
            if self._for_buffers:
                _lerp_keeping_infinities(averages, joined, weight)
            else:
                torch._foreach_lerp_(averages, _split_like(joined, averages), weight)


def _lerp_group(groups: dict[bool, _LerpGroup], for_buffers: bool) -> _LerpGroup:
    if for_buffers not in groups:
        groups[for_buffers] = _LerpGroup(for_buffers=for_buffers)
    return groups[for_buffers]


def _sort(pairs: _Pairs, *, may_go_direct: bool) -> _Sorted:
    direct: dict[tuple[torch.device, torch.dtype], _Lists] = {}
    viewable: list[tuple[Tensor, Tensor]] = []
    scattered: list[tuple[Tensor, Tensor]] = []
    for name, (average, read) in pairs.items():
        live = read()
        if live.shape != average.shape:
            raise UnsupportedError(
                f"{name} has changed its shape from {tuple(average.shape)} to {tuple(live.shape)}, so its average no "
                "longer fits. Resize it before training starts, or name it in EMA's `exclude`."
            )
        if may_go_direct and _go_direct(average, live):
            averages, lives = direct.setdefault((average.device, average.dtype), ([], []))
            averages.append(average)
            lives.append(live)
            continue
        # Both follow the order of the average's memory, so that a format such as channels_last needs no copy.
        order = range(average.ndim) if average.is_contiguous() else average.dim_order()
        average, live = average.permute(tuple(order)), live.detach().permute(tuple(order))
        (viewable if live.is_contiguous() else scattered).append((average, live))
    return _Sorted(list(direct.values()), _in_buckets(viewable), scattered)


def _go_direct(average: Tensor, live: Tensor) -> bool:
    return (average.device, average.dtype, average.stride()) == (live.device, live.dtype, live.stride())


def _in_buckets(pairs: list[tuple[Tensor, Tensor]]) -> list[_Lists]:
    kinds: dict[tuple[torch.device, torch.dtype, torch.device], list[tuple[Tensor, Tensor]]] = {}
    for average, live in pairs:
        pieces = slices(average.view(-1), live.reshape(-1))
        kinds.setdefault((average.device, average.dtype, live.device), []).extend(pieces)
    return [
        ([average for average, _ in bucket], [live for _, live in bucket])
        for alike in kinds.values()
        for bucket in buckets(alike, lambda piece: piece[0].numel())
    ]


def _lerp_keeping_infinities(averages: list[Tensor], lives: Tensor, weight: float) -> None:
    """A `lerp` in which what is not finite takes the live value. Masks and running minima would turn NaN for good."""
    new = torch.cat(averages).lerp_(lives, weight)
    torch._foreach_copy_(averages, _split_like(torch.where(new.isfinite(), new, lives), averages))


def _split_like(flat: Tensor, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    return flat.split_with_sizes([tensor.numel() for tensor in tensors])


def _never_moves() -> None:
    """The cache key of a tensor that the average owns."""


def _read_all(staged: dict[Tensor, Callable[[], Tensor]]) -> list[Tensor]:
    return [read() for read in staged.values()]


def _misfits(shapes: dict[str, tuple[torch.Size, Callable[[], Tensor]]]) -> list[str]:
    return [name for name, (shape, read) in shapes.items() if (live := read()) is None or live.shape != shape]


def _reader(shard: Shard, layout: Layout) -> Callable[[], Tensor]:
    if layout == shard.layout or not layout.ranges:
        return shard.read
    return lambda: layout.cut(shard.read())
