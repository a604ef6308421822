"""The `ballast` command."""

import argparse
import sys
from collections.abc import Sequence

from lightning_ballast import __version__
from lightning_ballast.cli import demo, export, incidents, inspect, report
from lightning_ballast.errors import BallastError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ballast", description="Training callbacks for PyTorch Lightning.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (demo, export, incidents, inspect, report):
        command.add_command(commands)
    options = parser.parse_args(argv)
    try:
        options.run(options)
    except BallastError as error:
        print(f"ballast: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
