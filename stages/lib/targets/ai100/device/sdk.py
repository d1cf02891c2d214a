"""Finds what an installed Cloud AI SDK offers: its compiler, its version and the cards that it sees."""

import os
import platform
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal
from xml.etree import ElementTree

from stages.errors import InputError

Chip = Literal["ai100", "ai200"]
CHIP_NAMES: dict[Chip, str] = {"ai100": "Cloud AI 100", "ai200": "Cloud AI 200"}
DEFAULT_CHIP: Final = "ai100"
CHIP_FLAG = "-aic-hw-version"
DEFAULT_ROOT = "/opt/qti-aic"
COMPILERS = {
    "qaic-compile": ("-aic-hw", "-aic-hw-version=ai100"),
    "qaic-exec": ("-aic-hw", "-aic-hw-version=2.0", "-compile-only"),
}
"""These programs lie under `exec/`, newest first. The flags make each compile for the AI 100."""
QUERY_TIMEOUT_S = 30


@dataclass(frozen=True)
class Device:
    id: int
    cores: int
    is_busy: bool = False
    """Whether a program, of this process or another, holds some of its cores."""
    chip: Chip = DEFAULT_CHIP


def compilers_for(arguments: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return the compilers that can take these arguments, each with the flags that come first."""
    names_chip = any(argument.startswith(f"{CHIP_FLAG}=") for argument in arguments)
    return {"qaic-compile": ("-aic-hw",)} if names_chip else dict(COMPILERS)


def find_compiler(root: str) -> Path | None:
    paths = (Path(root).absolute() / "exec" / name for name in COMPILERS)
    return next((path for path in paths if path.is_file() and os.access(path, os.X_OK)), None)


def missing_compiler(root: str) -> str:
    return f"{Path(root) / 'exec'} has no executable {' or '.join(COMPILERS)}"


def compiler_version(root: str) -> str | None:
    """Return the version of the SDK at `root`, or None where it has no compiler."""
    if find_compiler(root) is None:
        return None
    if (version := apps_version(root)) is None:
        raise InputError(
            f"The SDK at {root} has a compiler, but versions/apps.xml gives no base_version, so one "
            "release could not be told from the next. Reinstall the Apps SDK, or state its version, as in "
            "hw.sdk_version=1.22.2.0"
        )
    return version


def apps_version(root: str) -> str | None:
    return _base_version(Path(root) / "versions" / "apps.xml")


def driver_version(root: str) -> str | None:
    return _base_version(Path(root) / "versions" / "platform.xml")


def _base_version(path: Path) -> str | None:
    try:
        return (ElementTree.parse(path).findtext(".//base_version") or "").strip() or None
    except (OSError, ElementTree.ParseError):
        return None


def runtime_folders(root: str) -> dict[str, Path]:
    """Return the folder of each Python module that running on a card needs."""
    dev = Path(root) / "dev"
    return {"qaicrt": dev / "lib" / platform.machine(), "QAicApi_pb2": dev / "python"}


def utility(root: str) -> Path:
    return Path(root) / "tools" / "qaic-util"


def ready_devices(root: str, chip: Chip) -> tuple[Device, ...]:
    """Return the devices of this chip that the driver reports as ready. Without a driver, none are."""
    return tuple(device for device in parse_devices(device_listing(root) or "") if device.chip == chip)


def device_listing(root: str) -> str | None:
    """Return all that `qaic-util -q` prints, or None if it does not run or does not end."""
    try:
        query = subprocess.run(
            [utility(root), "-q"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=QUERY_TIMEOUT_S,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return b"\n".join([query.stdout, query.stderr]).decode(errors="replace")


def denies_access(listing: str) -> bool:
    """Return whether the listing is that of a user who may not open the devices."""
    return bool(re.search("permission|not permitted", listing, re.IGNORECASE)) and not parse_devices(listing)


def device_blocks(listing: str) -> dict[int, str]:
    """Return what the listing says of each device, by its QID."""
    _, *fields = re.split(r"^\s*QID ([0-9]{1,9})\b", listing, flags=re.MULTILINE)
    return dict(zip(map(int, fields[::2]), fields[1::2], strict=True))


def parse_devices(listing: str) -> tuple[Device, ...]:
    """Return the ready devices in the listing."""
    devices = []
    for number, block in device_blocks(listing).items():
        cores, free = (re.search(rf"Nsp {name}:\s*([0-9]{{1,9}})", block) for name in ("Total", "Free"))
        if cores and re.search(r"^\s*Status:\s*Ready\b", block, re.MULTILINE):
            is_busy = bool(free and int(free[1]) < int(cores[1]))
            devices.append(Device(number, int(cores[1]), is_busy, "ai200" if "AIC200" in block else "ai100"))
    return tuple(devices)
