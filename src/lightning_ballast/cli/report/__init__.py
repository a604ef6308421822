"""`ballast report`: where a run's time has gone, across its restarts."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from lightning_ballast import arguments
from lightning_ballast.cli import figures
from lightning_ballast.cli.incidents.reading import read_run
from lightning_ballast.cli.printing import show, tell
from lightning_ballast.cli.report import plot, text
from lightning_ballast.cli.report.account import account_for


def add_command(commands: Any) -> None:
    summary = "say where a run's wall time has gone, and what each restart has cost"
    parser = commands.add_parser("report", help=summary, description=summary)
    parser.add_argument("folder", metavar="FOLDER", help="the path or URL that Protection or Checkpoints was given")
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    parser.add_argument("--plot", metavar="FILE", help="draw the loss over wall time, with restarts and incidents")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    picture = figures.checked_path(options.plot)
    history = read_run(arguments.location("FOLDER", options.folder))
    tell(*history.problems)
    report = account_for(history.runs)
    show(json.dumps(asdict(report), indent=2, allow_nan=False) if options.json else "\n".join(text.lines(report)))
    if picture is not None:
        plot.draw(picture, report, history.runs)
        tell(f"The plot is in {picture}.")
