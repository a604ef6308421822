"""Names as users know them: those of the unwrapped model."""

import re
import sys
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property

from torch import nn

from lightning_ballast.errors import ConfigurationError

WRAPPER_PARTS = frozenset({"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"})
_WILDCARDS = re.compile(r"[*?[\]]")


def clean(name: str) -> str:
    """`name` without the parts that FSDP, activation checkpointing and `torch.compile` add.

    >>> clean("body._orig_mod.0._fsdp_wrapped_module.weight")
    'body.0.weight'
    """
    return ".".join(part for part in name.split(".") if part and part not in WRAPPER_PARTS)


def named_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Every path to every submodule. A wrapper and the module inside it have the same name."""
    for name, module in root.named_modules(remove_duplicate=False):
        yield clean(name), module


class NameMap(Mapping[str, str]):
    """The one name of each tensor, by any of its spellings. A tied weight has several, and so has a renamed one.

    >>> tied = NameMap(["embed.weight", "body.bias"], {"head.weight": "embed.weight"})
    >>> tied.name_of("_orig_mod.head.weight"), tied.spellings("embed.weight")
    ('embed.weight', ['embed.weight', 'head.weight'])
    """

    def __init__(self, names: Iterable[str] = (), aliases: Mapping[str, str] | None = None) -> None:
        self.aliases = {alias: name for alias, name in (aliases or {}).items() if alias != name}
        """From each further spelling to the name. A checkpoint stores this."""
        self._spellings = {name: [name] for name in names}
        for alias, name in self.aliases.items():
            self._spellings.setdefault(name, [name]).append(alias)
        self._names = {each: name for name, spellings in self._spellings.items() for each in spellings} | self.aliases

    def __getitem__(self, spelling: str) -> str:
        return self._names[spelling]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def name_of(self, key: str) -> str:
        """The name for a key of a `state_dict`. An unknown key is its own name."""
        return self._names.get(spelling := clean(key), spelling)

    def spellings(self, name: str) -> list[str]:
        """All the spellings of a name, with the name itself first."""
        return self._spellings.get(name, [name])

    def find(self, name: str, among: Collection[str]) -> str | None:
        """The first spelling of a name that is `among` those."""
        return next((spelling for spelling in self.spellings(name) if spelling in among), None)

    def named_as_in(self, present: Collection[str]) -> "NameMap":
        """The same tensors, each named by a spelling that is `present` if it has one.

        >>> NameMap(aliases={"a.weight_orig": "a.weight"}).named_as_in(["a.weight_orig"]).aliases
        {'a.weight': 'a.weight_orig'}
        """
        new = {name: self.find(name, present) or name for name in self._spellings}
        return NameMap(new.values(), {alias: new[name] for alias, name in self.aliases.items()} | new)

    def select(self, patterns: Iterable[str], *, argument: str) -> set[str]:
        """The names that the patterns select.

        A pattern is a dotted path or a glob. One that matches a module selects all that is inside it.

        >>> NameMap(["embed.weight", "body.bias"], {"head.weight": "embed.weight"}).select(["head"], argument="exclude")
        {'embed.weight'}
        """
        return self.inside(path for pattern in patterns for path in self.matching(pattern, argument=argument))

    def matching(self, pattern: str, *, argument: str) -> list[str]:
        """Returns the paths of modules and tensors, in no particular order."""
        matches = [pattern] if pattern in self._inside else []
        if len(pieces := _WILDCARDS.split(pattern)) > 1:
            matches += [path for path in self._around(pieces[0], pieces[-1]) if fnmatchcase(path, pattern)]
        return matches or matching(pattern, self._inside, argument=argument)  # That raises, with a suggestion.

    def inside(self, paths: Iterable[str]) -> set[str]:
        return {name for path in paths for name in self._inside[path]}

    @cached_property
    def _inside(self) -> dict[str, set[str]]:
        inside: dict[str, set[str]] = {}
        for spelling, name in self._names.items():
            for path in paths_to(spelling):
                inside.setdefault(path, set()).add(name)
        return inside

    @cached_property
    def _sorted_both_ways(self) -> tuple[list[str], list[str]]:
        return sorted(self._inside), sorted(path[::-1] for path in self._inside)

    def _around(self, beginning: str, ending: str) -> list[str]:
        """A pattern is tried only on the paths that begin, or end, with its fixed text."""
        paths, reversed_paths = self._sorted_both_ways
        forwards, backwards = _starting(paths, beginning), _starting(reversed_paths, ending[::-1])
        if len(forwards) <= len(backwards):
            return [paths[place] for place in forwards]
        return [reversed_paths[place][::-1] for place in backwards]


def matching(pattern: str, paths: Collection[str], *, argument: str) -> list[str]:
    if matches := [path for path in paths if path == pattern or fnmatchcase(path, pattern)]:
        return matches
    raise ConfigurationError(
        f"`{argument}` names {pattern!r}, which matches nothing in the model. {_suggest(pattern, paths)}"
    )


def listed(names: Iterable[str], most: int = 5) -> str:
    """A list of names that is short enough for a message.

    >>> listed("abcd", most=2)
    'a, b and 2 more'
    """
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def of_ranks(ranks: Sequence[int]) -> str:
    """
    >>> of_ranks([3]), of_ranks([0, 2])
    ('rank 3', 'ranks 0, 2')
    """
    return f"rank{'s' * (len(ranks) > 1)} {listed(map(str, ranks), 8)}"


def summarised(names: Collection[str], known: Iterable[str]) -> str:
    """`listed`, with a module's name in place of its contents where all of them are meant.

    >>> summarised(["a.weight", "a.bias", "b.bias"], ["a.weight", "a.bias", "b.weight", "b.bias"])
    'a, b.bias'
    """
    meant = set(names)
    mixed = {path for name in known if name not in meant for path in paths_to(name)}
    return listed(dict.fromkeys(next((path for path in paths_to(name) if path not in mixed), name) for name in names))


def paths_to(name: str) -> list[str]:
    """The modules around a name, from the outermost, and then the name itself."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def _starting(ordered: list[str], text: str) -> range:
    return range(bisect_left(ordered, text), bisect_left(ordered, text + chr(sys.maxunicode)))


def _suggest(pattern: str, paths: Iterable[str]) -> str:
    paths = list(paths)
    close = [path for path in paths if path.endswith(f".{pattern}")] or get_close_matches(pattern, paths)
    if close:
        return f"Did you mean {listed(map(repr, close))}?"
    return f"Its top-level names are {listed((repr(path) for path in paths if '.' not in path), most=10)}."
