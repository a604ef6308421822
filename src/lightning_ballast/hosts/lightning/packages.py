"""Tells Lightning's two packages apart, and its code from the user's.

`lightning.pytorch` and `pytorch_lightning` are two copies of the same classes, and a Trainer may be of either.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, Trainer

from lightning_ballast.classes import is_a

if TYPE_CHECKING or find_spec("pytorch_lightning") is None:
    EitherCallback = Callback
else:
    import pytorch_lightning

    class EitherCallback(Callback, pytorch_lightning.Callback):
        pass


def package_of(trainer: object) -> str:
    """Which of the two a Trainer, or one of a subclass, comes from."""
    modules = (cls.__module__ for cls in type(trainer).__mro__)
    return "pytorch_lightning" if any(name.startswith("pytorch_lightning.") for name in modules) else "lightning"


def lightning_of(instance: object) -> Any:
    """That package itself."""
    return import_module("pytorch_lightning" if package_of(instance) == "pytorch_lightning" else "lightning.pytorch")


def trainer_of(module: Any) -> Trainer | None:
    """The Trainer that last ran a LightningModule. The public `trainer` raises where there is none."""
    return module._trainer if is_a(module, "LightningModule") else None


def overrides(module: object, method: str) -> bool:
    """Whether a module or a data module has its own version of one of Lightning's methods."""
    definer = next(cls for cls in type(module).__mro__ if method in vars(cls))
    return not definer.__module__.startswith(("lightning.pytorch.core", "pytorch_lightning.core"))


def is_users(hook: Any) -> bool:
    """Whether a hook comes from neither Lightning nor Ballast."""
    libraries = ("lightning.", "pytorch_lightning.", "lightning_ballast.")
    return not str(getattr(hook, "__module__", "")).startswith(libraries)
