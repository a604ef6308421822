"""What the installed releases of the engines can do."""

import os
from importlib.metadata import version
from importlib.util import find_spec

import pytest
from packaging.version import Version

DEVICE = os.environ.get("BALLAST_TEST_DEVICE", "cpu")


def is_before(package, release):
    """False for a package that is not installed."""
    return find_spec(package) is not None and Version(Version(version(package)).base_version) < Version(release)


def needs(package, release, feature):
    """Marks a test of something that the engine itself has only from `release` on."""
    reason = f"{feature} needs {package} {release}" if is_before(package, release) else None
    return pytest.mark.impossible(reason=reason)


needs_torch_geometric = pytest.mark.impossible(
    reason=None
    if is_before("torch", "2.16")
    else "torch-geometric 2.8 calls `torch.jit.script`, which torch 2.16 lacks"
)


def obstacle_to(engine):
    """Why an engine, or one of its variants, cannot run here. None if it can."""
    if engine.startswith("fsdp2") and DEVICE == "cpu" and is_before("torch", "2.9"):
        return "FSDP2 on the CPU needs torch 2.9"
    if engine == "zero2-aligned" and is_before("deepspeed", "0.19.7"):
        return "`parameter_alignment` needs deepspeed 0.19.7"
    return None


needs_fsdp2 = pytest.mark.impossible(reason=obstacle_to("fsdp2"))
"""Marks a test that uses FSDP2 beside, or in place of, its `engine`."""


def needs_package(name):
    """A mark for a test of the package with which `name` begins."""
    package = name.partition("-")[0]
    if package == "monai" and not is_before("torch", "2.16"):
        return pytest.mark.impossible(reason="MONAI 1.6 uses TorchScript on import, which torch 2.16 lacks")
    return pytest.mark.impossible(reason=None if find_spec(package) else f"{package} is not installed")


def as_cases(engines):
    """Marks the engines that cannot run here. A parameter that is named `engine` needs no such marks."""
    return [pytest.param(engine, marks=pytest.mark.impossible(reason=obstacle_to(engine))) for engine in engines]
