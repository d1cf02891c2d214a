"""Times speculative decoding beside plain decoding: python -m benchmarks.suites.speculation [NAME ...]

Every answer is greedy, and each contender of ours must give the same tokens as plain decoding. The builds
are kept where `benchmarks.suites.release` keeps its own.
"""

import json
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

import pipeline
from benchmarks.contenders import THREADS, ours, published, scratch
from benchmarks.figures import Figure, interleave, run_suite
from benchmarks.peers import llama_cpp
from benchmarks.speculation_prompts import COPYING, PROSE
from benchmarks.suites import release
from benchmarks.suites.serving import HOST, server
from stages.lib.runtime.program import Program
from stages.lib.runtime.results import Output
from stages.lib.runtime.spans import Span

SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
CTX_LEN, CONTEXT, COPIED_TOKENS, PROSE_TOKENS = 1024, 300, 256, 96
REPEATS = int(os.environ.get("BENCHMARK_REPEATS", "3"))
QWEN_LAYERS = int(os.environ.get("BENCHMARK_QWEN_LAYERS", "4"))
"""The head is one layer, so beside fewer than the model's 40 it costs a larger share than it really does."""
IMPOSED_ACCEPTANCE = 0.85
LLAMA_CPP_METHODS = (
    ("--spec-type", "ngram-simple"),
    ("--spec-type", "ngram-map-k"),
    ("--spec-type", "ngram-mod"),
    ("--spec-type", "ngram-map-k4v", "--spec-ngram-map-k4v-size-n", 4, "--spec-ngram-map-k4v-size-m", 8),
)


def smollm2_360m() -> Path:
    return Path(snapshot_download(SMOLLM2_360M, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


def built(checkpoint: Path, *overrides: str, until: str = "compile") -> str:
    settings = "precision=int4", f"ctx_len={CTX_LEN}", *overrides
    return ours(checkpoint, release.WORK / "cache-ours", *settings, until=until).build["programs"][
        "lang_qpc_path"
    ]


@contextmanager
def both_ways(path: str, slots: int = 1) -> Iterator[tuple[Program, Program]]:
    """Open a program with its own method, and with none."""
    opened = partial(pipeline.load_program, path, threads=THREADS, full_batch_size=slots)
    with opened() as guessing, opened(speculation="off") as plain:
        assert guessing.speculation, "The program makes no guesses here."
        yield guessing, plain


def race(
    work: str, programs: Sequence[Program], calls: Sequence[Any], tokens: int, target: float, **settings: Any
) -> Figure:
    """Give each call's prompts to the two programs in turn. A rate is that of all the calls together."""
    settings |= {"max_new_tokens": tokens, "reuse_prefix": False, "checkpoint_settings": False}
    rates: list[list[float]] = [[], []]
    guessed: list[Output] = []
    for _ in range(REPEATS):
        rounds = [[program.generate(call, **settings) for program in programs] for call in calls]
        assert all(guessing.outputs == plain.outputs for guessing, plain in rounds), "The answers differ."
        guessed += [output for guessing, _ in rounds for output in guessing.outputs]
        for own, generations in zip(rates, zip(*rounds, strict=True), strict=True):
            counts = [sum(len(output.token_ids) - 1 for output in each.outputs) for each in generations]
            speeds = [each.metrics.decode_tokens_per_s for each in generations]
            own.append(overall_rate(counts, speeds))
    accepted, checked = (
        sum(getattr(o, name) for o in guessed) for name in ("accepted_tokens", "draft_tokens")
    )
    work = f"{work} ({accepted} of {checked} guesses accepted)"
    return Figure(work, "tokens/s", rates[0], "plain", rates[1], at_least=target)


def overall_rate(counts: Sequence[int], rates: Sequence[float]) -> float:
    return sum(counts) / sum(count / rate for count, rate in zip(counts, rates, strict=True) if count)


def llama_cpp_rate(gguf: Path, flags: Sequence[object]) -> float:
    """Start a new server for each prompt, since some of its methods learn from earlier requests."""
    timings = []
    for prompt in COPYING:
        body = {
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": COPIED_TOKENS,
            "temperature": 0,
        }
        shapes = "--threads", THREADS, "--parallel", 1, "--ctx-size", CTX_LEN
        with (
            server(llama_cpp.program("llama-server"), "--model", gguf, *shapes, *flags) as port,
            closing(HTTPConnection(HOST, port)) as connection,
        ):
            connection.request(
                "POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"}
            )
            timings.append(json.load(connection.getresponse())["timings"])
    return overall_rate([t["predicted_n"] for t in timings], [t["predicted_per_second"] for t in timings])


def under_auto(label: str, path: str) -> Iterator[Figure]:
    with both_ways(path) as programs:
        yield race(f"{label}: free prose", programs, PROSE[:4], PROSE_TOKENS, 0.97)
    with both_ways(path, len(PROSE)) as programs:
        yield race(f"{label}: free prose, {len(PROSE)} at once", programs, [PROSE], PROSE_TOKENS, 0.97)


def lookup_smollm2() -> Iterator[Figure]:
    checkpoint, label = smollm2_360m(), "SmolLM2-360M int4"
    path = built(checkpoint, "speculation.method=auto", until="validate")
    with both_ways(path) as programs:
        yield (copying := race(f"{label}: quoting and editing", programs, COPYING, COPIED_TOKENS, 1.8))
    if llama_cpp.is_built():
        with scratch() as folder:
            (gguf,) = llama_cpp.convert(checkpoint, folder, ["Q4_0"]).values()
            peers = {str(flags[1]): partial(llama_cpp_rate, gguf, flags) for flags in LLAMA_CPP_METHODS}
            name, best = max(interleave(peers, REPEATS).items(), key=lambda peer: median(peer[1]))
        yield Figure(copying.work, "tokens/s", copying.ours, f"llama.cpp {name}", best, at_least=1.5)
    yield from under_auto(label, path)


def lookup_granite() -> Iterator[Figure]:
    path = built(published("granite_moe_1b"), "speculation.method=auto", until="validate")
    yield from under_auto("Granite MoE int4", path)


def draft_smollm2() -> Iterator[Figure]:
    draft = (
        "speculation.method=draft",
        f"speculation.model={published('smollm2_135m')}",
        "speculation.precision=int4",
    )
    with both_ways(built(smollm2_360m(), "precision=int8", *draft)) as programs:
        yield race("SmolLM2-360M int8, drafted by 135M int4", programs, PROSE[:4], PROSE_TOKENS, 1.25)


def run_cost(label: str, program: Program, count: int, target: float) -> Figure:
    """Time a run of random tokens with all their logits, beside a run of one."""
    sequences, tokens = program.sequences, partial(random.Random(0).choices, range(100, 5000))

    def run(length: int) -> float:
        span, started = Span(tokens(k=length), tentative=length - 1), perf_counter()
        sequences.extend({0: span}, "all")
        seconds = perf_counter() - started
        sequences.rewind(0, sequences.length(0) - length + 1)
        return 1000 * seconds

    sequences.extend({0: Span(tokens(k=CONTEXT))})
    times = interleave({"many": partial(run, count), "one": partial(run, 1)}, 40)
    sequences.release_all()
    return Figure(
        f"{label}: a run of {count} tokens", "ms", times["many"], "one", times["one"], at_most=target
    )


def run_cost_smollm2() -> Iterator[Figure]:
    with pipeline.load_program(built(published("smollm2_135m")), threads=THREADS) as program:
        yield run_cost("SmolLM2-135M int4", program, 9, 2.0)


def imposing(logits: Callable[..., Mapping[Any, np.ndarray]], answer: Sequence[int]) -> Callable[..., Any]:
    """Run the head, whose weights are random, and then make the imposed share of its guesses right."""
    coin = random.Random(0)

    def imposed(guesses: Mapping[Any, Sequence[int]]) -> Mapping[Any, np.ndarray]:
        results = logits(guesses)
        for request, row in results.items():
            token = answer[len(request.completion.token_ids) + len(guesses[request])]
            row[token if coin.random() < IMPOSED_ACCEPTANCE else token - 1] = row.max() + 20
        return results

    return imposed


def head_qwen() -> Iterator[Figure]:
    label, prompt = (
        f"Qwen's shape, {QWEN_LAYERS} layers",
        random.Random(0).choices(range(100, 5000), k=CONTEXT),
    )
    # Random weights would repeat a token, and with it the experts that it reads.
    settings = {"ignore_stop": True, "frequency_penalty": 100.0}
    if not (checkpoint := release.qwen_checkpoint(QWEN_LAYERS)):
        return
    with both_ways(built(checkpoint, "speculation.method=mtp")) as (guessing, plain):
        yield run_cost(label, plain, 2, 1.35)
        (answer,) = plain.generate([prompt], max_new_tokens=COPIED_TOKENS, **settings).outputs
        head = guessing.speculator.drafter
        head.logits = imposing(head.logits, answer.token_ids)
        work = f"{label}: its head, with an imposed acceptance of {IMPOSED_ACCEPTANCE:.0%}"
        yield race(work, (guessing, plain), [[prompt]], COPIED_TOKENS, 1.25, **settings)


if __name__ == "__main__":
    run_suite(lookup_smollm2, lookup_granite, draft_smollm2, run_cost_smollm2, head_qwen)
