"""Recognises a library's classes by name, where they must not be imported or exist in two packages."""

from types import FunctionType, MemberDescriptorType
from typing import Any

_LIBRARIES = (
    *("lightning", "pytorch_lightning", "lightning_fabric", "torch", "deepspeed"),
    *("torchmetrics", "torchdata", "torch_geometric", "transformers"),
)


def is_a(instance: object, *class_names: str) -> bool:
    """`isinstance` by name. A class of the user's that merely has the same name does not count."""
    return any(cls.__name__ in class_names and _is_a_librarys(cls) for cls in type(instance).__mro__)


def is_exactly(instance: object, class_name: str) -> bool:
    """Whether its class is a library's class of that name, and no subclass of that."""
    return type(instance).__name__ == class_name and _is_a_librarys(type(instance))


def has_method_of(instance: object, class_name: str, method: str) -> bool:
    """Whether its class takes that method from a library's class of that name."""
    definer = next((cls for cls in type(instance).__mro__ if method in vars(cls)), object)
    return definer.__name__ == class_name and _is_a_librarys(definer)


def _is_a_librarys(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _LIBRARIES


def attributes_of(owner: object) -> dict[str, Any] | None:
    """It goes past any `__getattribute__` of the user's. Functions and classes have none that count."""
    if not type(owner).__dictoffset__ or issubclass(type(owner), FunctionType | type):
        return None
    try:
        return object.__getattribute__(owner, "__dict__")
    except Exception:  # A proxy may have no target yet, and from Python 3.12 on a `TypeVar` hides its attributes.
        return None


def slots_of(kind: type) -> list[MemberDescriptorType]:
    """The `__slots__` of a class and of its bases."""
    declaring = [vars(base) for base in kind.__mro__ if vars(base).get("__slots__")]
    return [each for members in declaring for each in members.values() if type(each) is MemberDescriptorType]
