"""Puts an average into the model, for a while or for good."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor

from lightning_ballast.shardwise.average import Average
from lightning_ballast.shardwise.buckets import slices
from lightning_ballast.shardwise.transfer import Part, deliver
from lightning_ballast.strategy import Adapter, Shard


def overwrite(adapter: Adapter, average: Average) -> None:
    with adapter.edit_weights():
        for shard, values in _delivered(adapter, average):
            shard.read().data.copy_(values)


def live_values(adapter: Adapter, but: Collection[str]) -> Average:
    """The model's own tensors, but for some, in the form that `overwrite` takes."""
    shards = adapter.tensors
    return Average(adapter.group, {n: Part(s.layout, s.read().data) for n, s in shards.items() if n not in but})


class Swap:
    """Going in may be a collective. Coming out never is, so a rank that fails alone still gets its weights back.

    Where the average is laid out and typed like the weights, the two trade places. Other live values wait in host
    memory, so a swap takes no more than a bucket of the accelerator's memory.
    """

    def __init__(self, adapter: Adapter, average: Average) -> None:
        self.adapter = adapter
        self._average = average
        self._undo = ExitStack()
        self.written_buffers: list[str] = []
        """Those that changed while the average was in. Coming out undoes that too."""
        self._active = False

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """The live weights are back inside the block, and the average is in its own storage."""
        if not self._active:
            yield
            return
        self.adapter.check_editable()
        self.swap_out()
        try:
            yield
        except Exception:
            if self.adapter.group.size == 1:  # other ranks would not be there to swap in again
                self.swap_in()
            raise
        self.swap_in()

    def swap_in(self) -> None:
        self._active = True
        try:
            with self.adapter.edit_weights():
                for copy in self.adapter.gathered_copies():
                    self._set_aside(partial(Tensor.detach, copy))
                for shard, values in _delivered(self.adapter, self._average):
                    self._put(shard, values)
        except BaseException:
            self.swap_out()
            raise

    def swap_out(self) -> None:
        if not self._active:
            return
        self._active = False
        with self.adapter.edit_weights(communicate=False):
            self._undo.close()

    def _put(self, shard: Shard, values: Tensor) -> None:
        is_own_part = values is self._average.parts[shard.name].values
        # A forward may write to a buffer, and that must not end up in the average.
        if is_own_part and shard.parameter is not None and values.dtype == shard.read().dtype:
            _exchange(shard, values)
            self._undo.callback(_exchange, shard, values)
        else:
            self._set_aside(shard.read)
            shard.read().data.copy_(values)
            if shard.parameter is None:
                self._undo.callback(self._note_write, shard, shard.read().data.to("cpu", copy=True))

    def _note_write(self, shard: Shard, given: Tensor) -> None:
        now = shard.read().data.to(given)
        if now.shape == given.shape and not now.allclose(given, rtol=0, atol=0, equal_nan=True):
            self.written_buffers.append(shard.name)

    def _set_aside(self, read: Callable[[], Tensor]) -> None:
        kept = read().data.to("cpu", copy=True)

        def put_back() -> None:
            if read().shape == kept.shape:  # a buffer that has grown, such as a cache, stays as it is now
                read().data.copy_(kept)

        self._undo.callback(put_back)


def _delivered(adapter: Adapter, average: Average) -> Iterator[tuple[Shard, Tensor]]:
    shards = adapter.tensors
    targets = {name: shards[name].layout for name in average.parts}
    return ((shards[name], values) for name, values in deliver(average.parts, targets, average.group))


def _exchange(shard: Shard, values: Tensor) -> None:
    for live, average in slices(shard.read().data, values):
        held = live.clone()
        live.copy_(average)
        average.copy_(held)
