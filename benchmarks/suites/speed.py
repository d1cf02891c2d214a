"""Races our CPU programs with llama.cpp and OpenVINO GenAI: python -m benchmarks.suites.speed [NAME ...]"""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from benchmarks.bandwidth import bandwidth, limit
from benchmarks.contenders import (
    NEW_TOKENS,
    PROMPT_TOKENS,
    Rates,
    ours,
    published,
    qwen_config,
    run,
    scratch,
    seeded,
)
from benchmarks.figures import Figure, interleave, run_suite
from benchmarks.peers import llama_cpp, openvino_genai
from benchmarks.runners import Ours, Transformers, text_ids
from stages.lib.probes.statistics import divergence

LONG_PROMPT, BATCH = 2048, 8
REPEATS, LONG_REPEATS = 5, 3
MIB = 2**20


class Contest:
    """Holds one model as each contender stores it."""

    def __init__(self, label: str, checkpoint: Path, folder: Path, *, is_seeded: bool = False) -> None:
        self.label, self.checkpoint, self.folder = label, checkpoint, folder
        self.files = llama_cpp.convert(checkpoint, folder, ("Q4_0", "Q8_0"), seeded=is_seeded)

    def build(self, *overrides: str, precision: str = "int4", prompt: int = PROMPT_TOKENS) -> dict:
        settings = f"precision={precision}", f"ctx_len={prompt + NEW_TOKENS}", "model.vision=false"
        return ours(self.checkpoint, self.folder / "cache", *settings, *overrides).build

    def peer(self, name: str = "Q4_0", prompt: int = PROMPT_TOKENS, **options: int) -> Callable[[], Rates]:
        return partial(llama_cpp.rates, self.files[name], prompt, NEW_TOKENS, **options)

    def figure(self, work: str, mine: list[float], *theirs: object, **target: float) -> Figure:
        return Figure(f"{self.label}: {work}", "tokens/s", mine, *theirs, **target)

    def rows(self) -> Iterator[Figure]:
        for rows in (self.short_prompt, self.long_prompt, self.batch, self.int8, self.memory):
            yield from rows()

    def short_prompt(self) -> Iterator[Figure]:
        build = self.build()
        with openvino_genai.timer(self.checkpoint, self.folder) as openvino:
            timers = {"ours": timer(build), "stock": timer(build, kernels="stock"), "Q4_0": self.peer()}
            timers |= {"OpenVINO": openvino} if openvino else {}
            samples = interleave(timers | {"memory": bandwidth}, REPEATS)
        ceiling = limit(build, self.checkpoint, samples.pop("memory"))
        prefill, decode = by_phase(samples)
        for work, rates, targets in (
            ("decode", decode, {"Q4_0": 1.5}),
            ("prefill", prefill, {"Q4_0": 2, "OpenVINO": 1}),
        ):
            mine = rates.pop("ours")
            for peer, theirs in rates.items():
                yield self.figure(work, mine, peer, theirs, at_least=targets.get(peer))
            if work == "decode":
                yield self.figure(work, mine, *ceiling, at_least=0.7)

    def long_prompt(self) -> Iterator[Figure]:
        caches = {"float16": "hw.fp16_kv_cache=true", "float32": "hw.fp16_kv_cache=false"}
        builds = {name: self.build(override, prompt=LONG_PROMPT) for name, override in caches.items()}
        timers = {name: timer(build, LONG_PROMPT) for name, build in builds.items()}
        prefill, decode = race(timers | {"Q4_0": self.peer(prompt=LONG_PROMPT)}, LONG_REPEATS)
        for name in caches:
            work = f"decode after {LONG_PROMPT} tokens, {name} cache"
            yield self.figure(work, decode[name], "Q4_0", decode["Q4_0"], at_least=1.5)
        yield self.figure(f"prefill of {LONG_PROMPT} tokens", prefill["float16"], "Q4_0", prefill["Q4_0"])

    def batch(self) -> Iterator[Figure]:
        mine = timer(self.build(f"batch_size={BATCH}"), batch=BATCH)
        _, decode = race({"ours": mine, "Q4_0": self.peer(batch=BATCH)}, LONG_REPEATS)
        yield self.figure(
            f"decode of a batch of {BATCH}", decode["ours"], "Q4_0", decode["Q4_0"], at_least=1.5
        )

    def int8(self) -> Iterator[Figure]:
        _, decode = race({"ours": timer(self.build(precision="int8")), "Q8_0": self.peer("Q8_0")})
        yield self.figure("int8 decode", decode["ours"], "Q8_0", decode["Q8_0"], at_least=1.25)

    def avx2(self) -> Iterator[Figure]:
        prefill, decode = race({"ours": timer(self.build(), kernels="avx2"), "peer": self.peer(avx2=True)})
        for work, rates in (("decode", decode), ("prefill", prefill)):
            yield self.figure(f"{work} with AVX2", rates["ours"], "Q4_0", rates["peer"], at_least=1)

    def memory(self) -> Iterator[Figure]:
        build = self.build()
        private = int(run(sys.executable, "-m", "benchmarks.alone", program_of(build)).stdout)
        most = max(100, Path(f"{build['onnx_path']}.data").stat().st_size / 10 / MIB)
        yield Figure(f"{self.label}: private memory", "MiB", [private / MIB], at_most=most)

    def accuracy(self) -> Iterator[Figure]:
        ids, program = text_ids(self.checkpoint), program_of(self.build(prompt=LONG_PROMPT))
        original = Transformers(self.checkpoint).logits(ids)
        mine, stock = (
            [float(divergence(Ours(program, kernels).logits(ids), original).mean())]
            for kernels in ("auto", "stock")
        )
        yield Figure(f"{self.label}: KL", "nats", mine, "stock", stock, at_most=1)


def program_of(build: dict) -> str:
    return build["programs"]["lang_qpc_path"]


def timer(
    build: dict, prompt: int = PROMPT_TOKENS, batch: int = 1, kernels: str = "auto"
) -> Callable[[], Rates]:
    runner = Ours(program_of(build), kernels)

    def rates() -> Rates:
        # llama.cpp loads and warms up before each timing. Our idle weights may have left the page cache.
        for weights in Path(build["onnx_path"]).parent.glob("*.data*"):
            run("cksum", weights)
        runner.rates(PROMPT_TOKENS, 1)
        return runner.rates(prompt, batch)

    return rates


def race(timers: Mapping[str, Callable[[], Rates]], repeats: int = REPEATS) -> list[dict[str, list[float]]]:
    return by_phase(interleave(timers, repeats))


def by_phase(samples: Mapping[str, list[Rates]]) -> list[dict[str, list[float]]]:
    """Return each contender's prefill rates, and then each one's decode rates."""
    return [
        {name: [getattr(rates, phase) for rates in own] for name, own in samples.items()}
        for phase in ("prefill", "decode")
    ]


def smollm2_speed() -> Iterator[Figure]:
    with scratch() as folder:
        contest = Contest("SmolLM2", published("smollm2_135m"), folder)
        for rows in (contest.rows, contest.avx2, contest.accuracy):
            yield from rows()


def granite_speed() -> Iterator[Figure]:
    with scratch() as folder:
        contest = Contest("Granite MoE", published("granite_moe_1b"), folder)
        yield from contest.rows()
        yield from contest.accuracy()


def qwen_speed() -> Iterator[Figure]:
    """Time four layers of Qwen3.5-35B-A3B, with a tenth of its vocabulary to keep the proportions."""
    with scratch() as folder:
        if not qwen_config(folder):
            return
        with seeded(folder, "--layers", 4) as checkpoint:
            yield from Contest("Qwen's shape", checkpoint, folder, is_seeded=True).rows()


if __name__ == "__main__" and llama_cpp.is_built():
    run_suite(smollm2_speed, granite_speed, qwen_speed)
