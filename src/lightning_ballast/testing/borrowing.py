"""Lends a module and an optimizer to a check, and gives them back as they were."""

import copy
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer


@contextmanager
def borrowed(module: nn.Module, optimizer: Optimizer) -> Iterator[None]:
    """The real objects and not copies, since a loss function may refer to them, and not all modules can be copied."""
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    plain = [value for part in module.modules() for value in vars(part).values() if isinstance(value, Tensor)]
    tensors = {*module.parameters(), *module.buffers(), *plain, *held}
    values = {
        tensor: (tensor.data, tensor.detach().clone(), _gradient(tensor), tensor.requires_grad) for tensor in tensors
    }
    attributes = [(owner, _Attributes(owner)) for owner in (*module.modules(), optimizer)]
    groups = [(group, dict(group)) for group in optimizer.param_groups]
    optimizer.state = defaultdict(dict, {key: copy.deepcopy(state) for key, state in optimizer.state.items()})
    try:
        yield
    finally:
        for owner, saved in attributes:
            saved.put_back(owner)
        for group, settings in groups:
            group.clear()
            group.update(settings)
        for tensor, (storage, value, gradient, flag) in values.items():
            tensor.data = storage
            tensor.data.copy_(value)
            if tensor.is_leaf:
                tensor.requires_grad_(flag).grad = gradient


@contextmanager
def seeded_apart() -> Iterator[None]:
    """Dropout then does the same in every run, and the caller's random numbers are not disturbed."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=gpus):
            random.seed(0)
            np.random.seed(0)
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(0)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


class _Attributes:
    """An object's attributes, and the contents of those that are dicts, lists or sets."""

    def __init__(self, owner: object) -> None:
        self._own = dict(vars(owner))
        self._contents = [
            (value, copy.copy(value)) for value in self._own.values() if isinstance(value, dict | list | set)
        ]

    def put_back(self, owner: object) -> None:
        vars(owner).clear()
        vars(owner).update(self._own)
        container: Any
        for container, contents in self._contents:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)


def _gradient(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf else None
