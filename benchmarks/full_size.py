"""Builds and runs Qwen3.5-35B-A3B at its real size, with seeded weights: python -m benchmarks.full_size

The routed experts are zeros in sparse files. They cost as much to read, quantise and run as any others, but
validation then says nothing of them.
"""

import json
import sys
from collections.abc import Iterator

import psutil

from benchmarks.contenders import config_of, ours, run, scratch, seeded
from benchmarks.figures import Figure, run_suite

WORK = "Qwen3.5-35B-A3B's shape (72 GB), int4"
LAYER_BYTES, OTHER_BYTES = 0.62e9, 5e9
"""ONNX Runtime holds the first for each repacked layer. The rest and the system need the second."""


def full_size() -> Iterator[Figure]:
    if not (config := config_of("Qwen/Qwen3.5-35B-A3B")):
        return
    with seeded(config, "--sparse-experts") as checkpoint:
        with scratch() as cache:
            built = ours(checkpoint, cache, "precision=int4")
            yield Figure(f"{WORK}: build", "s", [built.seconds])
            yield Figure(f"{WORK}: build's memory", "GiB", [built.gib], at_most=1.5)
            checked = ours(checkpoint, cache, "precision=int4", until="validate")
            print(checked.build["validation"]["summary"])
            yield Figure(f"{WORK}: validation", "s", [checked.seconds])
            yield Figure(f"{WORK}: validation's memory", "GiB", [checked.gib])
        layers = min(40, int((psutil.virtual_memory().total - OTHER_BYTES) / LAYER_BYTES))
        with scratch() as cache:
            cut = ours(checkpoint, cache, "precision=int4", "model.vision=false", f"model.layers={layers}")
            timed = run(sys.executable, "-c", _TIME, cut.build["programs"]["lang_qpc_path"])
        yield Figure(f"{WORK}, {layers} of 40 layers: decode", "tokens/s", json.loads(timed.stdout))


_TIME = """
import sys, pipeline
with pipeline.load_program(sys.argv[1]) as program:
    runs = [program.generate([range(100, 228)], max_new_tokens=64, ignore_stop=True) for _ in range(4)]
print([run.metrics.decode_tokens_per_s for run in runs[1:]])
"""

if __name__ == "__main__":
    run_suite(full_size)
