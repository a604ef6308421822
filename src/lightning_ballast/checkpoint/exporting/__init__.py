"""Writes a checkpoint's weights in a form that needs no Ballast."""

from dataclasses import dataclass
from typing import Any

import torch

from lightning_ballast import arguments, log, names
from lightning_ballast.checkpoint.contents import (
    PathLike,
    averaged_weights,
    has_an_average,
    live_weights,
)
from lightning_ballast.checkpoint.exporting import output, pretrained
from lightning_ballast.checkpoint.exporting.output import check_output
from lightning_ballast.checkpoint.exporting.weights import Selection
from lightning_ballast.checkpoint.latest import checkpoint_at
from lightning_ballast.checkpoint.readers import read_checkpoint
from lightning_ballast.checkpoint.state import recorded_generation
from lightning_ballast.checkpoint.stored_averages import MAX_MISFIT
from lightning_ballast.errors import ConfigurationError

DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Export:
    """What `save_averaged` has written."""

    tensors: int
    step: int | None
    live: bool = False


def save_averaged(
    checkpoint: PathLike,
    destination: PathLike,
    *,
    module: str | None = None,
    dtype: str | torch.dtype | None = None,
    live: bool = False,
    name: str | None = None,
    sigma_rel: float | None = None,
    snapshots: PathLike | None = None,
    max_misfit: float = MAX_MISFIT,
    config: Any = None,
    model_class: str | type | None = None,
    adapter_config: Any = None,
    merge: bool = False,
    max_shard_size: int | str = "5GB",
    force: bool = False,
) -> Export:
    """Does what `ballast export` does. Call it in one process.

    It writes the average, or the live weights if the checkpoint has none. A .safetensors file holds a tied weight
    under each of its names, and only a .ckpt keeps prefixes such as `_orig_mod`. What DeepSpeed's
    `exclude_frozen_parameters` has left out is missing from the export too, so load that with `strict=False`.

    A Hugging Face folder gets the generation config that the model had in the run, unless `config` is another folder
    that has one. For a model with code of its own, pass `config` and `model_class` as objects.

    Args:
        checkpoint: The path or URL of any engine's checkpoint, or of a run's folder for its newest.
        destination: A path or URL that ends in .safetensors, or in .ckpt for `load_from_checkpoint`. With `config`
            or `adapter_config` it is a folder for `from_pretrained`.
        module: Export only this submodule, with names that start inside it.
        dtype: That of all floats. By default an average and a merge are in float32.
        live: Write the live weights, even if there is an average. Under ZeRO-1/2/3 they are the optimizer's fp32 copy.
        name: That of one `EMA` among several. By default, the one that evaluates.
        sigma_rel: Rebuild the average of this width from a `PostHocEMA`.
        snapshots: That callback's folder, if it has moved.
        max_misfit: The share by which a rebuild may weight the steps otherwise than that width does.
        config: A transformers config, or the folder or model name that has it. By default, an adapter's base model.
        model_class: A class of transformers, or its name. By default, the architecture that the config names.
        adapter_config: A peft config, or the folder that has it. The export then holds the adapter alone.
        merge: Write the base model with the adapter merged into it. A base that the checkpoint lacks is loaded from
            `config`, or else from the model that the adapter names.
        max_shard_size: A larger model is split into several files, with an index.
        force: Overwrite `destination`. A folder keeps its other files, such as the tokenizer's.

    Returns:
        The number of `tensors` that were written, their `step`, and whether they are the `live` weights.

    Raises:
        CheckpointError: The checkpoint is damaged, or does not hold the weights that were asked for.
        ConfigurationError: `destination` exists, or an argument does not fit the checkpoint.
        StorageError: `destination` cannot be written, or a store cannot be reached.
    """
    source = checkpoint_at(arguments.location("checkpoint", checkpoint))
    out = arguments.location("destination", destination)
    if dtype is not None:
        dtype = getattr(torch, arguments.choice("dtype", str(dtype).removeprefix("torch."), DTYPES))
    is_folder = config is not None or adapter_config is not None
    if arguments.flag("merge", merge) and adapter_config is None:
        raise ConfigurationError("`merge` (--merge) needs the adapter's config as `adapter_config` (--adapter-config).")
    if model_class is not None and not is_folder:
        raise ConfigurationError("`model_class` (--model-class) needs the model's config as `config` (--config).")
    picks_an_average = any(each is not None for each in (name, sigma_rel, snapshots))
    if arguments.flag("live", live) and picks_an_average:
        raise ConfigurationError("`name`, `sigma_rel` and `snapshots` pick an average. Give none with `live` (--live).")
    check_output(out, source, is_folder=is_folder, force=arguments.flag("force", force))
    stored = read_checkpoint(source)
    live = live or not (picks_an_average or has_an_average(stored))
    chosen = live_weights(stored) if live else averaged_weights(stored, name, sigma_rel, snapshots, max_misfit)
    # In a 16-bit base, a merge would round much of what the adapter has learned away.
    weights = Selection(chosen, module, dtype or (torch.float32 if merge else None))
    if is_folder:
        generation = recorded_generation(stored.contents, module)
        options = pretrained.FolderOptions(config, model_class, adapter_config, merge, max_shard_size, generation)
        count = pretrained.write(weights, out, options)
    elif out.name.endswith(".safetensors"):
        count = output.write_safetensors(weights, out)
    else:
        count, left_out = output.write_checkpoint(weights, out, stored)
        if left_out:
            log.warning(
                f"The export has left out {names.listed(left_out)}, which only pickled code could rebuild, or which "
                "hold a URL's secret. "
                "Pass such hyperparameters to `load_from_checkpoint`."
            )
    return Export(count, stored.contents.get("global_step"), live)
