"""Builds Qwen3.5-35B-A3B at its real size, with seeded weights: python -m benchmarks.suites.full_size

The routed experts are zeros in sparse files. They cost as much to quantise as any others, but reading them
takes no time of the disk, and validation says nothing of them.
"""

from collections.abc import Iterator

from benchmarks.contenders import config_of, ours, scratch, seeded
from benchmarks.figures import Figure, run_suite

WORK = "Qwen3.5-35B-A3B's shape (72 GB), int4"
MODEL = "Qwen/Qwen3.5-35B-A3B"


def measured(what: str, until: str) -> Iterator[Figure]:
    if config := config_of(MODEL):
        with seeded(config, "--sparse-experts") as checkpoint, scratch() as cache:
            built = ours(checkpoint, cache, "precision=int4", until=until)
        yield Figure(f"{what}, {WORK}", "s", [built.seconds])
        yield Figure(
            f"{what}, {WORK}: memory", "GiB", [built.gib], at_most=1.5 if until == "compile" else None
        )


def full_size() -> Iterator[Figure]:
    return measured("Cold build", "compile")


def full_size_validated() -> Iterator[Figure]:
    return measured("Cold build with validation", "validate")


if __name__ == "__main__":
    run_suite(full_size, full_size_validated)
