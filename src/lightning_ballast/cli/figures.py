"""What the commands that draw have in common. matplotlib is imported only when one does."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning_ballast import arguments
from lightning_ballast.errors import ConfigurationError, StorageError
from lightning_ballast.locations import is_folder


def checked_path(given: str | None) -> Path | None:
    """The file that `--plot` names, if any. It is refused before the command does its work."""
    if given is None:
        return None
    check_can_draw(path := arguments.local_path("--plot", given), "--plot")
    return path


def check_can_draw(path: Path, flag: str) -> None:
    if find_spec("matplotlib") is None:
        raise ConfigurationError(
            f"{flag} draws with matplotlib, which is not installed. Install Ballast's extra `[plot]`."
        )
    if is_folder(path) or not is_folder(path.parent):
        raise ConfigurationError(f"Cannot write --plot {path}. Give the name of a file in a folder that exists.")


def save(figure: Any, path: Path) -> None:
    """Writes the figure as PNG, unless the name ends in `.svg` or `.pdf`."""
    suffix = path.suffix.lower().removeprefix(".")
    try:
        figure.savefig(path, format=suffix if suffix in ("svg", "pdf") else "png")
    except OSError as error:
        raise StorageError(f"Cannot write --plot {path}: {error.strerror}. Give another path.") from None
