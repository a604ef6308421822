"""The `requires_grad` flags that a run changes."""

from torch import Tensor

from lightning_ballast.patching import set_requires_grad
from lightning_ballast.strategy import Adapter
from lightning_ballast.strategy.versions.of_torch import show_flags_to_compiled_code


class FrozenFlags:
    """The `requires_grad` flags that a run has switched off, and will switch on again."""

    def __init__(self) -> None:
        self.switched_off: dict[str, Tensor] = {}
        """The parameters by name. What the user had frozen already is not among them."""

    def freeze_only(self, adapter: Adapter, frozen: frozenset[str]) -> None:
        """Freezes these, and thaws all else that it has switched off. Call it between steps, on all ranks."""
        flags = {name: True for name in self.switched_off if name not in frozen}
        flags |= {name: False for name in frozen if adapter.weights[name].trainable}
        for name, flag in flags.items():
            if flag:
                del self.switched_off[name]
            else:
                self.switched_off[name] = adapter.parameters[name]
        adapter.set_trainable(flags)

    def reassert(self) -> list[str]:
        """Switches off what other code has switched on again, and returns its names. The engine never knew of it."""
        switched_on = [name for name, parameter in self.switched_off.items() if parameter.requires_grad]
        for name in switched_on:
            set_requires_grad(self.switched_off[name], False)
        return switched_on

    def restore(self) -> None:
        """Switches all flags on again. It leaves the engine alone, so it needs no other rank."""
        for parameter in self.switched_off.values():
            set_requires_grad(parameter, True)
        if self.switched_off:
            show_flags_to_compiled_code()
        self.switched_off = {}
