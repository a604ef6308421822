"""Changes someone else's objects for a while: it wraps methods, switches flags and hooks modules.

No feature wraps a method. The manual's page on the architecture lists each one that is wrapped.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch

Around = Callable[..., Any]
"""It is given the method, and then that method's arguments."""


class Wrapper:
    """Stands in a method's place for all its subscribers. The latest one is the outermost."""

    __wrapped__: Callable[..., Any]

    def __init__(self, owner: object, name: str) -> None:
        # A loss scaler reads the signature of `step`, and a scheduler looks for its own mark on it.
        update_wrapper(self, getattr(owner, name))
        self.replaced = vars(owner).get(name)
        self.subscribers: list[Around] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.__wrapped__
        for around in self.subscribers:
            call = partial(around, call)
        return call(*args, **kwargs)

    def __get__(self, instance: object, _: type) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __getstate__(self) -> dict[str, Any]:
        """Keeps only the lasting patches, since a copy of the owner is no part of the run."""
        return vars(self) | {"subscribers": [each for each in self.subscribers if isinstance(each, LastingPatch)]}


class LastingPatch(partial[Any]):
    """A subscriber that stays after the run, because a later save needs it."""


@contextmanager
def intercepted(owner: object, name: str, around: Around) -> Iterator[None]:
    """Inside the block, `owner.name(...)` runs `around(the_method, ...)`. An object's class is left alone."""
    wrapper = _wrapper_of(owner, name)
    wrapper.subscribers.append(around)
    try:
        yield
    finally:
        wrapper.subscribers.remove(around)
        # Someone may have wrapped the wrapper in turn, and then it has to stay.
        if not wrapper.subscribers and vars(owner).get(name) is wrapper:
            _set(owner, name, wrapper.replaced)


@contextmanager
def all_intercepted(patches: Iterable[tuple[object, str, Around]]) -> Iterator[None]:
    with ExitStack() as blocks:
        for patch in patches:
            blocks.enter_context(intercepted(*patch))
        yield


def patch_for_good(owner: object, name: str, around: Around, *arguments: Any) -> None:
    """From now on, `owner.name(...)` runs `around(*arguments, the_method, ...)`. It replaces an earlier such patch."""
    wrapper = _wrapper_of(owner, name)
    passing = [each for each in wrapper.subscribers if not isinstance(each, LastingPatch)]
    wrapper.subscribers = [LastingPatch(around, *arguments), *passing]


def unpatched(method: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the method without Ballast's subscribers."""
    return method.__wrapped__ if isinstance(method, Wrapper) else method


def _wrapper_of(owner: object, name: str) -> Wrapper:
    if not isinstance(wrapper := vars(owner).get(name), Wrapper):
        _set(owner, name, wrapper := Wrapper(owner, name))
    return wrapper


def _set(owner: object, name: str, value: object) -> None:
    """Sets an attribute, or removes it for None. It avoids `__setattr__`, which may pass it on to another object."""
    if isinstance(owner, type) and value is None:
        delattr(owner, name)
    elif isinstance(owner, type):
        setattr(owner, name, value)
    elif value is None:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value


def set_requires_grad(parameter: torch.Tensor, flag: bool) -> None:
    """Sets the flag. A ZeRO-3 parameter that was last gathered in inference mode takes it only in that mode."""
    with torch.inference_mode(parameter.is_inference()):
        parameter.requires_grad_(flag)


@contextmanager
def switched(parameters: Iterable[Any], *, on: bool) -> Iterator[None]:
    """Sets `requires_grad` inside the block, so that an engine takes these parameters for trainable or for frozen."""
    changed = [parameter for parameter in parameters if parameter.requires_grad != on]
    for parameter in changed:
        set_requires_grad(parameter, on)
    try:
        yield
    finally:
        for parameter in changed:
            set_requires_grad(parameter, not on)


class ModuleHook:
    """Calls `action()`, but not inside compiled code. A copy of it, made with a copy of the model, does nothing."""

    def __init__(self, action: Callable[[], None] | None = None) -> None:
        self._action = action

    def __call__(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and self._action is not None:
            self._action()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (nullcontext(), "__exit__")  # It takes any arguments, and names no class of Ballast's.
