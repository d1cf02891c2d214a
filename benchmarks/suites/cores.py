"""Measures how fully a CPU program uses its cores, in int4: python -m benchmarks.suites.cores [NAME ...]

It races the last release and llama.cpp, and shares its builds with `benchmarks.suites.release`.
`cores_full_size` takes 45 GB of disk.
"""

import os
import shutil
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path
from time import sleep

import numpy as np

import pipeline
from benchmarks import arithmetic, bandwidth
from benchmarks.contenders import (
    NEW_TOKENS,
    PROMPT_TOKENS,
    THREADS,
    config_of,
    published,
    run,
    scratch,
    seeded,
)
from benchmarks.figures import Figure, interleave, run_suite
from benchmarks.peers import llama_cpp
from benchmarks.runners import Transformers, text_ids
from benchmarks.suites import full_size, release
from benchmarks.suites.release import figure
from benchmarks.suites.release_worker import Works
from stages.lib.probes.statistics import divergence

LONG_PROMPT = 1024
SLOTS, CTX_LEN = 8, 2048
REPEATS = int(os.environ.get("BENCHMARK_REPEATS", "5"))


def rows(label: str, checkpoint: Path, prefill_gain: float, *, is_seeded: bool = False) -> Iterator[Figure]:
    if not llama_cpp.is_built():
        return
    if not (gguf := release.WORK / f"{checkpoint.name}-gguf" / "Q4_0.gguf").exists():
        gguf.parent.mkdir(parents=True, exist_ok=True)
        llama_cpp.convert(checkpoint, gguf.parent, ["Q4_0"], seeded=is_seeded)
    short, long, peer, bandwidths, peaks = ([], []), ([], []), ([], []), [], []
    with release.both(checkpoint, SLOTS, CTX_LEN) as race:
        race(1, "alone", LONG_PROMPT, 2)
        for _ in range(REPEATS):
            for kept, turns, lengths, theirs in (
                (short, 3, (PROMPT_TOKENS, NEW_TOKENS), peer[0]),
                (long, 1, (LONG_PROMPT, 2), peer[1]),
            ):
                for own, results in zip(kept, race(turns, "alone", *lengths), strict=True):
                    own += results
                theirs.append(llama_cpp.rates(gguf, *lengths))
            bandwidths.append(bandwidth.bandwidth())
            peaks.append(arithmetic.peak())
        if not is_seeded:
            yield loss(label, checkpoint, race)
    build = release.built("ours", checkpoint, SLOTS, CTX_LEN)
    yield (decode := figure(f"{label}: decode", "tokens/s", short, itemgetter("decode"), at_least=1.2))
    yield Figure(decode.work, decode.unit, decode.ours, "Q4_0", [rates.decode for rates in peer[0]])
    ceiling = bandwidth.limit(build, checkpoint, bandwidths)
    yield Figure(decode.work, decode.unit, decode.ours, *ceiling, at_least=0.75)
    work = f"{label}: prefill of {LONG_PROMPT} tokens"
    yield (prefill := figure(work, "tokens/s", long, itemgetter("prefill"), at_least=prefill_gain))
    yield Figure(work, prefill.unit, prefill.ours, "Q4_0", [rates.prefill for rates in peer[1]])
    yield Figure(work, prefill.unit, prefill.ours, *arithmetic.limit(build, checkpoint, peaks))
    opened = partial(pipeline.load_program, build["programs"]["lang_qpc_path"])
    with opened(threads=THREADS) as shared, opened(threads=1) as single:
        if shutil.which("perf"):
            yield Figure(
                f"{label}: decode with one thread at work", "%", [share_alone(Works(shared))], at_most=5
            )
        yield beside_a_busy_process(label, Works(shared), Works(single))


def loss(label: str, checkpoint: Path, race: Callable[..., list[list[str]]]) -> Figure:
    ids = text_ids(checkpoint)
    original = Transformers(checkpoint).logits(ids)
    with scratch() as folder:
        files = race(1, "save_logits", ids, str(folder))
        return figure(
            f"{label}: KL",
            "nats",
            files,
            lambda file: float(divergence(np.load(file), original).mean()),
            at_most=1,
        )


def decode_rate(works: Works) -> float:
    return works.alone(8, 2 * NEW_TOKENS)["decode"]


def beside_a_busy_process(label: str, shared: Works, single: Works) -> Figure:
    timers: dict[str, Callable[[], float]] = {
        "all": partial(decode_rate, shared),
        "one": partial(decode_rate, single),
    }
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            rates = interleave(timers, 1 + REPEATS)
        finally:
            busy.kill()
    work = f"{label}: decode beside a busy process"
    return Figure(work, "tokens/s", rates["all"][1:], "one thread", rates["one"][1:], at_least=1)


def share_alone(works: Works) -> float:
    """Return the percentage of decoding, Python included, in which only one of two threads is at work.

    Both work while the library's worker is in a kernel, unless the scheduler's thread is waiting for it.
    """
    decode_rate(works)
    with scratch() as folder:
        record = "perf", "record", "-q", "-F", "4000", "-o", folder / "samples", "-p", str(os.getpid())
        with subprocess.Popen(record) as recorder:
            sleep(1)
            for _ in range(REPEATS):
                works.alone(1, 3 * NEW_TOKENS)
            recorder.send_signal(signal.SIGINT)
        samples = run("perf", "script", "-i", folder / "samples", "-F", "tid,ip,sym,dso").stdout
    by_thread: dict[str, Counter[str]] = defaultdict(Counter)
    for thread, _, symbol, *_, library in map(str.split, samples.splitlines()):
        is_kernel = "/targets/cpu/" in library or "/libm." in library or symbol.startswith("__mem")
        by_thread[thread][symbol.partition(".")[0] if is_kernel else "outside"] += 1
    worker = sum((own for own in by_thread.values() if own["wait_for_work"]), Counter())
    others = sum(by_thread.values(), Counter()) - worker
    together = worker.total() - worker["outside"] - worker["wait_for_work"] - others["wait_for_workers"]
    return 100 * (1 - together / others.total())


def cores_smollm2() -> Iterator[Figure]:
    yield from rows("SmolLM2", published("smollm2_135m"), 1.2)


def cores_granite() -> Iterator[Figure]:
    yield from rows("Granite MoE", published("granite_moe_1b"), 1.2)


def cores_qwen() -> Iterator[Figure]:
    if checkpoint := release.qwen_checkpoint():
        yield from rows("Qwen's shape", checkpoint, 1.4, is_seeded=True)


def cores_full_size() -> Iterator[Figure]:
    """The sides do not take turns, since memory holds only one of their programs.

    The checkpoint is GPTQ, which is small enough for the disk to hold experts that are not zeros.
    """
    if not (config := config_of(full_size.MODEL)):
        return
    label, short, long = "Qwen's shape, all 40 layers", [], []
    with seeded(config, "--quantise", "gptq") as checkpoint:
        for side in release.trees():
            with scratch() as folder, release.worker(side, checkpoint, 1, CTX_LEN, work=folder) as ask:
                ask("alone", LONG_PROMPT, NEW_TOKENS)
                short.append([ask("alone", PROMPT_TOKENS, NEW_TOKENS) for _ in range(3)])
                long.append([ask("alone", LONG_PROMPT, 2) for _ in range(2)])
                if side != release.RELEASE:
                    build = release.built(side, checkpoint, 1, CTX_LEN, work=folder)
                    ceiling = bandwidth.limit(build, config, [bandwidth.bandwidth() for _ in range(3)])
    yield (decode := figure(f"{label}: decode", "tokens/s", short, itemgetter("decode"), at_least=17 / 15))
    yield Figure(decode.work, decode.unit, decode.ours, *ceiling)
    work = f"{label}: prefill of {LONG_PROMPT} tokens"
    yield figure(work, "tokens/s", long, itemgetter("prefill"), at_least=1.4)


if __name__ == "__main__":
    run_suite(cores_smollm2, cores_granite, cores_qwen, cores_full_size)
