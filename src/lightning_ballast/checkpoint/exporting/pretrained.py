"""An export for `from_pretrained`. The model is built without weights and given the exported ones, and saves itself."""

import copy
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from lightning_ballast import names
from lightning_ballast.checkpoint.exporting.output import publish, staging
from lightning_ballast.checkpoint.exporting.weights import Selection
from lightning_ballast.checkpoint.readers import open_file
from lightning_ballast.errors import ConfigurationError
from lightning_ballast.locations import Location, entries, is_folder

_GENERATION_CONFIG = "generation_config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_CONFIGS = ("config.json", "adapter_config.json")
_WEIGHT_FILE = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_SIZE = re.compile(r"\d+(\.\d+)?[KMGT]B", re.IGNORECASE)
_PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class FolderOptions:
    """The arguments of `save_averaged` that describe the folder."""

    config: Any
    model_class: Any
    adapter_config: Any
    merge: bool
    max_shard_size: int | str
    generation: Mapping[str, str] | None
    """The generation config that the checkpoint has recorded."""

    def __post_init__(self) -> None:
        size = self.max_shard_size
        if not (_SIZE.fullmatch(size) if isinstance(size, str) else type(size) is int and size > 0):
            raise ConfigurationError(f"`max_shard_size` (--max-shard-size) must be a size such as '5GB'; got {size!r}.")


def write(weights: Selection, out: Location, options: FolderOptions) -> int:
    """Writes the folder, and returns the number of tensors."""
    model = _Model(weights, options)
    with staging(out) as folder:
        model.load(folder)
        model.save(staged := folder / "export")
        count = len(_keys_in(staged))
        _publish_folder(staged, out)
    return count


class _Model:
    """The model that the config describes, with any adapter. Making it checks the weights' names, and reads none."""

    def __init__(self, weights: Selection, options: FolderOptions) -> None:
        self._weights, self._options = weights, options
        self._adapter: Any = None if options.adapter_config is None else _adapter_config(options.adapter_config)
        if options.merge and getattr(self._adapter, "is_prompt_learning", False):
            raise ConfigurationError(
                "A learned prompt has no weights to merge into. Export it without `merge` (--merge)."
            )
        self._is_adapter_alone = self._adapter is not None and not options.merge
        self._source = options.config or getattr(self._adapter, "base_model_name_or_path", None)
        self._config = _model_config(self._source)
        self._class = _model_class(self._config, options.model_class)
        self._keys = {names.clean(key): key for key in weights.keys}
        """From the model's keys to those of the export."""
        if self._adapter is not None and not any(key.startswith("base_model.") for key in self._keys):
            self._keys = {_PEFT_PREFIX + name: key for name, key in self._keys.items()}  # `add_adapter` made it.
        with torch.device("meta"):
            base = getattr(self._class, "from_config", self._class)(self._config)
        self._ties_of_base, self._prefix_of_base = _ties_in(base), f"{base.base_model_prefix}."
        tensors_of_base = base.state_dict(keep_vars=True)
        self._bases = (self._config.name_or_path, getattr(self._adapter, "base_model_name_or_path", None))
        self._generation = None
        if base.can_generate() and not self._is_adapter_alone:
            self._generation = _generation_config(self._source, self._bases, options.generation)
        self._model = self._with_adapter(base, is_blank=True)
        # A tied weight is stored under its first name.
        own_names = {id(tensor): name for name, tensor in reversed(tensors_of_base.items())}
        self._frozen_in_base = {
            name: own_names[id(tensor)]
            for name, tensor in self._model.state_dict(keep_vars=True).items()
            if id(tensor) in own_names and tensor.is_floating_point() and not tensor.requires_grad
        }
        """From the model's keys to the base's own, for the weights and buffers that the adapter does not train."""
        self._check_names()
        if options.merge and self._missing(self._model.state_dict()):  # The checkpoint has only what trains.
            self._model = self._with_adapter(self._pretrained_base(), is_blank=False)

    def load(self, folder: Path) -> None:
        blank = self._model.state_dict(keep_vars=True)
        wanted = [name for name in self._needed() if name in self._keys]
        # A merge rounds to the dtype of the base, so the weights are widened before it and narrowed after it.
        casts_now = not self._options.merge or self._weights.dtype == torch.float32
        spooled = self._weights.spool(folder, [self._keys[key] for key in wanted], cast=casts_now)
        values = {name: spooled[self._keys[name]] for name in wanted}
        for name, value in values.items():
            if isinstance(value, torch.Tensor) and value.shape != blank[name].shape:
                raise self._misfit(f"{name} has the shape {tuple(value.shape)}, and not {tuple(blank[name].shape)}")
        # Each name gets values of its own, so that a merge reaches only the one it is for.
        for tied in _ties_in(self._model):
            known = next((values[name] for name in tied if name in values), blank[tied[0]].detach())
            values |= {name: known.clone() for name in tied if name not in values}
        self._model.load_state_dict(values, strict=False, assign=True)

    def save(self, folder: Path) -> None:
        model, options = self._model, self._options
        if self._is_adapter_alone:
            # The file has the user's own settings, which building the model has changed.
            self._adapter.base_model_name_or_path = self._adapter.base_model_name_or_path or self._config.name_or_path
            model.peft_config["default"] = self._adapter
            has_embeddings = not any(parameter.is_meta for parameter in self._embeddings())
            # With `bias="all"`, peft would also take frozen biases, which have not been read.
            read = {name: value for name, value in model.state_dict().items() if not getattr(value, "is_meta", False)}
            model.save_pretrained(folder, state_dict=read, save_embedding_layers="auto" if has_embeddings else False)
            self._check_base(exported=_keys_in(folder))
            return
        if options.merge:
            config = copy.deepcopy(self._config)
            model = model.merge_and_unload()
            model.config = config  # peft finds the weights untied, and notes that even if they are still equal.
            model = model.to(self._weights.dtype) if self._weights.dtype else model
        _tie_again(model, self._ties_of_base)
        model.save_pretrained(folder, max_shard_size=options.max_shard_size)
        if self._generation is not None:  # transformers would refuse to save some settings that it loads.
            (folder / _GENERATION_CONFIG).write_text(self._generation, "utf-8")

    def _pretrained_base(self) -> Any:
        load = partial(self._class.from_pretrained, config=self._config, dtype=torch.float32)
        with _loading("config", self._source):
            try:
                return load(self._config.name_or_path)
            except OSError:  # The folder of a changed config has no weights.
                if not self._adapter.base_model_name_or_path:
                    raise
                return load(self._adapter.base_model_name_or_path)

    def _with_adapter(self, base: Any, *, is_blank: bool) -> Any:
        if self._adapter is None:
            return base
        config = copy.deepcopy(self._adapter)
        config.inference_mode, config.base_model_name_or_path = False, None
        # PiSSA and OLoRA take their start out of the base's values. A real base needs that, and a blank one has none.
        if is_blank and hasattr(config, "init_lora_weights"):
            config.init_lora_weights = True
        with _loading("adapter_config", self._options.adapter_config):
            return _library("peft").get_peft_model(base, config)

    def _check_names(self) -> None:
        if unknown := self._keys.keys() - self._model.state_dict().keys():
            raise self._misfit(f"it has no {names.listed(sorted(unknown), 3)}")
        trained = [name for name, parameter in self._model.named_parameters() if parameter.requires_grad]
        if missing := self._missing(self._model.state_dict() if self._adapter is None else trained):
            raise self._misfit(f"the checkpoint lacks {names.listed(missing, 3)}")

    def _needed(self) -> list[str]:
        """The keys to read. An adapter's file has none of the frozen base, but for embeddings that peft may add."""
        tensors = self._model.state_dict(keep_vars=True)
        if not self._is_adapter_alone:
            return list(tensors)
        embeddings = {id(embedding) for embedding in self._embeddings()}
        frozen = {name for name, each in self._frozen().items() if id(each) not in embeddings}
        return [name for name in tensors if name not in frozen]

    def _embeddings(self) -> list[Any]:
        found = []
        for layer in (self._model.get_input_embeddings, self._model.get_output_embeddings):
            with suppress(AttributeError, NotImplementedError):  # The model has no such layer.
                found += layer().parameters()
        return found

    def _frozen(self) -> dict[str, Any]:
        parameters = self._model.named_parameters(remove_duplicate=False)
        return {name: parameter for name, parameter in parameters if not parameter.requires_grad}

    def _missing(self, wanted: Collection[str]) -> list[str]:
        present = {name for tied in _ties_in(self._model) if not self._keys.keys().isdisjoint(tied) for name in tied}
        return [name for name in wanted if name not in self._keys and name not in present]

    def _check_base(self, exported: Collection[str]) -> None:
        """Refuses a base that has trained too, since an adapter's file is loaded into the pretrained one."""
        frozen = self._frozen_in_base
        taken_along = {own for name, own in frozen.items() if name in exported}
        left_behind = {name: own for name, own in frozen.items() if name in self._keys and own not in taken_along}
        pretrained = _base_weights(self._bases) if left_behind else {}
        if left_behind and not pretrained and not self._weights.averaged:
            raise ConfigurationError(
                "The base model's weights are not on this machine, so nothing shows whether it has trained too. Give "
                "their folder as `config` (--config), or export with `merge` (--merge)."
            )
        # PiSSA and its like take their start out of the layers that they wrap.
        edits_layers = getattr(self._adapter, "init_lora_weights", True) not in (True, False, "gaussian")

        def has_trained(name: str, own: str) -> bool:
            spellings = (own, own.removeprefix(self._prefix_of_base), self._prefix_of_base + own)
            read = next(filter(None, map(pretrained.get, spellings)), None)
            if read is not None and not (edits_layers and ".base_layer." in name):
                value, original = self._weights.read(self._keys[name]), read()
                if value.shape == original.shape:
                    return _has_moved(value, original)
            return self._keys[name] in self._weights.averaged

        if trained := [own for name, own in left_behind.items() if has_trained(name, own)]:
            raise ConfigurationError(
                f"{names.listed(dict.fromkeys(trained), 3)} have changed outside the adapter, so the adapter alone "
                "would not be the model that was validated. Export with `merge` (--merge)."
            )

    def _misfit(self, fault: str) -> ConfigurationError:
        return ConfigurationError(
            f"The weights do not fit the {self._class.__name__} of the config: {fault}. "
            "Name the model inside your module with `module` (--module), its "
            "class with `model_class` (--model-class) and a peft adapter with `adapter_config` (--adapter-config). If "
            "you have changed the config, give the folder that `model.config.save_pretrained` writes."
        )


def _base_weights(sources: Iterable[Any]) -> dict[str, Callable[[], Tensor]]:
    """Readers by stored name, of the first of these models whose weights are on this machine. It downloads none."""
    files = next(filter(None, map(_weight_files, filter(None, sources))), [])
    readers: dict[str, Callable[[], Tensor]] = {}
    for file in files:
        if file.suffix == ".bin":
            saved = open_file(file)
            readers |= {name: partial(saved.fetch, value) for name, value in saved.contents.items()}
        else:
            with safetensors.safe_open(file, "pt") as opened:
                readers |= {name: partial(_read, file, name) for name in opened.keys()}  # noqa: SIM118
    return readers


def _has_moved(value: Tensor, pretrained: Tensor) -> bool:
    """Whether it differs by more than rounding. The run may have loaded the model in 16 bits, and widened it again."""
    dtypes = (pretrained.dtype, torch.bfloat16, torch.float16)
    return not any(torch.equal(value, pretrained.to(dtype).to(value.dtype)) for dtype in dtypes)


def _generation_config(given: Any, others: Iterable[Any], recorded: Mapping[str, str] | None) -> str | None:
    """The text of the file, or None if the model has only the defaults.

    What the run has used counts, unless `given` has a file of its own and is not where the run loaded the model from.
    """
    is_named = isinstance(given, str | os.PathLike)
    is_another = is_named and not (recorded and _is_same(given, recorded["source"]))
    if is_another and (own := _file(given, _GENERATION_CONFIG)):
        return own.read_text("utf-8")
    if recorded:
        return recorded["json"]
    if own := next(filter(None, (_file(source, _GENERATION_CONFIG) for source in others if source)), None):
        return own.read_text("utf-8")
    if is_named and is_folder(Path(given)) and not any(map(_weight_files, filter(None, (given, *others)))):
        raise ConfigurationError(
            f"Neither the checkpoint nor {given} has the model's generation config, so the export would lose its stop "
            "tokens. Add it to that folder with `model.generation_config.save_pretrained`."
        )
    return None


def _is_same(first: Any, second: str) -> bool:
    return bool(second) and Path(first).resolve() == Path(second).resolve()


def _weight_files(source: Any) -> list[Path]:
    for name in _WEIGHTS:
        if index := _file(source, f"{name}.index.json", local_files_only=True):
            parts = sorted(set(json.loads(index.read_text("utf-8"))["weight_map"].values()))
            return list(filter(None, (_file(source, part, local_files_only=True) for part in parts)))
        if file := _file(source, name, local_files_only=True):
            return [file]
    return []


def _file(source: Any, name: str, **options: Any) -> Path | None:
    from transformers.utils import cached_file

    with suppress(OSError, ValueError):  # The model has no such file, or `source` was a folder on another machine.
        if found := cached_file(os.fspath(source), name, **options):
            return Path(found)
    return None


def _read(file: Path, name: str) -> Tensor:
    with safetensors.safe_open(file, "pt") as opened:
        return opened.get_tensor(name)


def _ties_in(model: Any) -> list[list[str]]:
    spellings: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        spellings.setdefault(id(parameter), []).append(name)
    return [tied for tied in spellings.values() if len(tied) > 1]


def _tie_again(model: Any, ties: list[list[str]]) -> None:
    """Ties the weights that loading has untied. Those that have come to differ must stay so in the folder."""
    pairs = [(name, model.get_parameter(first)) for first, *others in ties for name in others]
    if not all(torch.equal(model.get_parameter(name), first) for name, first in pairs):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        return
    for name, first in pairs:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, first)


def _model_config(source: Any) -> Any:
    transformers = _library("transformers")
    if isinstance(source, transformers.PretrainedConfig):
        return copy.deepcopy(source)
    if not source:
        raise ConfigurationError("The adapter's config names no base model. Give it as `config` (--config).")
    with _loading("config", source):
        return transformers.AutoConfig.from_pretrained(os.fspath(source), trust_remote_code=False)


def _adapter_config(source: Any) -> Any:
    peft = _library("peft")
    if isinstance(source, peft.PeftConfig):
        return copy.deepcopy(source)
    with _loading("adapter_config", source):
        return peft.PeftConfig.from_pretrained(os.fspath(source))


def _model_class(config: Any, given: Any) -> Any:
    wanted = given or next(iter(config.architectures or ()), None)
    found = wanted if isinstance(wanted, type) else getattr(_library("transformers"), str(wanted), None)
    if not hasattr(found, "from_pretrained"):
        fault = f"transformers has no model class {wanted!r}" if wanted else "The config names no architecture"
        raise ConfigurationError(f"{fault}. Give one as `model_class` (--model-class), such as AutoModelForCausalLM.")
    return found


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise ConfigurationError(f"This export needs {name}. Install it with `pip install {name}`.") from None


@contextmanager
def _loading(argument: str, value: Any) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        shown = repr(os.fspath(value)) if isinstance(value, str | os.PathLike) else type(value).__name__
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        raise ConfigurationError(
            f"Cannot use {shown} as `{argument}`: {cause}. Give a model name, or a folder that `save_pretrained` wrote."
        ) from error


def _keys_in(folder: Path) -> set[str]:
    keys: set[str] = set()
    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            keys.update(file.keys())
    return keys


def _publish_folder(staged: Path, out: Location) -> None:
    """Puts the staged files in place. Other files, such as a tokenizer's, stay.

    No folder loads without its config, so that goes first and comes last.
    """
    files = {out / file.name: file for file in sorted(staged.iterdir(), key=lambda file: file.name in _CONFIGS)}
    earlier = entries(out)
    configs = [file for file in earlier if file.name in _CONFIGS]
    publish(files, configs + [file for file in earlier if _WEIGHT_FILE.fullmatch(file.name) and file not in files])
