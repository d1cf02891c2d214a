"""Work is spread over as many threads as this process has cores to itself."""

import os
from contextlib import suppress
from pathlib import Path

from stages.lib import cgroups

PROCESSORS = Path("/sys/devices/system/cpu")


def usable_cores() -> int:
    """Return the cores that this process may run on, or its CPU quota or `$PIPELINE_THREADS` if less.

    A container may have fewer cores than its machine, and a Ray task is told how many it has reserved.
    """
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits += (quota for group in cgroups.folders("cpu") if (quota := _quota(group)) is not None)
    if (reserved := os.environ.get("PIPELINE_THREADS", "")).isdecimal():
        limits.append(int(reserved))
    return max(1, min(limits))


def default_threads() -> int:
    """Return the threads for a program: the usable cores, but only one hardware thread of a physical core."""
    return min(usable_cores(), len(core_folders()) or usable_cores())


def core_folders() -> list[Path]:
    """Return Linux's description of one hardware thread of each core that this process may run on."""
    cores = {}
    with suppress(AttributeError, OSError):
        for number in os.sched_getaffinity(0):
            folder = PROCESSORS / f"cpu{number}"
            cores[(folder / "topology/thread_siblings_list").read_text()] = folder
        return list(cores.values())
    return []


def _quota(group: Path) -> int | None:
    """Return the whole cores that a cgroup may keep busy. One thread more would get them all paused."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = (word for name in names for word in (group / name).read_text().split())
            return int(quota) // int(period) if quota.isdecimal() else None  # No limit is "max", or -1.
    return None
