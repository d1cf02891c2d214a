"""Checks this machine's SDK, driver, rights, Python and cards, and then the forms that programs rely on."""

import platform
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from stages.errors import InputError
from stages.lib.targets.ai100.device import sdk
from stages.lib.targets.ai100.options import AUTO, Settings, sdk_root
from stages.lib.targets.checks import Check

_IMPORT_RUNTIME = "import sys; sys.path += sys.argv[1:]; import qaicrt, QAicApi_pb2"
_INSTALL_PLATFORM = "Install the Cloud AI Platform SDK, of the same release as the Apps SDK."


def checks(settings: Settings, scratch: Path) -> Iterator[Check]:
    root = sdk_root(settings)
    listing = sdk.device_listing(root)
    yield (compiler := _compiler(settings, root))
    yield _driver(root, listing)
    yield (rights := _rights(listing))
    yield (python := _python(root, has_driver=listing is not None))
    yield _cards(settings, listing, may_open=rights.status != "failed")
    if compiler.status != "ok":
        yield Check("Forms", "skipped", "The graphs that try each form need the compiler.")
        return
    from stages.lib.targets.ai100.doctor.trying import try_forms

    yield from try_forms(settings, scratch, sdk.parse_devices(listing or "") if python.status == "ok" else ())


def _compiler(settings: Settings, root: str) -> Check:
    if (compiler := sdk.find_compiler(root)) is None:
        return Check(
            "SDK",
            "failed" if settings.sdk == "required" else "warning",
            f"{sdk.missing_compiler(root)}, so a build writes the compiler's inputs and no QPC.",
            "Install the Cloud AI Apps SDK, or name its folder: doctor hw=ai100 hw.sdk_root=FOLDER",
        )
    try:
        version = settings.sdk_version or sdk.compiler_version(root)
    except InputError as error:
        return Check("SDK", "failed", f"{compiler} is of no known release.", str(error))
    return Check("SDK", "ok", f"{compiler} is of release {version}.")


def _driver(root: str, listing: str | None) -> Check:
    apps, driver = sdk.apps_version(root), sdk.driver_version(root)
    if listing is None:
        finding = f"{sdk.utility(root)} gives no answer, so programs run on the CPU."
        if sdk.utility(root).exists():
            return Check("Driver", "failed", finding, f"Run it with -q to see why. {_INSTALL_PLATFORM}")
        return Check(
            "Driver", "warning", finding, f"Only a machine with a card needs it. {_INSTALL_PLATFORM}"
        )
    if apps and driver and apps.split(".")[:2] != driver.split(".")[:2]:
        finding = f"The driver is of release {driver}, and may not load what the compiler of {apps} builds."
        return Check("Driver", "warning", finding, _INSTALL_PLATFORM)
    return Check("Driver", "ok", f"The Platform SDK is of release {driver or 'unknown'}.")


def _rights(listing: str | None) -> Check:
    if listing is not None and sdk.denies_access(listing):
        return Check(
            "Rights",
            "failed",
            "This user may not open the cards.",
            "Join the group qaic with `sudo usermod -aG qaic $USER`, and log in again. A container also "
            "needs the devices under /dev/accel.",
        )
    if sdk.parse_devices(listing or ""):
        return Check("Rights", "ok", "This user may open the cards.")
    return Check("Rights", "skipped", "There is no ready card to open.")


def _python(root: str, *, has_driver: bool) -> Check:
    """Import the runtime in another process, since a module for another ABI may crash its importer."""
    if not has_driver:
        return Check("Python", "skipped", "The SDK's runtime comes with the driver.")
    folders, python = sdk.runtime_folders(root), f"Python {platform.python_version()}"
    command = [sys.executable, "-P", "-c", _IMPORT_RUNTIME, *map(str, folders.values())]
    ran = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if ran.returncode == 0:
        return Check("Python", "ok", f"{python} imports the SDK's runtime.")
    log = ran.stderr.decode(errors="replace").strip() or f"exit status {ran.returncode}"
    modules = ", ".join(sorted(path.name for path in folders["qaicrt"].glob("qaicrt*"))) or "no qaicrt"
    return Check(
        "Python",
        "failed",
        f"{python} cannot import the SDK's runtime ({log.splitlines()[-1]}).",
        f"Install protobuf, and use a Python that the SDK was built for: {folders['qaicrt']} has {modules}.",
        log,
    )


def _cards(settings: Settings, listing: str | None, *, may_open: bool) -> Check:
    if listing is None or not may_open:
        return Check("Cards", "skipped", "The cards are listed by the driver, to a user who may open them.")
    blocks, ready = sdk.device_blocks(listing), sdk.parse_devices(listing)
    if not blocks:
        remedy = "If one is fitted, see that `lspci` lists it and that the kernel module qaic is loaded."
        return Check("Cards", "warning", "The driver sees no card, so programs run on the CPU.", remedy)
    if unusable := sorted(blocks.keys() - {device.id for device in ready}):
        finding = f"QID {_listed(unusable)} is not ready."
        remedy = "`qaic-util -q` gives its status. A card takes a while after a start."
        return Check("Cards", "warning" if ready else "failed", finding, remedy)
    if others := [device for device in ready if device.chip != settings.chip]:
        finding = f"QID {_listed([device.id for device in others])} is a {sdk.CHIP_NAMES[others[0].chip]}."
        return Check("Cards", "warning", finding, f"To use it, give hw={others[0].chip}, here and in builds.")
    cores = min(device.cores for device in ready)
    found = f"QID {_listed([device.id for device in ready])} is ready, with {cores} cores."
    if cores < settings.num_cores:
        return Check(
            "Cards", "warning", found, f"Build with hw.num_cores={cores}, or with the card's preset."
        )
    if settings.num_devices != AUTO and len(ready) < settings.num_devices:
        return Check("Cards", "warning", found, f"Build with hw.num_devices={len(ready)} or fewer.")
    if busy := [device.id for device in ready if device.is_busy]:
        remedy = f"End what holds the cores of QID {_listed(busy)}, or pick others with hw.device_ids."
        return Check("Cards", "warning", found, remedy)
    if len(ready) > 1 and not all("MDP+" in block for block in blocks.values()):
        remedy = (
            "For hw.num_devices above 1, enable multi-device partitioning, as the Platform SDK's guide says."
        )
        return Check("Cards", "warning", found, remedy)
    return Check("Cards", "ok", found)


def _listed(ids: list[int]) -> str:
    return ", ".join(map(str, ids))
