"""Measures calibrated builds beside llama.cpp's files: python -m benchmarks.suites.accuracy [NAME ...]"""

import inspect
import json
import sys
import textwrap
from collections.abc import Generator, Iterator
from itertools import chain, zip_longest
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.contenders import ROOT, THREADS, Run, ours, published, run, scratch
from benchmarks.figures import Figure, run_suite
from benchmarks.peers import llama_cpp
from stages.lib.probes.passages import PASSAGES

WINDOW, WINDOWS = 256, 8
FORMATS = {"Q4_0": ("int4", 0.5), "Q4_K_M": ("int4", 0.8), "Q8_0": ("int8", 1)}
"""For each of llama.cpp's formats, our precision and the most that our KL may be as a share of its KL."""
SMALLEST = "Q4_0"
PASSAGES_IN_TURN = "\n".join(chain(*zip_longest(*PASSAGES.values(), fillvalue="")))


def run_llama_cpp(files: dict[str, Path], folder: Path, scored: str = PASSAGES_IN_TURN) -> dict[str, int]:
    """Write each format's predictions as `<format>.logits`, and return the bytes of its tensors."""
    (text := folder / "text.txt").write_text(scored)
    windows = ("-f", text, "--no-escape", "-c", WINDOW, "-b", WINDOW, "--chunks", WINDOWS, "-t", THREADS)
    for file in files.values():
        saving = ("--save-all-logits", file.with_suffix(".logits"))
        run(llama_cpp.program("llama-perplexity"), "-m", file, *windows, *saving)
    return {name: llama_cpp.tensor_bytes(file) for name, file in files.items()}


def score(checkpoint: Path, folder: Path, builds: dict[str, Run]) -> list[dict]:
    """Return the KL of each build and of each `.logits` in the folder, and the first two builds' speeds."""
    programs = {name: each.build["programs"]["lang_qpc_path"] for name, each in builds.items()}
    scoring = (sys.executable, "-m", "benchmarks.scoring", checkpoint, folder, json.dumps(programs))
    return json.loads(run(*scoring).stdout)


def weight_megabytes(built: Run) -> float:
    return Path(f"{built.build['onnx_path']}.data").stat().st_size / 1e6


def compare(label: str, checkpoint: Path) -> Generator[Figure, None, tuple[Run, Run]]:
    """Yield the KL and size in each format, and return the cold builds: calibrated, then plain."""
    with scratch() as folder:
        sizes = run_llama_cpp(llama_cpp.convert(checkpoint, folder, FORMATS), folder)
        builds = {"plain": ours(checkpoint, folder / "plain", "precision=int4", f"ctx_len={2 * WINDOW}")}
        for name, (precision, _) in FORMATS.items():
            settings = f"precision={precision}", f"quantize.max_size={sizes[name]}", f"ctx_len={2 * WINDOW}"
            builds[name] = ours(checkpoint, folder / "calibrated", *settings)
        kl, decode = score(checkpoint, folder, builds)
        megabytes = {name: weight_megabytes(each) for name, each in builds.items()}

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
    if not llama_cpp.is_built():
        return
    calibrated, plain = yield from compare("SmolLM2", published("smollm2_135m"))
    work = "Cold build, SmolLM2 calibrated"
    yield Figure(work, "s", [calibrated.seconds], "plain int4", [plain.seconds], at_most=20)
    yield Figure(work, "CPU-s", [calibrated.cpu_seconds], "plain int4", [plain.cpu_seconds])
    yield Figure(f"{work}: memory", "GiB", [calibrated.gib])


def calibrated_granite() -> Iterator[Figure]:
    if not llama_cpp.is_built():
        return
    checkpoint, work = published("granite_moe_1b"), "Cold build, Granite MoE calibrated"
    whole, plain = yield from compare("Granite MoE", checkpoint)
    yield Figure(work, "s", [whole.seconds], "plain int4", [plain.seconds])
    yield Figure(f"{work}: memory", "GiB", [whole.gib], at_most=4)
    with scratch() as cache:
        cut = ours(checkpoint, cache, "precision=int4", "quantize.calibration=self", "model.layers=6")
    yield Figure(f"{work}: memory with 24 layers", "GiB", [whole.gib], "6 layers", [cut.gib], at_most=1.1)


def technical_text(start: int, stop: int) -> str:
    """Return these characters of a licence, of Python source and of Python's reference."""
    kinds = (
        (ROOT / "LICENSE").read_text(),
        inspect.getsource(textwrap),
        topics["execmodel"] + topics["import"],
    )
    return "\n\n".join(text[start:stop] for text in kinds)


def same_text(label: str, checkpoint: Path) -> Iterator[Figure]:
    """Both sides calibrate on one text, which is short enough that we read all of it."""
    if not llama_cpp.is_built():
        return
    name = "IQ4_XS"
    scored = {"more text of its kinds": technical_text(9000, 13000), "other kinds of text": PASSAGES_IN_TURN}
    with scratch() as folder:
        (text := folder / "calibration.txt").write_text(technical_text(0, 9000))
        files = llama_cpp.convert(checkpoint, folder, [name], calibration=text)
        size = llama_cpp.tensor_bytes(files[name])
        settings = f"quantize.calibration={text}", f"quantize.max_size={size}", f"ctx_len={2 * WINDOW}"
        built = ours(checkpoint, folder / "cache", "precision=int4", *settings)
        work = f"{label}, calibrated on {built.build['calibration']['tokens']} tokens"
        for kind, held_out in scored.items():
            run_llama_cpp(files, folder, held_out)
            kl, _ = score(checkpoint, folder, {"ours": built})
            own, theirs = kl["ours"], kl[f"{name}.logits"]
            yield Figure(
                f"{work}, {weight_megabytes(built):.1f} MB: KL (± {own['error']:.2g}) on {kind}",
                "nats",
                [own["value"]],
                f"{name} with an importance matrix, {size / 1e6:.1f} MB (± {theirs['error']:.2g})",
                [theirs["value"]],
                at_most=0.7,
            )
    yield Figure(f"{work}: cold build", "CPU-s", [built.cpu_seconds])
    yield Figure(f"{work}: memory", "GiB", [built.gib])


def same_text_smollm2() -> Iterator[Figure]:
    yield from same_text("SmolLM2", published("smollm2_135m"))


def same_text_granite() -> Iterator[Figure]:
    yield from same_text("Granite MoE", published("granite_moe_1b"))


def validation_memory() -> Iterator[Figure]:
    with scratch() as cache:
        for precision in ("int8", "int4"):
            checked = ours(published("granite_moe_1b"), cache, f"precision={precision}", until="validate")
            print(checked.build["validation"]["summary"])
            yield Figure(f"Validating Granite MoE {precision}: memory", "GiB", [checked.gib], at_most=4)
        settings = "hw=ai100", "batch_size=8", "ctx_len=16384"
        ours("llama", cache, *settings, until="load")  # A plan needs the model's sizes.
        plan = (sys.executable, "-m", "pipeline", "plan", "model=llama", *settings, f"cache.dir={cache}")
        planned = [run(*plan, "--json").build["memory_bytes"] / 2**30]
        built = ours("llama", cache, *settings, until="validate")
        yield Figure("Validating a long context: memory", "GiB", [built.gib], "`plan`", planned, at_most=1.5)


if __name__ == "__main__":
    run_suite(calibrated_smollm2, calibrated_granite, same_text_smollm2, same_text_granite, validation_memory)
