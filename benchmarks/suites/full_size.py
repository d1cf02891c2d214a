"""Builds and runs Qwen3.5-35B-A3B at its real size, with seeded weights.

python -m benchmarks.suites.full_size

For the build, the routed experts are zeros in sparse files. They cost as much to read and quantise as any
others, but validation then says nothing of them. The program that is timed comes from a GPTQ checkpoint,
which is small enough for the disk to hold all of its experts.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.contenders import config_of, ours, run, scratch, seeded
from benchmarks.figures import Figure, run_suite

WORK = "Qwen3.5-35B-A3B's shape (72 GB), int4"
MODEL = "Qwen/Qwen3.5-35B-A3B"


def full_size() -> Iterator[Figure]:
    if not (config := config_of(MODEL)):
        return
    with seeded(config, "--sparse-experts") as checkpoint, scratch() as cache:
        built = ours(checkpoint, cache, "precision=int4")
        yield Figure(f"{WORK}: build", "s", [built.seconds])
        yield Figure(f"{WORK}: build's memory", "GiB", [built.gib], at_most=1.5)
        checked = ours(checkpoint, cache, "precision=int4", until="validate")
        print(checked.build["validation"]["summary"])
        yield Figure(f"{WORK}: validation", "s", [checked.seconds])
        yield Figure(f"{WORK}: validation's memory", "GiB", [checked.gib])


def full_size_speed() -> Iterator[Figure]:
    if not (config := config_of(MODEL)):
        return
    work = "Qwen's shape, all 40 layers"
    with scratch() as cache:
        with seeded(config, "--quantise", "gptq") as checkpoint:
            build = ours(checkpoint, cache, "precision=int4", "model.vision=false", "ctx_len=192").build
        timed = run(sys.executable, "-m", "benchmarks.alone", build["programs"]["lang_qpc_path"], 6)
        found, weights = json.loads(timed.stdout), Path(f"{build['onnx_path']}.data").stat().st_size
        from benchmarks.bandwidth import bandwidth, limit  # Its torch would count in the memory above.

        ceiling = limit(build, config, [bandwidth() for _ in found["decode"][1:]])
        yield Figure(f"{work}: decode", "tokens/s", found["decode"][1:], *ceiling, at_least=0.6)
    yield Figure(f"{work}: prefill", "tokens/s", found["prefill"][1:])
    private = [found["private_bytes"] / 2**20]
    yield Figure(f"{work}: private memory", "MiB", private, at_most=weights / 10 / 2**20)


if __name__ == "__main__":
    run_suite(full_size, full_size_speed)
