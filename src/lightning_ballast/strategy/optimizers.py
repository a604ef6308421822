"""What can be told about an optimizer from outside."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_WELL_KNOWN = ("torch.", "deepspeed.ops.adam.")


def is_well_known(optimizer: Optimizer) -> bool:
    """Whether it is torch's own, or DeepSpeed's Adam.

    Those keep all their state with the parameters, alike on all ranks, and leave alone what has no gradient.
    """
    return type(optimizer).__module__.startswith(_WELL_KNOWN)


def with_wrapped(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, followed by those that it holds, as Lookahead, SAM and `ZeroRedundancyOptimizer` do."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            members = (
                value if isinstance(value, list | tuple) and value and isinstance(value[0], Optimizer) else [value]
            )
            found.extend(each for each in members if isinstance(each, Optimizer) and each not in found)
    return found


@contextmanager
def hiding(optimizer: Optimizer, hidden: Collection[Tensor]) -> Iterator[None]:
    """Takes tensors out of the groups of an optimizer that may take a missing gradient for zero, as Muon does."""
    members = [each for each in with_wrapped(optimizer) if not is_well_known(each)]
    groups = {id(group): group for each in members for group in each.param_groups}
    held = [(group, group["params"]) for group in groups.values()]
    stand_ins = []
    try:
        for group, tensors in held:
            group["params"] = [tensor for tensor in tensors if tensor not in hidden]
            if tensors and not group["params"]:  # Some optimizers ask a group's first tensor for its device.
                stand_ins.append(_tiny_like(tensors[0]))
                group["params"].append(stand_ins[-1])
        yield
    finally:
        for group, tensors in held:
            group["params"] = tensors
        for each in members:
            for stand_in in stand_ins:
                each.state.pop(stand_in, None)


def _tiny_like(tensor: Any) -> Tensor:
    return tensor.new_zeros([1] * tensor.ndim)
