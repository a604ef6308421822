"""The random numbers of a run with `ExactResume`.

The global generators are seeded from the place in the run, so they need no saving, and any rank can take over. While a
sample loads, so are those of its dataset. At all other times a generator that the user holds goes its own way, since
the ranks may rely on equal ones, and its state is saved.
"""

import math
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import IterableDataset

from lightning_ballast import log, names
from lightning_ballast.callbacks.resume.bookmark import pack, unpack
from lightning_ballast.core import Run
from lightning_ballast.core.generators import derive, fingerprint, set_seed_of, state_of
from lightning_ballast.core.held_generators import HeldGenerators, Recipe
from lightning_ballast.core.incidents import report_incident

_MOST_BYTES = 2**20
"""A larger attribute is not saved with the generator beside it."""
_last_seeds: weakref.WeakKeyDictionary[nn.Module, dict[int, int]] = weakref.WeakKeyDictionary()
"""For each model and each seed that the user gave, the seed of its last `fit`."""


class RunRandomness:
    """Chooses a run's seed, and saves the generators that the model and the datasets hold."""

    def __init__(self, run: Run, given_seed: int | None, sources: Callable[[], tuple[Sequence[Any], Any, Any]]) -> None:
        """`sources` gives the training loaders as the user made them, the validation loaders, and the data module."""
        self._run, self._given_seed, self._sources = run, given_seed, sources
        self._in_model = self._in_datasets = HeldGenerators({})
        self._in_model_at_first: HeldGenerators | None = None
        self._at_epoch_start: dict[str, Any] = {}
        self._marked: dict[str, Any] = {}
        self._last_moment = ""
        self._saved_ranks: list[dict[str, Any]] = []
        self._is_same_setup = False
        self._marks = 0
        self._recipes: dict[str, Recipe] = {}
        """How the saved generators are made, should the user's code make one only when it first draws from it."""
        self._not_restored: dict[str, Any] = {}
        """The saved states for which there is no generator yet."""
        self._is_starting = self._is_resuming = False

    def start(self, saved: dict[str, Any] | None) -> tuple[int, int]:
        """Sets the run's seed. It returns that, and a number that is the same on ranks which the user seeded alike."""
        host, given, torchs_seed = self._run.host, self._given_seed, torch.initial_seed()
        (share, shares), last_seeds = host.data_share, _last_seeds.setdefault(host.module, {})
        # Each further `fit` must meet other samples, as it does in a stock run, which uses up torch's generator.
        last = None if given is None else last_seeds.get(given)
        own = given if last is None else derive(last, "next fit")
        if given is None:
            self._run.cleanup.callback(torch.default_generator.manual_seed, derive(torchs_seed, "next fit"))
        ranks = host.group.gather_objects((share, torchs_seed))
        by_share = dict(reversed(ranks))
        seed_class = min(each for each, its_seed in by_share.items() if its_seed == by_share[share])
        if saved is None:
            seed = ranks[0][1] if own is None else own
        else:
            seed, ranks = saved["seed"], saved["ranks"]
            if given is not None and seed not in (given, last, own):
                log.warning(f"The run goes on with its checkpoint's seed {seed}, and not with {given}.")
            # A rank that the checkpoint lacks joins those that the user has seeded like it.
            classes = {rank["share"]: rank["seed_class"] for rank in ranks}
            seed_class = classes.get(share, classes.get(seed_class, seed_class))
            self._saved_ranks = [rank for rank in ranks if "generators" in rank]
            has_same_ranks = len(self._saved_ranks) == saved["world_size"] == host.group.size
            self._is_same_setup = has_same_ranks and len({rank["share"] for rank in ranks}) == shares
            if own_rank := self._saved_ranks[host.group.rank if self._is_same_setup else 0 :][:1]:
                recipes = own_rank[0]["generators"].get("recipes", {})
                self._recipes = {name: each and _unpacked(each, host.group.device) for name, each in recipes.items()}
        if given is not None:
            last_seeds[given] = seed
        self._run.seeds.set(seed)
        self._is_starting = saved is None
        self._last_moment = ""  # The Tuner's trials may have gone before.
        return seed, seed_class

    def mark(self, moment: str) -> None:
        """Notes the states at a moment where a resume can begin. An ordinary step leaves out those of the datasets."""
        self._marks += 1
        # A search takes a while, so one for generators that the steps have made comes ever less often.
        is_due = self._marks < 4 or self._marks.bit_count() == 1
        if must_search := is_due or moment in ("first batch", "save") or not self._last_moment:
            before = self._in_datasets.by_name()
            # Too many generators are refused only before the first step. Later they only cost time.
            is_limited = self._is_starting and moment in ("epoch start", "first batch")
            with self._run.host.group.failing_together() if is_limited else nullcontext():
                self._search(is_limited=is_limited)
            self._is_starting &= moment == "epoch start"
            # A dataset that has been made anew since the epoch's start is made anew by a resume too.
            gone = before.items() - self._in_datasets.by_name().items()
            self._at_epoch_start = {k: v for k, v in self._at_epoch_start.items() if (k, before.get(k)) not in gone}
        if moment == "epoch start":  # Its hooks run again for a resumed epoch, and must draw what they drew.
            self._restore("epoch start")
        elif self._not_restored and (self._is_resuming or must_search):
            self._restore_the_rest()
        if self._is_resuming and moment not in ("epoch start", "save"):  # One rank may save alone.
            self._is_resuming = False
            self._report_the_missing()
        if must_search or moment != "next batch" or self._last_moment == "validation":
            self._marked = self._in_datasets.states()
        self._marked, self._last_moment = self._marked | self._in_model.states(), moment
        if moment == "epoch start":
            self._at_epoch_start = self._marked

    def export(self) -> dict[str, Any]:
        """This rank's states as they were last marked."""
        # A training dataset's are seeded for each sample, whenever it makes them.
        recipes = {name: each for name, each in self._in_datasets.recipes().items() if not name.startswith("loader ")}
        now, at_first = self._in_model, self._in_model_at_first or self._in_model
        for name, each in now.recipes().items():
            recipes[name] = each and each | _packed(now.made_beside(name, each, at_first))
        return {"epoch start": self._at_epoch_start, "mark": self._marked, "recipes": recipes}

    def restore(self) -> None:
        """Call it on all ranks. The hooks of an epoch's start may still make the generators that it misses."""
        self._search()
        self._not_restored, self._saved_ranks = self._restore("mark"), []
        self._marked, self._is_resuming = self._in_datasets.states(), True

    def _search(self, *, is_limited: bool = False) -> None:
        """A training loader's samplers and streams keep their own generators, since those decide its position."""
        (training, validation, data_module), module = self._sources(), self._run.host.module
        loaders, modules = {f"loader {number}": each for number, each in enumerate(training)}, list(module.modules())
        given = {f"{name}.dataset": getattr(each, "dataset", None) for name, each in loaders.items()}
        datasets = {name: each for name, each in given.items() if not isinstance(each, IterableDataset)}
        search = partial(HeldGenerators, is_limited=is_limited)
        in_loaders = search(loaders, [*datasets.values(), *modules, data_module])
        skipped, data = [*training, *in_loaders.by_name().values()], datasets | {"validation": validation}
        self._in_datasets = search(data, [*skipped, *modules, data_module])
        parts = {f"model.{path}".rstrip("."): part for path, part in names.named_modules(module)}
        skipped += [*data.values(), *self._in_datasets.by_name().values(), *set(modules).difference(parts.values())]
        self._in_model = search(parts | {"data module": data_module}, skipped)
        self._in_model_at_first = self._in_model_at_first or self._in_model

    def _restore(self, moment: str) -> dict[str, Any]:
        """Returns the saved states for which there is no generator yet."""
        host = self._run.host
        by_share = {rank["share"]: rank["generators"][moment] for rank in self._saved_ranks}
        self._make(next(iter(by_share.values()), {}))
        if self._saved_ranks and self._is_same_setup:
            states = self._saved_ranks[host.group.rank]["generators"][moment]
        else:
            states = self._for_other_ranks(by_share) if any(by_share.values()) else {}
        restored = self._in_model.restore(states) | self._in_datasets.restore(states)
        return {name: state for name, state in states.items() if name not in restored and name in self._recipes}

    def _make(self, wanted: Iterable[str]) -> set[str]:
        """Makes those that are missing, where the user's code would, and returns their names."""
        recipes = {name: self._recipes[name] for name in wanted if name in self._recipes}
        if made := self._in_model.make_missing(recipes) | self._in_datasets.make_missing(recipes):
            self._search()
        return made

    def _restore_the_rest(self) -> None:
        """By now the hooks of the epoch's start have made what they make, and a step may have made more.

        What a hook has made goes on as the hook has left it. What a step has made would repeat the run's first numbers.
        """
        states = self._not_restored
        made = self._make(states) if self._is_resuming else states.keys()
        for held in (self._in_model, self._in_datasets):
            held.restore({name: states[name] for name in made})
        found = self._in_model.by_name() | self._in_datasets.by_name()
        self._not_restored = {name: state for name, state in states.items() if name not in found}

    def _report_the_missing(self) -> None:
        host = self._run.host
        if missing := sorted({name for own in host.group.gather_objects(list(self._not_restored)) for name in own}):
            message = (
                f"This resume has the same samples, but other random numbers if the run draws from "
                f"{names.listed(missing, 3)} again. The steps have made that random generator beside an object that no "
                "checkpoint holds, so it gets its state back only after they have made both again. Make them before "
                "the first batch, as in `setup` or `on_train_start`."
            )
            report_incident(host, "generator_restarted", message, step=host.step, count=1, generators=missing)

    def _for_other_ranks(self, by_share: dict[int, dict[str, Any]]) -> dict[str, Any]:
        """A generator that is the same on all ranks stays so. Of any other, a new rank gets a stream of its own."""
        host, held = self._run.host, self._in_model.by_name() | self._in_datasets.by_name()
        share, first = host.data_share[0], next(iter(by_share.values()))
        ranks = host.group.gather_objects({name: fingerprint(state_of(each)) for name, each in held.items()})
        states = dict(by_share.get(share, first))
        for name in states.keys() & held.keys() if share not in by_share else ():
            before = {fingerprint(saved.get(name)) for saved in by_share.values()}
            if len(before) > 1 or len({rank.get(name) for rank in ranks}) > 1:
                set_seed_of(held[name], derive(self._run.seeds.root, name, host.step, share))
                states[name] = state_of(held[name])
        return states


def _packed(made: dict[str, Any]) -> dict[str, Any]:
    """What a checkpoint can hold of the attributes that were made with a generator, such as a flag or a table."""
    with suppress(Exception):  # They only spare the resume a warning, so no save may fail for them.
        values = {name: value for name, value in made.items() if _bytes_in(value, on_any_device=True) <= _MOST_BYTES}
        on_device = [name for name, value in values.items() if isinstance(value, Tensor) and not value.is_cpu]
        on_host = tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), values)
        return {"packed": pack(on_host, "It"), "on_device": on_device} if values else {}
    return {}


def _unpacked(recipe: dict[str, Any], device: torch.device) -> dict[str, Any]:
    values = unpack(recipe["packed"]) if "packed" in recipe else {}
    return recipe | {"values": values | {name: values[name].to(device) for name in recipe.get("on_device", ())}}


def _bytes_in(value: Any, *, on_any_device: bool = False) -> float:
    """It is infinite for all but numbers, text, arrays and tensors, and plain containers of those."""
    if type(value) in (list, tuple, dict):
        return sum(map(_bytes_in, value.items() if type(value) is dict else value))
    if type(value) is Tensor and value.layout == torch.strided and (on_any_device or value.is_cpu):
        return value.nbytes
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf":
        return value.nbytes
    return sys.getsizeof(value) if type(value) in (NoneType, bool, int, float, str) else math.inf
