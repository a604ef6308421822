"""Puts an average into the model, for a while or for good."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from lightning_ballast.rules.buffers import SpectralNorm, singular_vectors, spectral_norms
from lightning_ballast.shardwise.average import Average
from lightning_ballast.shardwise.copies import Copies
from lightning_ballast.shardwise.modes import DerivingLayers, refresh_derived_weights
from lightning_ballast.shardwise.transfer import Part, redistribute
from lightning_ballast.signals import uninterrupted
from lightning_ballast.strategy import Adapter, Layout, Shard
from lightning_ballast.strategy.fingerprints import Fingerprints
from lightning_ballast.strategy.shard import is_plain


def overwrite(adapter: Adapter, average: Average) -> None:
    """Writes an average into the model for good. Call it on all ranks."""
    layers = DerivingLayers(adapter.module, average.parts)
    with uninterrupted():
        layers.forget()
        _write(adapter, average)
        layers.derive()
        _refresh(adapter)


def live_values(adapter: Adapter, but: Collection[str]) -> Average:
    """The model's own dense tensors, but for some, in the form that `overwrite` takes."""
    shards = {name: shard for name, shard in adapter.tensors.items() if name not in but and is_plain(shard.read())}
    return Average(adapter.group, {name: Part(shard.layout, shard.read().data) for name, shard in shards.items()})


class Swap:
    """Exchanges a model's live weights for an average, and back.

    Going in is a collective. Coming out is not, so a rank that fails alone still gets its weights back.

    The live values wait in host memory, so a swap takes no more than a bucket of the accelerator's. The model gets a
    copy of the average, so a write to the model reaches that only in a buffer that training never moves.
    """

    def __init__(self, adapter: Adapter, average: Average) -> None:
        self.adapter, self._average = adapter, average
        self.written: set[str] = set()
        """What changed while the average was in. Coming out undoes that too."""
        shards = adapter.tensors
        vectors = [name for each in spectral_norms(average.parts, shards) for name in (each.left, each.right)]
        self.replaced = {name: shards[name] for name in (*average.parts, *vectors)}
        self.folded: dict[str, Shard] = {}
        """The other weights that a layer may fold the average into, when its mode changes."""
        self._layers = DerivingLayers(adapter.module, ())
        self._live: Copies | None = None
        self._sample = Fingerprints.sampling(())
        self._constants = Fingerprints(dict)
        """The fingerprints of the buffers that equal their average, as those do that training never moves."""

    @property
    def is_in(self) -> bool:
        return self._live is not None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The live weights are back inside the block. It needs no other rank."""
        if self._live is None:
            yield
            return
        self.adapter.check_editable()
        averaged = self._leave(keep_average=True)
        try:
            yield
        finally:
            self._enter(partial(self._put_back, averaged))

    def swap_in(self) -> None:
        """Puts the average in. If it raises, `swap_out` puts back what it has changed."""
        self._enter(partial(_write, self.adapter, self._average))

    def swap_out(self) -> None:
        if self._live is not None:
            self._leave(keep_average=False)

    def keep(self, kept: Collection[str]) -> None:
        """These tensors stay as they are now, when the others come out."""
        if self._live is not None:
            self._live.drop(self.replaced.keys() & set(kept))

    def _enter(self, write_average: Callable[[], None]) -> None:
        adapter, replaced = self.adapter, self.replaced
        with uninterrupted():
            self._layers = layers = DerivingLayers(adapter.module, replaced)
            self.folded = {name: s for name, s in adapter.weights.items() if name not in replaced and layers.hold(name)}
            self._live = Copies(self._values(replaced | self.folded))
            buffers = {name: shard for name, shard in replaced.items() if shard.parameter is None}
            self._constants = Fingerprints(
                lambda: {name: shard.read() for name, shard in buffers.items()}, on_host=True
            )
            layers.forget()
            write_average()
            layers.derive()
            _refresh(adapter)
            constants = self._constants.drop_changed()
            watched = (shard for name, shard in replaced.items() if name not in constants and not layers.hold(name))
            self._sample = Fingerprints.sampling(watched)

    def _leave(self, *, keep_average: bool) -> Copies:
        with uninterrupted():
            self._adopt_writes_to_constants()
            live, self._live = self._live or Copies({}), None
            self.written.update(self._sample.changed())
            self._layers.forget()
            averaged = Copies(self._values(self.replaced) if keep_average else {})
            self._put_back(live)
            self._layers.go_back()
            _refresh(self.adapter)
        return averaged

    def _adopt_writes_to_constants(self) -> None:
        """Keeps a write to a buffer that training never moves, as when validation calibrates a threshold."""
        self.keep(written := self._constants.changed())
        for name in written:
            shard, part = self.replaced[name], self._average.parts.get(name)
            if (
                part
                and part.values.numel()
                and is_plain(live := shard.read())
                and live.shape == shard.layout.local_shape
            ):
                part.values.copy_(live.data if part.layout == shard.layout else part.layout.cut(live.data))

    def _values(self, shards: Mapping[str, Shard]) -> dict[str, Tensor]:
        values = {name: live for name, shard in shards.items() if is_plain(live := shard.read())}
        return values | {f"/gathered/{index}": copy for index, copy in enumerate(self.adapter.gathered_copies())}

    def _put_back(self, copies: Copies) -> None:
        with self.adapter.edit_weights(communicate=False):
            copied = copies.values
            shards = {name: shard for name, shard in (self.replaced | self.folded).items() if name in copied}
            copies.put_back(self._values(shards))


def _refresh(adapter: Adapter) -> None:
    if adapter.computes_with_whole_weights:
        refresh_derived_weights(adapter.module)


def _write(adapter: Adapter, average: Average) -> None:
    shards = adapter.tensors
    with adapter.edit_weights():
        vectors = [each for norm in spectral_norms(average.parts, shards) for each in _vectors(norm, average, shards)]
        for name, values in redistribute(
            average.parts, {name: shards[name].layout for name in average.parts}, average.group
        ):
            shards[name].read().data.copy_(values)
        for shard, values in vectors:
            shard.read().data.copy_(values)


def _vectors(norm: SpectralNorm, average: Average, shards: dict[str, Shard]) -> Iterator[tuple[Shard, Tensor]]:
    whole = Layout.whole(shards[norm.weight].layout.shape, average.group)
    ((_, weight),) = redistribute(average.parts, {norm.weight: whole}, average.group)
    left, right = shards[norm.left], shards[norm.right]
    return zip((left, right), singular_vectors(weight.to(left.read().device), left.read(), right.read()), strict=True)
