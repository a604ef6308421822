"""All that an average carries from one run to the next, and its stored form."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_ballast.checkpoint import tensors
from lightning_ballast.checkpoint.state import check_fields
from lightning_ballast.errors import UnsupportedError
from lightning_ballast.shardwise.average import Average
from lightning_ballast.strategy import Adapter

_COUNTERS = ("applied_steps", "averaged_steps", "num_updates")


@dataclass
class AverageState:
    applied_steps: int = 0
    averaged_steps: int = 0
    """The applied steps since the average began."""
    num_updates: int = 0
    aliases: dict[str, str] = field(default_factory=dict)
    """From the other names of a tied tensor to the one that it is stored under."""
    average: Average | None = None
    stored: dict[str, Any] | None = None
    """A loaded average, until `bind`: engines load callbacks either before the model is wrapped or after."""

    @classmethod
    def load(cls, state: Mapping[str, Any], owner: str) -> "AverageState":
        check_fields(state, owner, aliases=dict, average=dict | None, **dict.fromkeys(_COUNTERS, int))
        if state["average"] is not None or state["num_updates"]:
            check_fields(state["average"], owner, shapes=dict, dtypes=dict, tensors=dict)
        return cls(**{name: state[name] for name in _COUNTERS}, aliases=state["aliases"], stored=state["average"])

    @property
    def begun(self) -> bool:
        return self.average is not None or self.stored is not None

    def save(self) -> dict[str, Any]:
        """A collective, unless the average is replicated."""
        return {
            **{name: getattr(self, name) for name in _COUNTERS},
            "aliases": dict(self.aliases),
            "average": self.stored if self.average is None else tensors.store(self.average),
        }

    def bind(self, adapter: Adapter, owner: str) -> Average:
        """The average, once it is known to fit the adapter's model."""
        shards = adapter.weights | adapter.buffers
        if self.stored is not None:
            tensors.check_fit(self.stored["shapes"], shards, owner)
            self.average, self.stored = tensors.restore(self.stored, adapter.group, owner), None
        assert self.average is not None
        tensors.check_fit({name: part.layout.shape for name, part in self.average.parts.items()}, shards, owner)
        return self.average

    def check_reachable(self, adapter: Adapter) -> None:
        """Refuses a Trainer whose ranks are not those that hold the parts: it would wait for the others for ever."""
        average = self.average
        if average is not None and not average.replicated and average.group.size != adapter.group.size:
            raise UnsupportedError(
                f"The average is spread over {average.group.size} ranks, but this Trainer has {adapter.group.size}. "
                "Save a checkpoint from the first Trainer, and pass it to this one as `ckpt_path`."
            )
