"""The former place of `ModuleState`, from which `callbacks/resume` still imports it."""

from lightning_ballast import state
from lightning_ballast.state import with_extra_state

__all__ = ["ModuleState", "with_extra_state"]


class ModuleState(state.ModuleState):
    tensors = state.ModuleState.large_tensors
