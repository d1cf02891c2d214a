"""Builds two seeded layers of each model that is published quantised: python -m benchmarks.quantised

The tensors have their published widths and layouts. The two layers of Qwen3.8 would take 52 GB, so their
routed experts are zeros in sparse files, and their export takes 32 GB.
"""

from collections.abc import Iterator

from benchmarks.contenders import config_of, ours, scratch, seeded
from benchmarks.figures import Figure, run_suite

PUBLISHED = (
    "Qwen/Qwen2-VL-2B-Instruct-AWQ",
    "openai/gpt-oss-20b",
    "Qwen/Qwen3.5-122B-A10B-FP8",
    "nvidia/Qwen3.5-397B-A17B-NVFP4",
    "Qwen/Qwen3.8-2.4T-A95B-FP8",
)
"""These models are published quantised. The smallest layers come first."""


def quantised() -> Iterator[Figure]:
    for model in PUBLISHED:
        if config := config_of(model):
            flags = ["--sparse-experts"] * ("2.4T" in model)
            with seeded(config, "--layers", 2, *flags) as checkpoint, scratch() as cache:
                built = ours(checkpoint, cache, "precision=int4")
            print(*built.build["notes"], sep="\n")
            yield Figure(f"{model}, 2 layers, int4: build", "CPU-s", [built.cpu_seconds])
            yield Figure(f"{model}, 2 layers, int4: build's memory", "GiB", [built.gib], at_most=1.5)


if __name__ == "__main__":
    run_suite(quantised)
