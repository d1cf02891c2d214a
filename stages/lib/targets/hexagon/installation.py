"""Finds out what this machine has of the compiler and the NPU, without loading either."""

from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from stages.errors import InputError, install_extra

PACKAGE = "onnxruntime-qnn"
INSTALL_EXTRA = f"{install_extra('hexagon')} It needs Linux."


def compiler_version() -> str:
    """Return the versions of the provider, which holds the compiler, and of the runtime that feeds it."""
    try:
        return f"{PACKAGE} {version(PACKAGE)} with onnxruntime {version('onnxruntime')}"
    except PackageNotFoundError as error:
        raise InputError(
            f"Programs for Hexagon are compiled and run by {PACKAGE}, which is missing. {INSTALL_EXTRA}"
        ) from error


def has_npu() -> bool:
    """Say whether Linux offers the NPU's device, which is also how the provider finds out."""
    return any(Path("/dev").glob("fastrpc-cdsp*"))


def runner() -> str:
    """Return what runs a binary on this machine, as a phrase for the user."""
    if has_npu():
        return "the Hexagon NPU"
    return "Qualcomm's emulator on the host (no NPU, and no guide to one's speed)"
