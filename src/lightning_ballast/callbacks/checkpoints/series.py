"""The checkpoints that `Checkpoints` has written into a folder. Their names alone tell them from all else there."""

import re
from typing import NamedTuple

from lightning_ballast.checkpoint.leftovers import is_marked, remove_checkpoint
from lightning_ballast.locations import Location, entries

_NAME = re.compile(r"ballast-([0-9]{4,})-step=([0-9]+)(-kept)?\.ckpt")


class Member(NamedTuple):
    """One of them."""

    number: int
    """It counts the folder's saves, so that no name is used twice, and the order holds after going back."""
    step: int
    is_kept: bool
    """Whether it stays for good."""

    @classmethod
    def named(cls, name: str) -> "Member | None":
        named = _NAME.fullmatch(name)
        member = cls(int(named[1]), int(named[2]), bool(named[3])) if named else None
        return member if member and member.name == name else None

    @property
    def name(self) -> str:
        return f"ballast-{self.number:04}-step={self.step}{'-kept' * self.is_kept}.ckpt"


def members(folder: Location) -> dict[Member, bool]:
    """Those that lie there, from the newest down, and whether each is a folder."""
    found = {member: is_folder for each, is_folder in entries(folder).items() if (member := Member.named(each.name))}
    return dict(sorted(found.items(), reverse=True))


def prune(folder: Location, first_number: int, verified: Member, keep: int, passed_over: range) -> None:
    """Removes those from `first_number` up to `verified` that are neither among the newest `keep` nor kept for good.

    These do not count among the newest: what a killed save has left, the numbers that the restart has `passed_over`
    as damaged or bad, and a step that was saved again.
    """
    steps = {verified.step}
    for member, is_folder in members(folder).items():
        path, has_room = folder / member.name, len(steps) < keep
        if not first_number <= member.number < verified.number:
            continue
        counts = member.step not in steps and member.number not in passed_over
        if has_room and counts and not (is_folder and is_marked(path)):
            steps.add(member.step)
        elif not member.is_kept:
            remove_checkpoint(path)
