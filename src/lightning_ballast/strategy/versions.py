"""The adapters read private attributes. A missing one stops the run at its start, and not in its third week."""

import re
from importlib.metadata import PackageNotFoundError, requires, version

from lightning_ballast.errors import UnsupportedError

_ENGINES = ("torch", "lightning", "deepspeed")


def require(owner: object, *attributes: str) -> None:
    if missing := [name for name in attributes if not hasattr(owner, name)]:
        tested = [need.partition(";")[0] for need in requires("lightning-ballast") or ()]
        ranges = [need for need in tested if re.split("[<>=]", need)[0] in _ENGINES]
        raise UnsupportedError(
            f"{type(owner).__name__} has no `{'`, `'.join(missing)}`, which Ballast needs. "
            f"You have {', '.join(filter(None, map(_installed, _ENGINES)))}. Install versions from the tested range: "
            f"{' '.join(ranges)}."
        )


def _installed(package: str) -> str | None:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return None
