"""`ballast incidents`: what has happened to a run, across its restarts."""

import argparse
from typing import Any

from lightning_ballast import arguments
from lightning_ballast.cli import figures
from lightning_ballast.cli.incidents import plot, table
from lightning_ballast.cli.incidents.reading import read_history
from lightning_ballast.cli.printing import show, tell


def add_command(commands: Any) -> None:
    summary = "list a run's incidents across its restarts, with the steps lost and what recurs"
    parser = commands.add_parser("incidents", help=summary, description=summary)
    parser.add_argument("folder", metavar="FOLDER", help="a run's path or URL; the folders inside are searched too")
    parser.add_argument("--plot", metavar="FILE", help="draw the loss and the gradient norm around each incident")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    picture = figures.checked_path(options.plot)
    history = read_history(arguments.location("FOLDER", options.folder))
    tell(*history.problems)
    if not any(run.incidents for run in history.runs):
        show("No incident is on record.")
        return
    show("\n".join(table.lines(history.runs)))
    if picture is not None:
        show(plot.draw(picture, history.runs))
