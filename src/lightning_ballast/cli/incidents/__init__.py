"""`ballast incidents`: what has happened to a run, across its restarts."""

import argparse
import os
import sys
from typing import Any

from lightning_ballast import arguments
from lightning_ballast.cli import figures
from lightning_ballast.cli.incidents import plot, table
from lightning_ballast.cli.incidents.reading import plain_text, read_history


def add_command(commands: Any) -> None:
    summary = "list a run's incidents across its restarts, with the steps lost and what recurs"
    parser = commands.add_parser("incidents", help=summary, description=summary)
    parser.add_argument("folder", metavar="LOG_FOLDER", help="a path or URL; the folders inside it are searched too")
    parser.add_argument("--plot", metavar="FILE", help="draw the loss and the gradient norm around each incident")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    picture = None if options.plot is None else arguments.local_path("--plot", options.plot)
    if picture is not None:
        figures.check_can_draw(picture, "--plot")
    history = read_history(arguments.location("LOG_FOLDER", options.folder))
    for problem in history.problems:
        print(f"ballast: {plain_text(problem)}", file=sys.stderr)
    _show("\n".join(table.lines(history.runs)))
    if picture is not None:
        _show(plot.draw(picture, history.runs))


def _show(text: str) -> None:
    """Prints it, though the terminal may lack a character, and a reader such as `head` may leave early."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at its exit.
