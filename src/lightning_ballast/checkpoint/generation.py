"""The generation config of a Hugging Face model, such as its stop tokens. Neither its weights nor its config has it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from lightning_ballast import names
from lightning_ballast.classes import is_a

KEY = "ballast_generation_configs"


def generation_entries(root: nn.Module) -> dict[str, Any]:
    """What to add to a checkpoint. That is nothing for most models."""
    found = {}
    for name, module in names.named_modules(root):
        if is_a(config := vars(module).get("generation_config"), "GenerationConfig"):
            with suppress(TypeError, ValueError):  # A setting that JSON cannot hold must not cost the checkpoint.
                found[name] = {"json": config.to_json_string(), "source": str(getattr(module, "name_or_path", ""))}  # type: ignore[union-attr]
    return {KEY: found} if found else {}


def recorded_generation(contents: Mapping[str, Any], module: str | None) -> Mapping[str, str] | None:
    """That of the outermost model in `module`."""
    start = f"{module.rstrip('.')}." if module else ""
    return next((each for name, each in contents.get(KEY, {}).items() if f"{name}.".startswith(start)), None)
