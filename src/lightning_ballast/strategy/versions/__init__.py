"""The releases that Ballast runs on, and the checks that they have the private names which it reads.

A missing name stops the run at its start, and not in its third week. What differs between the releases stands in one
module for each library. Lightning's is in its host, since this layer never sees a Trainer.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from inspect import get_annotations

from packaging.version import Version

from lightning_ballast import log
from lightning_ballast.errors import UnsupportedError

TESTED = {
    "torch": ("2.6", "2.17"),
    "lightning": ("2.4", "2.7"),
    "pytorch_lightning": ("2.4", "2.7"),
    "deepspeed": ("0.19", "0.21"),
}
"""For each package: the oldest release that works, and the first one that is untested."""


def is_before(package: str, release: str) -> bool:
    """Whether an imported package is older. A pre-release, as NVIDIA's containers have, counts as its release."""
    return _precedes(sys.modules[package].__version__, release)


def check_release(package: str) -> None:
    """Refuses a release that is too old. A newer one may run, since `require` notices what it has renamed."""
    oldest, untested = TESTED[package]
    if is_before(package, oldest):
        raise _refusal(f"This release of {package} is too old for Ballast.")
    if not is_before(package, untested):
        _warn_once(package, sys.modules[package].__version__)


def require(owner: object, *attributes: str) -> None:
    """Refuses a release in which `owner` lacks one of these attributes."""
    _refuse_missing(owner, [name for name in attributes if not hasattr(owner, name)])


def require_declared(owner: type, *attributes: str) -> None:
    """As `require`, for attributes that a class annotates, and that an instance gets only at its first forward."""
    _refuse_missing(owner, [name for name in attributes if name not in get_annotations(owner)])


@contextmanager
def importing(what: str) -> Iterator[None]:
    """Goes around imports that reach private names of an engine."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise _refusal(f"Ballast cannot load its support for {what}: {error}.") from error


@cache
def _warn_once(package: str, release: str) -> None:
    log.warning(f"{package} {release} is newer than any that Ballast was tested with. {_way_out()}")


@cache
def _precedes(installed: str, release: str) -> bool:
    return Version(Version(installed).base_version) < Version(release)


def _refuse_missing(owner: object, missing: list[str]) -> None:
    if missing:
        name = getattr(owner, "__name__", type(owner).__name__)
        raise _refusal(f"{name} has no `{'`, `'.join(missing)}`, which Ballast needs.")


def _refusal(cause: str) -> UnsupportedError:
    return UnsupportedError(f"{cause} {_way_out()}")


def _way_out() -> str:
    in_use = [package for package in TESTED if package in sys.modules]
    have = ", ".join(f"{package} {sys.modules[package].__version__}" for package in in_use)
    ranges = " ".join(f"'{package}<{TESTED[package][1]},>={TESTED[package][0]}'" for package in in_use)
    return f"You have {have}. Install versions from the tested range: {ranges}."
