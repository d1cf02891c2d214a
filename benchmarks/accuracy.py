"""Measures calibrated builds beside llama.cpp's files of their size: python -m benchmarks.accuracy [NAME ...]

$LLAMA_CPP names a copy of llama.cpp's source, for its converter. Its programs must be on the PATH.
"""

import json
import os
import shutil
import sys
from collections.abc import Generator, Iterator
from itertools import chain, zip_longest
from pathlib import Path

from benchmarks.contenders import THREADS, Run, ours, published, run, scratch
from benchmarks.figures import Figure, run_suite
from stages.lib.probes.passages import PASSAGES

WINDOW, WINDOWS = 256, 8
FORMATS = {"Q4_0": ("int4", 0.5), "Q4_K_M": ("int4", 0.8), "Q8_0": ("int8", 1)}
"""For each of llama.cpp's formats, our precision and the most that our KL may be as a share of its KL."""
SMALLEST = "Q4_0"
SOURCE = Path(os.environ.get("LLAMA_CPP", "llama.cpp"))


def has_llama_cpp() -> bool:
    found = (SOURCE / "convert_hf_to_gguf.py").exists() and shutil.which("llama-quantize") is not None
    if not found:
        print("Skipped: set LLAMA_CPP to llama.cpp's source, and put its programs on the PATH.")
    return found


def run_llama_cpp(checkpoint: Path, folder: Path) -> dict[str, int]:
    """Write each format's predictions as `<format>.logits`, and return the bytes of its tensors."""
    original, text, sizes = folder / "original.gguf", folder / "text.txt", {}
    text.write_text("\n".join(chain(*zip_longest(*PASSAGES.values(), fillvalue=""))))  # The kinds take turns.
    run(sys.executable, SOURCE / "convert_hf_to_gguf.py", checkpoint, "--outtype=bf16", "--outfile", original)
    for name in FORMATS:
        file = folder / f"{name}.gguf"
        run("llama-quantize", original, file, name, THREADS)
        # A build with BLAS multiplies these windows in float32, so it is spared the rounding of activations.
        settings = ("-c", WINDOW, "-b", WINDOW, "--chunks", WINDOWS, "-t", THREADS, "-ngl", 0, "--no-escape")
        run(
            "llama-perplexity",
            "-m",
            file,
            "-f",
            text,
            *settings,
            "--save-all-logits",
            folder / f"{name}.logits",
        )
        dump = (sys.executable, SOURCE / "gguf-py/gguf/scripts/gguf_dump.py", file, "--data-offset")
        sizes[name] = file.stat().st_size - int(run(*dump).stdout)
    return sizes


def compare(label: str, checkpoint: Path) -> Generator[Figure, None, tuple[Run, Run]]:
    """Yield the KL and size in each format, and return the cold builds: calibrated, then plain."""
    with scratch() as folder:
        sizes = run_llama_cpp(checkpoint, folder)
        builds = {"plain": ours(checkpoint, folder / "plain", "precision=int4", f"ctx_len={2 * WINDOW}")}
        for name, (precision, _) in FORMATS.items():
            settings = f"precision={precision}", f"quantize.max_size={sizes[name]}", f"ctx_len={2 * WINDOW}"
            builds[name] = ours(checkpoint, folder / "calibrated", *settings)
        programs = {name: each.build["programs"]["lang_qpc_path"] for name, each in builds.items()}
        scoring = (sys.executable, "-m", "benchmarks.scoring", checkpoint, folder, json.dumps(programs))
        kl, decode = json.loads(run(*scoring).stdout)
        megabytes = {
            name: Path(f"{each.build['onnx_path']}.data").stat().st_size / 1e6
            for name, each in builds.items()
        }

    def work(name: str, kind: str) -> str:
        return f"{label}, {kind}, {megabytes[name]:.1f} MB: KL (± {kl[name]['error']:.2g})"

    yield Figure(
        f"{work('plain', 'plain int4')} on {kl['plain']['tokens']} tokens", "nats", [kl["plain"]["value"]]
    )
    for name, (_, share) in FORMATS.items():
        theirs = kl[f"{name}.logits"]
        peer = f"{name}, {sizes[name] / 1e6:.1f} MB (± {theirs['error']:.2g})"
        yield Figure(
            work(name, "calibrated"), "nats", [kl[name]["value"]], peer, [theirs["value"]], at_most=share
        )
    speeds = decode[SMALLEST], "plain int4", decode["plain"]
    yield Figure(f"{label}, calibrated to {SMALLEST}'s size: decode", "tokens/s", *speeds, at_least=0.9)
    return builds[SMALLEST], builds["plain"]


def calibrated_smollm2() -> Iterator[Figure]:
    if not has_llama_cpp():
        return
    calibrated, plain = yield from compare("SmolLM2", published("smollm2_135m"))
    work = "Cold build, SmolLM2 calibrated"
    yield Figure(work, "s", [calibrated.seconds], "plain int4", [plain.seconds], at_most=20)
    yield Figure(work, "CPU-s", [calibrated.cpu_seconds], "plain int4", [plain.cpu_seconds], at_most=20)
    yield Figure(f"{work}: memory", "GiB", [calibrated.gib])


def calibrated_granite() -> Iterator[Figure]:
    if not has_llama_cpp():
        return
    checkpoint, work = published("granite_moe_1b"), "Cold build, Granite MoE calibrated"
    whole, plain = yield from compare("Granite MoE", checkpoint)
    yield Figure(work, "s", [whole.seconds], "plain int4", [plain.seconds])
    yield Figure(work, "CPU-s", [whole.cpu_seconds], "plain int4", [plain.cpu_seconds])
    yield Figure(f"{work}: memory", "GiB", [whole.gib], at_most=4)
    with scratch() as cache:
        cut = ours(checkpoint, cache, "precision=int4", "quantize.calibration=self", "model.layers=6")
    yield Figure(f"{work}: memory with 24 layers", "GiB", [whole.gib], "6 layers", [cut.gib], at_most=1.1)


if __name__ == "__main__":
    run_suite(calibrated_smollm2, calibrated_granite)
