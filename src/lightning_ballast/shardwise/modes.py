"""Layers that derive something from their weights when `train` or `eval` is called.

loralib folds its adapters into the base weight in `eval()`, and some attention layers cache their biases. Other weights
may come and go only while such a layer holds nothing that is derived, which is in training mode.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from lightning_ballast import names
from lightning_ballast.classes import is_a

_SIMPLE = (bool, int, float, str, Tensor, type(None))
_WHOLE_MODELS = ("LightningModule", "PreTrainedModel")
"""Their `train` does other things, such as to switch an optimizer."""


class DerivingLayers:
    """Those layers around the weights that will change. Make it beforehand, since it notes how they were."""

    def __init__(self, root: nn.Module, changing: Collection[str]) -> None:
        around = {path for name in changing for path in ("", *names.paths_to(name))}
        self._layers = {
            layer: path
            for path, layer in names.named_modules(root)
            if path in around and type(layer).train is not nn.Module.train and not is_a(layer, *_WHOLE_MODELS)
        }
        self._paths = set(self._layers.values())
        self._before = {part: dict(vars(part)) for layer in self._layers for part in layer.modules()}
        self._touched: set[tuple[nn.Module, str]] = set()
        self._modes: dict[nn.Module, bool] = {}

    def hold(self, name: str) -> bool:
        """Whether a weight lies inside one of them, so that a change of mode may round it."""
        return bool(self._paths) and not self._paths.isdisjoint(("", *names.paths_to(name)))

    def settle(self) -> None:
        """Has those in training mode undo what they have derived. Lightning sets that flag without calling `train`."""
        self._modes = {part: part.training for part in self._before}
        self._call_train({layer: True for layer in self._layers if layer.training})

    def forget(self) -> None:
        """Has them undo what they have derived."""
        self._modes = {part: part.training for part in self._before}
        self._call_train(dict.fromkeys(self._layers, True))

    def derive(self) -> None:
        """Has them derive again. Call it after `forget`, once other weights are in."""
        self._call_train({layer: False for layer in self._layers if not self._modes[layer]})

    def go_back(self) -> None:
        """Restores what they had derived. Call it after `forget`, once the first weights are back to the bit."""
        for part, key in self._touched:
            if key != "training" and isinstance(value := self._before[part].get(key, ...), _SIMPLE):
                vars(part)[key] = value
        # The user's own change of mode in between holds for these weights too.
        now = self._modes
        self._call_train({each: now[each] for each in self._layers if now[each] != self._before[each]["training"]})

    def _call_train(self, modes: dict[nn.Module, bool]) -> None:
        attributes: dict[nn.Module, dict[str, Any]] = {part: dict(vars(part)) for part in self._before}
        for layer, mode in modes.items():
            layer.train(mode)
        for part, earlier in attributes.items():
            self._touched.update((part, key) for key, value in vars(part).items() if earlier.get(key) is not value)
            part.training = self._modes[part]


@torch.no_grad()
def refresh_derived_weights(root: nn.Module) -> None:
    """Recomputes the `weight` that torch's older reparametrizations set in a forward. Pruning reads it outside."""
    for module in root.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                setattr(module, hook.name, hook.compute_weight(module, do_power_iteration=False))
            elif isinstance(hook, BasePruningMethod | WeightNorm):
                hook(module, ())
