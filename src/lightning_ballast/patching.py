"""Ways into a run where Lightning offers no callback hook."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch


@contextmanager
def intercepted(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, `owner.name(...)` runs `around(the_method, ...)`. The class is left alone."""
    own, method = vars(owner).get(name), getattr(owner, name)
    active = True

    @wraps(method)
    def interceptor(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs) if active else method(*args, **kwargs)

    vars(owner)[name] = interceptor
    try:
        yield
    finally:
        active = False  # someone may have wrapped the interceptor in turn, and then it has to stay
        if vars(owner).get(name) is interceptor:
            del vars(owner)[name]
            if own is not None:
                vars(owner)[name] = own


class BriefPatches:
    """As `intercepted`, for patches that come and go in every step, and that no one wraps in turn."""

    def __init__(self, patches: Iterable[tuple[object, str, Callable[..., Any]]]) -> None:
        self._patches = patches
        self._earlier: list[tuple[dict[str, Any], str, Any]] = []

    def __enter__(self) -> None:
        for owner, name, around in self._patches:
            attributes, method = owner.__dict__, getattr(owner, name)
            self._earlier += [(attributes, name, attributes.get(name))]
            patch = attributes[name] = partial(around, method)
            # A loss scaler reads the signature of `step`, and a scheduler looks for its own mark on it.
            patch.__dict__ |= getattr(method, "__dict__", {}) | {"__wrapped__": method}

    def __exit__(self, *_: object) -> None:
        for attributes, name, own in self._earlier[::-1]:
            if own is None:
                del attributes[name]
            else:
                attributes[name] = own


@contextmanager
def intercepted_in_class(owner: type, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """For objects that are made out of reach. Their method runs `around(the_function, the_object, ...)`."""
    function = vars(owner)[name]
    setattr(owner, name, lambda *args, **kwargs: around(function, *args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, name, function)


class LastingPatch(partial[Any]):
    """A method that stays replaced after a run, because a later save needs it. The architecture page lists each."""


def patch_for_good(owner: object, name: str, around: Callable[..., Any], *arguments: Any) -> None:
    """From now on, `owner.name(...)` runs `around(*arguments, the_method, ...)`. It replaces an earlier such patch."""
    current = getattr(owner, name)
    method = current.args[-1] if isinstance(current, LastingPatch) else current
    vars(owner)[name] = LastingPatch(around, *arguments, method)


def set_requires_grad(parameter: torch.Tensor, flag: bool) -> None:
    """A ZeRO-3 parameter that was last gathered in inference mode takes the flag only in that mode."""
    with torch.inference_mode(parameter.is_inference()):
        parameter.requires_grad_(flag)


@contextmanager
def switched(parameters: Iterable[Any], *, on: bool) -> Iterator[None]:
    """An engine takes these parameters for trainable, or for frozen, inside the block."""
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

    def __reduce__(self) -> tuple[type["ModuleHook"], tuple[()]]:
        return ModuleHook, ()
