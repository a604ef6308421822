"""Recognises classes that must not be imported, or that exist in two packages."""


def is_a(instance: object, *class_names: str) -> bool:
    """`isinstance` by name."""
    return any(cls.__name__ in class_names for cls in type(instance).__mro__)
