"""Runs a command with the stand-in in each of its Python processes."""

import argparse
import os
import sys

from tests.support import standin
from tests.support.standin import native

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.support.standin", description=__doc__)
    parser.add_argument("name", choices=standin.NAMES, help="what it poses as")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if reason := native.obstacle():
        sys.exit(f"Cannot go on, since {reason}.")
    native.build()
    os.execvpe(options.program, [options.program, *options.arguments], os.environ | standin.environment(options.name))
