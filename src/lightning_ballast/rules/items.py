"""How many items a batch's loss is the mean of."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_ballast import names
from lightning_ballast.arguments import Count, whole_number
from lightning_ballast.errors import ConfigurationError


@dataclass
class LabelCount:
    """Counts the labels that a loss does not ignore. It is a `weight` for `GlobalBatch`.

    Args:
        field: The labels' key, attribute or index in the batch, or a path of these with dots.
        ignore_index: The label that the loss leaves out.
        shift: How many labels at the start of each sequence are never predicted. It is 1 for a causal model that
            shifts its labels itself, as Hugging Face's do.

    Examples:
        >>> import torch
        >>> batch = {"labels": torch.tensor([[5, 6, -100], [-100, 7, 8]])}
        >>> LabelCount()(batch), LabelCount(shift=1)(batch)
        (tensor(4), tensor(3))
    """

    field: int | str = "labels"
    ignore_index: int = -100
    shift: Count = 0

    def __post_init__(self) -> None:
        if type(self.field) not in (int, str):
            raise ConfigurationError(f"`field` must be a name such as 'labels', or an index; got {self.field!r}.")
        self.ignore_index = whole_number("ignore_index", self.ignore_index, at_least=-(2**63))
        self.shift = whole_number("shift", self.shift, at_least=0)

    def __call__(self, batch: Any) -> Tensor:
        """Returns the count, on the labels' device."""
        labels = batch
        for part in str(self.field).split("."):
            labels = self._part_of(labels, part)
        if not isinstance(labels, Tensor):
            raise ConfigurationError(
                f"The batch's field {self.field!r} holds a {type(labels).__name__}. Name the tensor of labels."
            )
        return ((labels[..., int(self.shift) :] if self.shift else labels) != self.ignore_index).sum()

    def _part_of(self, batch: Any, part: str) -> Any:
        try:
            if part.removeprefix("-").isdecimal() and not isinstance(batch, Tensor):
                return batch[int(part)]
            return batch[part] if isinstance(batch, Mapping) else getattr(batch, part)
        except (LookupError, AttributeError, TypeError):
            keys = f" with {names.listed(map(repr, batch), 10)}" if isinstance(batch, Mapping) else ""
            raise ConfigurationError(
                f"The batch has no labels at {self.field!r}: it is a {type(batch).__name__}{keys}. Give their key or "
                "index, as in `weight=lb.rules.LabelCount(1)`."
            ) from None
