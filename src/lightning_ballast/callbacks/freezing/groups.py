"""Parameter groups whose learning rate falls from layer to layer, as in ULMFiT, ELECTRA and BEiT."""

from typing import Any

from torch import nn

from lightning_ballast import arguments, log, names
from lightning_ballast.callbacks.freezing.parts import ModelParts
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.loops.models import users_model
from lightning_ballast.strategy import Group, ShardedModel


def layerwise_groups(
    model: nn.Module,
    layers: arguments.Parts,
    *,
    lr: float,
    decay: float = 1.0,
    no_weight_decay: str | list[str] | tuple[str, ...] = (),
) -> list[dict[str, Any]]:
    """Makes an optimizer's groups. Call it in `configure_optimizers`, where the engine has wrapped the model.

    What is in no layer, such as the head, gets `lr`. The top layer gets `lr * decay`, the next `lr * decay**2`, and
    so on. A weight that is in two layers goes with the lower one. What has `requires_grad=False` is left out.

    Args:
        model: The model, wrapped or not. Names are those of the unwrapped one.
        layers: A name, or a list from the bottom up. A pattern such as "blocks.*" stands for its matches, in the
            model's order. An inner list is one layer.
        lr: The rate at the top.
        decay: The factor from one layer to the one below it.
        no_weight_decay: Names or patterns of parameters that get `weight_decay=0`, in groups of their own.

    Returns:
        The groups from the bottom up. Each has a `name`, which `LearningRateMonitor` shows.

    Raises:
        ConfigurationError: An argument is wrong, a name matches nothing, or no layer has anything to train.

    Examples:
        >>> model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
        >>> [(group["name"], group["lr"]) for group in layerwise_groups(model, "[01]", lr=1.0, decay=0.5)]
        [('0', 0.25), ('1', 0.5), ('rest', 1.0)]
    """
    lr, decay = arguments.number("lr", lr, above=0), arguments.number("decay", decay, above=0, at_most=1)
    if not isinstance(model, nn.Module):
        raise ConfigurationError(f"`model` must be the module itself, whose parameters have names; got {model!r}.")
    sharded = ShardedModel(users_model(model), Group.alone())
    parts, parameters = ModelParts(sharded), sharded.parameters
    patterns = arguments.patterns("no_weight_decay", no_weight_decay)
    undecayed = frozenset().union(*(parts.select(pattern, argument="no_weight_decay") for pattern in patterns))

    left = {name: place for place, (name, parameter) in enumerate(parameters.items()) if parameter.requires_grad}
    stack: list[tuple[str, list[str]]] = []
    for layer in parts.in_order(arguments.parts("layers", layers), argument="layers"):
        if any(name in parameters for name in layer.contents):  # A frozen layer keeps its place, and a ReLU has none.
            stack.append((layer.label, sorted((name for name in layer.contents if name in left), key=left.__getitem__)))
            for name in stack[-1][1]:
                del left[name]
    if not any(held for _, held in stack):
        raise ConfigurationError(f"`layers` is {layers!r}, where nothing trains. Name layers with parameters that do.")

    groups = []
    for place, (label, held) in enumerate([*stack, ("rest", list(left))]):
        rate = lr * decay ** (len(stack) - place)
        if usual := [parameters[name] for name in held if name not in undecayed]:
            groups.append({"params": usual, "lr": rate, "name": label})
        if exempt := [parameters[name] for name in held if name in undecayed]:
            groups.append({"params": exempt, "lr": rate, "name": f"{label}/no_weight_decay", "weight_decay": 0.0})
    if decay < 1:
        rest = f" The rest gets {lr:.3g}: {names.summarised(left, parameters)}." if left else ""
        log.info(f"The rate rises from {groups[0]['lr']:.3g} to {lr * decay:.3g} over {len(stack)} layers.{rest}")
    return groups
