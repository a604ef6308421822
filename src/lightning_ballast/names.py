"""Names as users know them: those of the unwrapped model."""

import re
import sys
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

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


def renamed(aliases: Mapping[str, str], present: Collection[str]) -> dict[str, str]:
    """For each name that is not `present`, an alias that is. `aliases` maps the other names of a tensor to its name.

    >>> renamed({"a.weight_orig": "a.weight", "head.weight": "b.weight"}, ["a.weight_orig", "head.weight", "b.weight"])
    {'a.weight': 'a.weight_orig'}
    """
    return {name: alias for alias, name in reversed(list(aliases.items())) if name not in present and alias in present}


def resolve(patterns: Iterable[str], known: Mapping[str, Sequence[str]], *, argument: str) -> set[str]:
    """The names in `known` that the patterns select. `known` maps a name to the other names of the same tensor.

    A pattern is a dotted path or a glob. One that matches a module selects all that is inside it.

    >>> sorted(resolve(["head"], {"embed.weight": ["head.weight"], "body.bias": []}, argument="exclude"))
    ['embed.weight']
    """
    index = NameIndex(known)
    return index.inside(path for pattern in patterns for path in index.matching(pattern, argument=argument))


class NameIndex:
    """Resolves many patterns against one model. `known` is as for `resolve`.

    A pattern is tried only on the paths that begin, or end, with its fixed text.
    """

    def __init__(self, known: Mapping[str, Sequence[str]]) -> None:
        self._inside: dict[str, set[str]] = {}
        for name, aliases in known.items():
            for spelling in (name, *aliases):
                for path in paths_to(spelling):
                    self._inside.setdefault(path, set()).add(name)
        self._sorted = sorted(self._inside)
        self._sorted_backwards = sorted(path[::-1] for path in self._inside)

    def matching(self, pattern: str, *, argument: str) -> list[str]:
        """Returns the paths of modules and tensors, in no particular order."""
        literal = [pattern] if pattern in self._inside else []
        if len(pieces := _WILDCARDS.split(pattern)) == 1:
            matches = literal
        else:
            matches = literal + [p for p in self._around(pieces[0], pieces[-1]) if fnmatchcase(p, pattern)]
        return matches or matching(pattern, self._inside, argument=argument)  # That raises, with a suggestion.

    def inside(self, paths: Iterable[str]) -> set[str]:
        return {name for path in paths for name in self._inside[path]}

    def _around(self, beginning: str, ending: str) -> list[str]:
        forwards, backwards = _starting(self._sorted, beginning), _starting(self._sorted_backwards, ending[::-1])
        if len(forwards) <= len(backwards):
            return [self._sorted[place] for place in forwards]
        return [self._sorted_backwards[place][::-1] for place in backwards]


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
