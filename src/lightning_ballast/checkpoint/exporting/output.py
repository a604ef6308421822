"""The destination of an export, which appears whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors

from lightning_ballast import locations
from lightning_ballast.errors import BallastError, ConfigurationError, StorageError
from lightning_ballast.files import replacing
from lightning_ballast.locations import Location, Url, entries

_SUFFIXES = (".safetensors", ".ckpt")


def check_output(out: Location, source: Location, *, is_folder: bool, force: bool) -> None:
    if out.name.endswith(_SUFFIXES) == is_folder:
        raise ConfigurationError(
            f"Cannot tell the format of {out}. Give a name that ends in .safetensors or .ckpt, or give the name of a "
            "folder together with `config` (--config) or `adapter_config` (--adapter-config)."
        )
    if (locations.is_file(out) if is_folder else locations.is_folder(out)) or out.resolve() == source.resolve():
        kind = "file" if is_folder else "folder"
        raise ConfigurationError(f"{out} is a {kind}, or the checkpoint itself. Give another name.")
    if not force and (entries(out) if is_folder else locations.exists(out)):
        raise ConfigurationError(f"{out} exists. Give another name, or pass --force (`force=True`) to overwrite it.")


@contextmanager
def staging(out: Location) -> Iterator[Path]:
    """A temporary folder. For a local export it lies on the same disk, from where a file moves in one step."""
    try:
        beside = None if isinstance(out, Url) else out if locations.is_folder(out) else out.parent
        with tempfile.TemporaryDirectory(dir=beside, prefix=".ballast-") as folder:
            yield Path(folder)
    except BallastError:
        raise
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        if isinstance(error, RuntimeError) and not isinstance(error.__context__, OSError):
            raise  # `torch.save` raises this kind too when the disk is full, but then on top of the cause.
        cause = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", None) or str(error)
        way_out = "Set TMPDIR to" if isinstance(out, Url) else "Give a path in"
        raise StorageError(
            f"Cannot write {out}: {cause.splitlines()[0]}. {way_out} a folder that exists, is writable and has room."
        ) from None


def publish(staged: Path, out: Location) -> None:
    if isinstance(out, Url):
        out.upload(staged)
        return
    out.parent.mkdir(exist_ok=True)
    with replacing(out, partial := staged.with_name("partial")):
        staged.replace(partial)
