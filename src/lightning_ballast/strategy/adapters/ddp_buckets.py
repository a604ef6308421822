"""The layout of DDP's buckets, which decides the last bits of a sum over three or more ranks.

DDP lays them out anew after its first backward, in the order in which the gradients came. So a restarted run would
reduce its first step in another layout than the run that went on.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ballast.strategy.versions import require


class BucketOrder:
    """Notes that order, and shows it to the reducer of a resumed run, by a backward of zeros."""

    def __init__(self) -> None:
        self._noted: dict[str, None] = {}
        self._saved: Sequence[str] = ()
        self._parameters: Mapping[str, Tensor] = {}
        self._hooks = ExitStack()

    @property
    def names(self) -> list[str]:
        return list(self._saved or self._noted)

    def follow(self, wrapper: Any, parameters: Mapping[str, Tensor], saved: Sequence[str] = ()) -> None:
        """Call it on all ranks, between steps, for each new reducer. The `saved` order holds until a backward."""
        self.close()
        self._noted, self._saved, self._parameters = {}, saved or self._saved, parameters
        if not _can_be_shown_zeros(wrapper, parameters):
            return
        for name, parameter in parameters.items():
            self._hooks.callback(parameter.register_post_accumulate_grad_hook(partial(self._note, name)).remove)
        if parameters.keys() == set(self._saved):
            _reduce_zeros(wrapper, [parameters[name] for name in self._saved])

    def after_backward(self) -> None:
        self._saved = ()
        if len(self._noted) == len(self._parameters):
            self.close()

    def close(self) -> None:
        self._hooks.close()

    def _note(self, name: str, _: Tensor) -> None:
        self._noted.setdefault(name)


def _can_be_shown_zeros(wrapper: Any, parameters: Mapping[str, Tensor]) -> bool:
    """Whether the wrapper reorders its buckets, and a further backward would change nothing else."""
    require(wrapper, "_delay_all_reduce_params", "_use_python_reducer")
    is_special = wrapper.find_unused_parameters or wrapper.static_graph or wrapper._delay_all_reduce_params
    has_state = any(state is not None and not isinstance(state, dist.ProcessGroup) for _, state in wrapper._comm_hooks)
    are_plain = all(each.requires_grad and not hasattr(each, "_in_backward_optimizers") for each in parameters.values())
    return are_plain and not (is_special or has_state or wrapper._use_python_reducer)


def _reduce_zeros(wrapper: Any, parameters: Sequence[Tensor]) -> None:
    require(wrapper.reducer, "prepare_for_backward")
    gradients = [parameter.grad for parameter in parameters]
    wrapper.reducer.prepare_for_backward([])
    for parameter in parameters:
        parameter.grad = None
        torch.autograd.backward(parameter, torch.zeros_like(parameter))
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
