"""`lightning.pytorch` and `pytorch_lightning` are two copies of the same classes, and a Trainer may be of either."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from lightning.pytorch import Callback

if TYPE_CHECKING or find_spec("pytorch_lightning") is None:
    EitherCallback = Callback
else:
    import pytorch_lightning

    class EitherCallback(Callback, pytorch_lightning.Callback):
        pass


def is_a(instance: object, *class_names: str) -> bool:
    """`isinstance` by name."""
    return any(cls.__name__ in class_names for cls in type(instance).__mro__)


def overrides(module: object, method: str) -> bool:
    """Whether a module or a data module has its own version of one of Lightning's methods."""
    definer = next(cls for cls in type(module).__mro__ if method in vars(cls))
    return not definer.__module__.startswith(("lightning.pytorch.core", "pytorch_lightning.core"))
