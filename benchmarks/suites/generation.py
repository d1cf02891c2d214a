"""Measures how fast programs run, and what precision costs.

python -m benchmarks.suites.generation [NAME ...]
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks.contenders import PROMPT_TOKENS, genai, ours, published, scratch
from benchmarks.figures import Figure, interleave, run_suite
from benchmarks.runners import Genai, Ours, Speed, Transformers, text_ids
from stages.lib.probes.statistics import divergence

REPEATS = 9


def load(checkpoint: Path, cache: Path, *overrides: str) -> Ours:
    return Ours(ours(checkpoint, cache, *overrides).build["programs"]["lang_qpc_path"])


def race(
    runners: Mapping[str, Ours | Genai | Transformers], ids: Sequence[int], repeats: int
) -> dict[str, list[Speed]]:
    """Return each runner's speeds, without those of the first round, which warms up."""
    contenders = {name: partial(runner.speed, ids[:PROMPT_TOKENS]) for name, runner in runners.items()}
    return {name: speeds[1:] for name, speeds in interleave(contenders, 1 + repeats).items()}


def decode(speeds: Sequence[Speed]) -> list[float]:
    return [speed.decode for speed in speeds]


def against_genai() -> Iterator[Figure]:
    checkpoint = published("smollm2_135m")
    ids = text_ids(checkpoint)
    original = Transformers(checkpoint).logits(ids)

    def kl(runner: Ours | Genai) -> list[float]:
        return [float(divergence(runner.logits(ids), original).mean())]

    with scratch() as folder:
        for precision, faster in (("fp32", 1), ("int4", 1.1)):
            genai(checkpoint, folder / precision, precision)
            own, peer = (
                load(checkpoint, folder / "cache", f"precision={precision}"),
                Genai(folder / precision),
            )
            speeds = race({"ours": own, "genai": peer}, ids, REPEATS).values()
            work = f"SmolLM2 {precision}"
            mine, theirs = map(decode, speeds)
            yield Figure(f"{work}: decode", "tokens/s", mine, "genai", theirs, at_least=faster)
            mine, theirs = ([speed.ttft_ms for speed in each] for each in speeds)
            yield Figure(f"{work}: TTFT", "ms", mine, "genai", theirs, at_most=1)
        yield Figure("SmolLM2 int4: KL", "nats", kl(own), "genai", kl(peer), at_most=0.7)
        yield Figure(
            "SmolLM2 int8: KL", "nats", kl(load(checkpoint, folder / "cache", "precision=int8")), at_most=0.01
        )


def context_length() -> Iterator[Figure]:
    checkpoint = published("smollm2_135m")
    with scratch() as cache:
        programs = {
            str(size): load(checkpoint, cache, "precision=int4", f"ctx_len={size}") for size in (8192, 512)
        }
        long, short = map(decode, race(programs, text_ids(checkpoint), REPEATS).values())
    yield Figure("SmolLM2 int4: decode with `ctx_len` 8192", "tokens/s", long, "512", short, at_least=0.95)


if __name__ == "__main__":
    run_suite(against_genai, context_length)
