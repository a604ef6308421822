"""How large a batch is, and how the ranks share a global one."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_ballast.errors import ConfigurationError
from lightning_ballast.strategy.group import Group


def batch_length(batch: Any) -> int | None:
    """The length of its first tensor. A batch of graphs is asked instead, since its tensors count nodes or edges."""
    if hasattr(type(batch), "num_graphs"):  # It looks at the class, since a dict's `__getattr__` may raise anything.
        return batch.num_graphs
    if isinstance(batch, Tensor):
        return batch.size(0) if batch.ndim else 1
    parts: Iterable[Any] = ()
    if isinstance(batch, Mapping):
        parts = batch.values()
    elif is_dataclass(batch):
        parts = (getattr(batch, field.name) for field in fields(batch))
    elif isinstance(batch, Iterable) and not isinstance(batch, str | bytes | Iterator):
        parts = batch
    return next((length for part in parts if (length := batch_length(part))), None)


def gather_batch(tensor: Any, share: int, group: Group) -> Tensor:
    """Joins all ranks' shares along the first dimension, in which they may differ. Gradients flow back."""
    local = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    if not group.has_peers():
        return local
    local = torch.atleast_1d(local)
    facts = group.gather(torch.tensor([share, len(local), hash(tuple(local.shape[1:])) % 2**31])).tolist()
    if len({rest for _, _, rest in facts}) > 1:
        raise ConfigurationError(
            f"The ranks' values differ beyond their first dimension; this rank has {tuple(local.shape)}. "
            "Pad or pool them to one shape before gathering."
        )
    lengths = {owner: length for owner, length, _ in facts}
    start = sum(length for owner, length in lengths.items() if owner < share)
    holders = [rank for rank, (owner, _, _) in enumerate(facts) if owner == share]
    gathered = _Gather.apply(local.to(group.device), group, start, sum(lengths.values()), holders)
    return gathered.to(local.device)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: Tensor, group: Group, start: int, total: int, holders: list[int]) -> Tensor:
        context.group, context.rows, context.holders = group, slice(start, start + len(local)), holders
        whole = local.new_zeros((total, *local.shape[1:]))
        if group.rank == holders[0]:
            whole[context.rows] = local
        group.sum_(whole.view(-1).view(torch.uint8))  # one rank fills each byte
        return whole

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Each rank's loss depends on this rank's rows, and the engine will average over the shares.
        summed = context.group.sum_(gradient.clone(memory_format=torch.contiguous_format))
        return summed[context.rows] / len(context.holders), None, None, None, None
