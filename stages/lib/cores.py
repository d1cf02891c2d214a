"""Work is spread over as many threads as this process has cores to itself."""

import os


def usable_cores() -> int:
    """Return the cores that this process may run on, or `$PIPELINE_THREADS` if that is fewer.

    A container may have fewer cores than its machine, and a Ray task is told how many it has reserved.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get("PIPELINE_THREADS", "")
    return max(1, min(cores, int(limit))) if limit.isdecimal() else cores
