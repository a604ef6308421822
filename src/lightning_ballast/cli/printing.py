"""What the commands that print a run's own words have in common."""

import os
import sys
from collections.abc import Collection, Iterator, Sequence

from lightning_ballast.redaction import redacted


def plain_text(text: object) -> str:
    r"""Escapes the text, since a name from the user's model must not act on the terminal, or break a row.

    >>> print(plain_text("a\x1b[2J\nb"))
    a\x1b[2J\nb
    """
    if (shown := redacted(str(text))).isprintable():
        return shown
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in shown)


def show(text: str) -> None:
    """Prints it, though the terminal may lack a character, and a reader such as `head` may leave early."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at its exit.


def tell(*notes: str) -> None:
    """Prints what is no part of the result."""
    for note in notes:
        print(f"ballast: {plain_text(note)}", file=sys.stderr)


def aligned(header: Sequence[str], rows: Sequence[Sequence[str] | str], numeric: Collection[str]) -> Iterator[str]:
    """Pads the rows into columns, and leaves out a column that is empty in all of them. A string is a whole line."""
    columns = list(zip(header, *(row for row in rows if not isinstance(row, str)), strict=True))
    widths = {index: max(map(len, column)) for index, column in enumerate(columns) if any(column[1:])}
    for row in (header, *rows):
        pads = ((str.rjust if header[index] in numeric else str.ljust, index) for index in widths)
        yield row if isinstance(row, str) else "  ".join(pad(row[index], widths[index]) for pad, index in pads).rstrip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
