"""Measures this commit beside the last release, in int4: python -m benchmarks.suites.release [NAME ...]

The release is unpacked from git. It and both sides' builds are kept in `$BENCHMARK_WORK`, or else beside the
results, so only the first run pays for them.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from time import sleep
from typing import Any

from benchmarks.contenders import (
    NEW_TOKENS,
    PROMPT_TOKENS,
    ROOT,
    THREADS,
    Run,
    published,
    qwen_config,
    run,
    scratch,
)
from benchmarks.figures import RESULTS, Figure, interleave, run_suite

RELEASE = "2dcf48c"
WORK = Path(os.environ.get("BENCHMARK_WORK", RESULTS / "release")).absolute()
MIB = 2**20
TOKEN_BYTES = 30 * 2 * 3 * 64 * 4
"""A token's state in SmolLM2: layers, keys and values, heads, their width, and float32."""
A_WORD = 260
"""This is " the" in SmolLM2's vocabulary."""
CLIENTS, LONG_PROMPT = 8, 2000
_SETTLE_S = 0.3
"""Idle thread pools spin for a while, at the cost of whoever runs next."""


@cache
def trees() -> dict[str, Path]:
    """Return the source of each side, with its kernels and its bytecode compiled as an install would."""
    if not (released := WORK / RELEASE).exists():
        (unpacked := WORK / "unpacking").mkdir(parents=True, exist_ok=True)
        run("git", "archive", "--output", WORK / "release.tar", RELEASE)
        shutil.unpack_archive(WORK / "release.tar", unpacked)
        kernels = unpacked / "stages/lib/targets/cpu/kernels"
        compilation = runpy.run_path(str(kernels / "compilation.py"))
        for name in compilation["INSTRUCTION_SETS"]:
            compilation["compile_library"](name, kernels)
        unpacked.rename(released)
    for tree in (ROOT, released):
        run(sys.executable, "-m", "compileall", "-q", "pipeline", "stages", cwd=tree)
    return {"ours": ROOT, RELEASE: released}


def command(side: str, *words: object, work: Path = WORK) -> Any:
    cache_dir = f"cache.dir={work / f'cache-{side}'}"
    return run(sys.executable, "-m", "pipeline", *words, "precision=int4", cache_dir, cwd=trees()[side])


def built(side: str, checkpoint: Path, slots: int, ctx_len: int, *overrides: str, work: Path = WORK) -> dict:
    sizes = (f"full_batch_size={slots}", f"ctx_len={ctx_len}", "model.vision=false", "until=compile")
    plainly = [] if side == RELEASE else ["speculation.method=off"]
    return command(side, "--json", f"model={checkpoint}", *sizes, *plainly, *overrides, work=work).build


@contextmanager
def worker(
    side: str, checkpoint: Path, slots: int, ctx_len: int, *overrides: str, work: Path = WORK
) -> Iterator[Callable[..., Any]]:
    """Build a program and open it in a process of its own. Yield a function that has it do a work."""
    program = built(side, checkpoint, slots, ctx_len, *overrides, work=work)["programs"]["lang_qpc_path"]
    argv = [sys.executable, "-P", str(Path(__file__).with_name("release_worker.py")), program, str(THREADS)]
    environment = os.environ | {
        "PYTHONPATH": str(trees()[side]),
        "PIPELINE_CACHE": str(work / f"cache-{side}"),
    }
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, text=True, env=environment) as process:

        def ask(*words: object) -> Any:
            sleep(_SETTLE_S)
            print(json.dumps(words), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit(f"{words} failed on {side}."))

        yield ask


@contextmanager
def both(
    checkpoint: Path, slots: int, ctx_len: int, *overrides: str
) -> Iterator[Callable[..., list[list[Any]]]]:
    """Yield a function that has the sides do a work in turns, and returns our results and the release's."""
    with ExitStack() as stack:
        works = {
            side: stack.enter_context(worker(side, checkpoint, slots, ctx_len, *overrides))
            for side in trees()
        }

        def race(repeats: int, *words: object) -> list[list[Any]]:
            return list(
                interleave({side: partial(work, *words) for side, work in works.items()}, repeats).values()
            )

        yield race


def figure(work: str, unit: str, results: list[list[Any]], read: Callable = float, **target: float) -> Figure:
    ours, theirs = ([read(result) for result in own] for own in results)
    return Figure(work, unit, ours, RELEASE, theirs, **target)


def release_memory() -> Iterator[Figure]:
    """The release would take 23 GiB with 64 slots, so it gets 8. Its memory grows with their number."""
    checkpoint = published("smollm2_135m")
    for side, slots, target in (("ours", 64, {"at_most": 1.5}), (RELEASE, 8, {})):
        with worker(side, checkpoint, slots, 8192) as work:
            ratio = work("resident", slots, 50) / (slots * 50 * TOKEN_BYTES)
        label = f"SmolLM2, {slots} slots of 8192 with 50 tokens in each: resident memory"
        yield Figure(
            label if side == "ours" else f"{label} in {RELEASE}", "times the tokens' own", [ratio], **target
        )


def release_prefix() -> Iterator[Figure]:
    requests, own, new = 32, 16, 16
    with both(published("smollm2_135m"), requests, 2048) as race:
        results = race(1, "shared", requests, LONG_PROMPT, own, new)
    label = f"SmolLM2, {requests} requests that share {LONG_PROMPT} tokens"
    yield figure(f"{label}: time", "s", results, lambda result: result["seconds"])
    yield figure(f"{label}: resident memory", "MiB", results, lambda result: result["bytes"] / MIB)
    ((ours,), _) = results
    computed = (ours["computed"] - requests * own) / LONG_PROMPT
    yield Figure(f"{label}: the prefix is computed", "times", [computed], at_most=1)
    # Each request also has two pages of its own, and the runs have their buffers.
    held = (ours["bytes"] / TOKEN_BYTES - requests * 64) / LONG_PROMPT
    yield Figure(f"{label}: the prefix is held", "times", [held], at_most=1.5)


def release_gap() -> Iterator[Figure]:
    with both(published("smollm2_135m"), 2, 2048) as race:
        race(1, "alone", LONG_PROMPT, 2)
        results = race(5, "longest_gap", LONG_PROMPT, A_WORD)
    work = f"SmolLM2: the longest gap between tokens, while another's {LONG_PROMPT} are prefilled"
    yield figure(work, "ms", results, lambda seconds: 1000 * seconds, at_most=0.5)


def speed(label: str, checkpoint: Path) -> Iterator[Figure]:
    with both(checkpoint, CLIENTS, 512) as race:
        race(1, "clients", CLIENTS, PROMPT_TOKENS, 4)
        alone, together = (
            race(7, "alone", PROMPT_TOKENS, NEW_TOKENS),
            race(3, "clients", CLIENTS, PROMPT_TOKENS, NEW_TOKENS),
        )
    for phase in ("decode", "prefill"):
        yield figure(f"{label}: {phase}", "tokens/s", alone, itemgetter(phase), at_least=1)
    yield figure(f"{label}: {CLIENTS} clients", "tokens/s", together, at_least=1)


def release_smollm2() -> Iterator[Figure]:
    yield from speed("SmolLM2", published("smollm2_135m"))


def release_granite() -> Iterator[Figure]:
    yield from speed("Granite MoE", published("granite_moe_1b"))


def qwen_checkpoint(layers: int = 4) -> Path | None:
    if not (checkpoint := WORK / f"qwen-{layers}").exists():
        with scratch() as folder:
            if not qwen_config(folder, layers):
                return None
            run(sys.executable, "-m", "benchmarks.checkpoints", folder, folder / "seeded", "--layers", layers)
            WORK.mkdir(parents=True, exist_ok=True)
            shutil.move(folder / "seeded", checkpoint)
    return checkpoint


def release_qwen() -> Iterator[Figure]:
    if checkpoint := qwen_checkpoint():
        yield from speed("Qwen's shape", checkpoint)


def release_first_token() -> Iterator[Figure]:
    """Time whole processes. The first round is left out, since it checks the pack and remembers that."""
    with scratch() as folder:
        commands = {}
        for side, tree in trees().items():
            command(side, "pack", "model=smollm2_135m", "--out", folder / side)
            words = ("generate", "--program", folder / side, "--prompt", "Why is the sky blue?")
            environment = ("env", f"PIPELINE_CACHE={WORK / f'cache-{side}'}")
            argv = (*environment, sys.executable, "-m", "pipeline", *words, "--max-new-tokens", 1)
            commands[side] = partial(run, *argv, cwd=tree)
        results = [runs[1:] for runs in interleave(commands, 10).values()]
    work = "SmolLM2: from the command to a pack's first token"
    yield figure(work, "s", results, lambda ran: ran.seconds, at_most=0.6)


def release_validation() -> Iterator[Figure]:
    """Time whole default builds, each into an empty cache."""

    def cold(tree: Path) -> Run:
        with scratch() as folder:
            words = (
                f"model={published('granite_moe_1b')}",
                "precision=int8",
                f"cache.dir={folder}",
                "--json",
            )
            return run(sys.executable, "-m", "pipeline", *words, cwd=tree)

    results = list(interleave({side: partial(cold, tree) for side, tree in trees().items()}, 2).values())
    work = "Cold build, Granite MoE int8 with validation"
    yield figure(work, "s", results, lambda ran: ran.seconds, at_most=0.6)
    yield figure(work, "CPU-s", results, lambda ran: ran.cpu_seconds)
    yield figure(f"{work}: memory", "GiB", results, lambda ran: ran.gib)


if __name__ == "__main__":
    run_suite(
        release_memory,
        release_prefix,
        release_gap,
        release_smollm2,
        release_granite,
        release_qwen,
        release_first_token,
        release_validation,
    )
