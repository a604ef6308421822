"""Notices updates of the weights that no phase is told of, and so could not clip, judge or average."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from lightning_ballast import names
from lightning_ballast.strategy import Adapter
from lightning_ballast.strategy.fingerprints import Fingerprints
from lightning_ballast.strategy.shard import local_values

_BATCHES_OF_EVIDENCE = 2


def trains_the_model(optimizer: Optimizer, adapter: Adapter) -> bool:
    """Whether a step of it would now update one of the model's parameters."""
    own = {id(parameter) for parameter in adapter.parameters.values()}
    held = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return any(id(parameter) in own and parameter.grad is not None for parameter in held)


@dataclass
class _Sighting:
    first_batch: object
    began_with_state: bool
    has_lasting_state: bool = False


class ForeignOptimizers:
    """The optimizers that the module steps by itself. The host does not hold them, and so does not save them."""

    def __init__(self) -> None:
        self._seen: WeakKeyDictionary[Optimizer, _Sighting] = WeakKeyDictionary()

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(self._seen)

    def note_step(self, optimizer: Optimizer, batch: object) -> None:
        """Notes a step that is about to be taken. `batch` tells one batch from another."""
        has_state = any(not isinstance(each, dict) or each for each in getattr(optimizer, "state", {}).values())
        sighting = self._seen.setdefault(optimizer, _Sighting(batch, has_state))
        sighting.has_lasting_state |= has_state and batch != sighting.first_batch

    def with_state_from_this_run(self) -> list[Optimizer]:
        """Those that began with no state, and carry some from batch to batch. An inner loop's optimizer does not."""
        return [each for each, seen in self._seen.items() if seen.has_lasting_state and not seen.began_with_state]


class HandWrittenUpdates:
    """Notices updates that no optimizer makes. It rests for good once a step has been announced.

    Code may well edit weights between steps, to clamp or to normalise them. What gives an update away is that the
    weights move after a backward, and that its gradients are then thrown away.
    """

    def __init__(self, adapter: Adapter, refuse: Callable[[str], None]) -> None:
        self._adapter, self._refuse = adapter, refuse
        self._has_seen_a_step = False
        self._sample: Fingerprints | None = None
        self._found_no_gradients = False
        self._evidence = 0

    def note_step(self) -> None:
        self._has_seen_a_step, self._sample = True, None

    def before_backward(self) -> None:
        if self._sample is None and not self._has_seen_a_step:
            trained = [shard for shard in self._adapter.weights.values() if shard.trainable]
            self._sample = Fingerprints.sampling(trained)
            gradients = (self._adapter.parameters[shard.name].grad for shard in trained)
            self._found_no_gradients = not any(
                each is not None and local_values(each).abs().sum() > 0 for each in gradients
            )

    def check_last_batch(self) -> None:
        """Refuses them once there is enough evidence of such updates. Call it before each batch, on all ranks."""
        if self._has_seen_a_step:
            return
        moved, self._sample = [] if self._sample is None else self._sample.changed(), None
        has_moved, accumulates = self._adapter.group.any([bool(moved), not self._found_no_gradients])
        self._evidence = self._evidence + 1 if has_moved and not accumulates else 0
        if self._evidence >= _BATCHES_OF_EVIDENCE:
            self.note_step()
            self._refuse(
                f"{names.listed(moved, 3) or 'The weights'} changed after a backward, but no optimizer step was "
                f"announced, so nothing would ever be clipped, skipped or averaged."
            )
