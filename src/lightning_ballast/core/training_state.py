"""The former place of `ForwardState`, from which `callbacks/resume` still imports it."""

from lightning_ballast.state import ForwardState

__all__ = ["ForwardState"]
