"""Finds the control groups whose limits apply to this process, such as a container's or a service's."""

import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")


def folders(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's group and of each group above it, for cgroup v1 and v2.

    `controller` is a name such as "cpu" or "memory". A folder need not have that controller's files.
    """
    try:
        memberships, mounts = (_lines(PROCESS / name) for name in ("cgroup", "mountinfo"))
    except OSError:  # This is not Linux.
        return
    groups = {}
    for line in memberships:
        _, controllers, group = line.split(":", 2)
        groups.update(dict.fromkeys(controllers.split(","), PurePosixPath(group)))
    for line in mounts:
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            own = groups.get("" if kind == "cgroup2" else controller)
            # A container often sees only a part of the tree, which starts at the mount's root.
            if own and own.is_relative_to(root := _unescaped(root)):
                below = own.relative_to(root)
                yield from (Path(_unescaped(mount_point), each) for each in (below, *below.parents))


def usable_memory() -> int:
    """Return the bytes of the machine's memory, or less if a container or `ulimit` allows less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]  # Importing psutil would slow a hit.
    own = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    limits += [limit for limit in own if limit != resource.RLIM_INFINITY]
    for folder in folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # The group has no such file, or no limit.
                limits.append(int((folder / name).read_text()))
    return min(limits)


def _lines(path: Path) -> list[str]:
    return list(map(os.fsdecode, path.read_bytes().splitlines()))


def _unescaped(path: str) -> str:
    """Undo the octal escapes that the kernel writes for a space or a backslash."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
