"""Measures a build's time from load to compile, and its memory.

python -m benchmarks.suites.builds [NAME ...]
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.contenders import Run, config_of, genai, mobius, ours, published, run, scratch, seeded
from benchmarks.figures import Figure, interleave, run_suite

REPEATS = 3
MEMORY_GIB = 1.5


def cold(build: Callable[[Path], Run], start: Path | None = None) -> Callable[[], Run]:
    """Return a measurement that builds into an empty folder each time, or into a copy of `start`."""

    def measure() -> Run:
        with scratch() as folder:
            if start:
                shutil.copytree(start, folder, dirs_exist_ok=True)
            return build(folder)

    return measure


def seconds(runs: Sequence[Run]) -> list[float]:
    return [each.seconds for each in runs]


def gib(runs: Sequence[Run]) -> list[float]:
    return [each.gib for each in runs]


def small_model() -> Iterator[Figure]:
    checkpoint, lengths = published("smollm2_135m"), iter(range(1000, 2000))
    with scratch() as warm:
        ours(checkpoint, warm)
        contenders = {
            "cold": cold(lambda out: ours(checkpoint, out)),
            "genai": cold(lambda out: genai(checkpoint, out, "fp32")),
            "ctx_len": lambda: ours(checkpoint, warm, f"ctx_len={next(lengths)}"),
            "again": lambda: ours(checkpoint, warm),
        }
        runs = interleave(contenders, REPEATS)
    peer = ("genai", seconds(runs["genai"]))
    yield Figure("Cold build, SmolLM2 fp32", "s", seconds(runs["cold"]), *peer, at_most=1)
    yield Figure("A new `ctx_len` for SmolLM2", "s", seconds(runs["ctx_len"]), *peer, at_most=1 / 5)
    yield Figure("The same build again", "s", seconds(runs["again"]), at_most=0.7)


def quantised_model() -> Iterator[Figure]:
    if not (config := config_of("meta-llama/Llama-3.2-1B-Instruct")):
        return
    with seeded(config) as base, seeded(config, "--seed", 1) as tuned, scratch() as traced:
        ours(base, traced, until="transform")
        contenders = {
            "cold": cold(lambda out: ours(base, out, "precision=int4")),
            "genai": cold(lambda out: genai(base, out, "int4")),
            "tuned": cold(lambda out: ours(tuned, out, "precision=int4"), start=traced),
        }
        runs = interleave(contenders, REPEATS)
    work, peer = "Cold build, Llama-3.2-1B's shape, int4", ("genai", seconds(runs["genai"]))
    yield Figure(work, "s", seconds(runs["cold"]), *peer, at_most=1 / 2)
    yield Figure(f"{work}: memory", "GiB", gib(runs["cold"]), "genai", gib(runs["genai"]), at_most=1 / 4)
    yield Figure("A fine-tune of that model", "s", seconds(runs["tuned"]), *peer, at_most=1 / 3)


def mixture() -> Iterator[Figure]:
    checkpoint = published("granite_moe_1b")
    contenders = {
        "ours": cold(lambda out: ours(checkpoint, out)),
        "mobius": cold(lambda out: mobius(checkpoint, out)),
    }
    runs = interleave(contenders, REPEATS)
    work = "Cold build, granite MoE fp32"
    yield Figure(work, "s", seconds(runs["ours"]), "mobius", seconds(runs["mobius"]), at_most=1 / 2)
    yield Figure(f"{work}: memory", "GiB", gib(runs["ours"]), at_most=MEMORY_GIB)


def depth() -> Iterator[Figure]:
    config = published("smollm2_135m")
    with seeded(config, "--layers", 300) as deep, seeded(config, "--layers", 30) as shallow:
        contenders = {
            "deep": cold(lambda out: ours(deep, out)),
            "shallow": cold(lambda out: ours(shallow, out)),
        }
        runs = interleave(contenders, REPEATS)
    for stage, what, bound in (("transform", "trace", 1.1), ("export", "export", 10)):
        many, few = ([each.stage_seconds(stage) for each in runs[name]] for name in contenders)
        yield Figure(f"SmolLM2's shape with 300 layers: {what}", "s", many, "30 layers", few, at_most=bound)
    memory = gib(runs["deep"]), "30 layers", gib(runs["shallow"])
    yield Figure("SmolLM2's shape with 300 layers: memory", "GiB", *memory, at_most=1.1)


def streaming() -> Iterator[Figure]:
    if not (config := config_of("Qwen/Qwen3-4B")):
        return
    copy_and_hash = 'cp "$0"/*.safetensors "$1" && sha256sum "$0"/*.safetensors'
    with seeded(config) as checkpoint:
        contenders = {
            "ours": cold(lambda out: ours(checkpoint, out, "hw=ai100", until="export")),
            "copy": cold(lambda out: run("sh", "-c", copy_and_hash, checkpoint, out)),
        }
        runs = interleave(contenders, REPEATS)
    work, peer = "fp16 export, Qwen3-4B's shape (8 GB)", ("`cp` and `sha256sum`", seconds(runs["copy"]))
    yield Figure(work, "s", seconds(runs["ours"]), *peer, at_most=2)
    yield Figure(f"{work}: memory", "GiB", gib(runs["ours"]), at_most=MEMORY_GIB)


def pipelines() -> Iterator[Figure]:
    """The experts are zeros in sparse files. The larger model is in 4 bits, since in fp16 it takes 56 GB."""
    for model, stored, precision in (
        ("Qwen/Qwen3-VL-235B-A22B-Instruct", "none", "mxfp6"),
        ("Qwen/Qwen3.5-397B-A17B", "gptq", "int4"),
    ):
        if config := config_of(model):
            flags = ("--layers", 4, "--sparse-experts", "--quantise", stored)
            with seeded(config, *flags) as checkpoint, scratch() as cache:
                built = ours(checkpoint, cache, "hw=ai100_ultra", "hw.partitions=4", f"precision={precision}")
            work = f"{model}, 4 layers in 4 partitions, {precision}"
            yield Figure(work, "CPU-s", [built.cpu_seconds])
            yield Figure(f"{work}: memory", "GiB", [built.gib], at_most=2)


if __name__ == "__main__":
    run_suite(small_model, quantised_model, mixture, depth, streaming, pipelines)
