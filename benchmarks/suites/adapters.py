"""Measures what LoRA adapters cost, when requests choose them and when one is merged.

python -m benchmarks.suites.adapters [NAME ...]
"""

import json
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pipeline
from benchmarks.contenders import (
    NEW_TOKENS,
    PROMPT_TOKENS,
    THREADS,
    Rates,
    config_of,
    ours,
    published,
    run,
    scratch,
    seeded,
)
from benchmarks.figures import Figure, interleave, run_suite
from benchmarks.suites.release import WORK

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TARGETS = {"every linear layer": "all-linear", "attention": ATTENTION}
ADAPTERS, BATCH, REPEATS = 4, 8, 5


def chosen_adapters() -> Iterator[Figure]:
    """Each of four adapters answers two prompts of one batch."""
    names = {what: [f"{what.split()[0]}{number}" for number in range(ADAPTERS)] for what in TARGETS}
    folders = {name: WORK / "adapters" / name for own in names.values() for name in own}
    if not all(folder.is_dir() for folder in folders.values()):
        settings = {
            folders[name]: {"target_modules": TARGETS[what]} for what in names for name in names[what]
        }
        _write(published("smollm2_135m"), settings)
    base = ("smollm2_135m", WORK / "cache-ours", "precision=int4", f"full_batch_size={BATCH}")
    builds = ours(*base), ours(*base, *(f"model.adapters.{name}={path}" for name, path in folders.items()))
    plain, adapted = (
        pipeline.load_program(x.build["programs"]["lang_qpc_path"], threads=THREADS) for x in builds
    )
    prompts = [random.Random(seed).choices(range(100, 5000), k=PROMPT_TOKENS) for seed in range(BATCH)]
    contenders = {
        what: partial(_rates, adapted, prompts, own * (BATCH // ADAPTERS)) for what, own in names.items()
    }
    rates = interleave(contenders | {"base": partial(_rates, plain, prompts, None)}, 1 + REPEATS)
    for phase, target in (("decode", 0.85), ("prefill", None)):
        for what in TARGETS:
            mine, theirs = ([getattr(each, phase) for each in rates[name][1:]] for name in (what, "base"))
            work = f"Adapters of {what}: {phase}"
            yield Figure(work, "tokens/s", mine, "the base", theirs, at_least=target)


def _rates(program: Any, prompts: Sequence[Sequence[int]], adapters: list[str] | None) -> Rates:
    options = {"max_new_tokens": NEW_TOKENS, "ignore_stop": True, "reuse_prefix": False}
    metrics = program.generate(prompts, adapter=adapters, checkpoint_settings=False, **options).metrics
    return Rates(PROMPT_TOKENS / metrics.ttft_s, metrics.decode_tokens_per_s)


def merged_adapter() -> Iterator[Figure]:
    yield from _compared("SmolLM2-135M, fp32", published("smollm2_135m"), {"target_modules": "all-linear"})
    if config := config_of("Qwen/Qwen3-30B-A3B"):
        experts = {"target_modules": ATTENTION, "target_parameters": ["gate_up_proj", "down_proj"]}
        with seeded(config, "--layers", 2, "--sparse-experts") as base:
            yield from _compared("2 layers of Qwen3-30B-A3B's shape, int4", base, experts, "precision=int4")


def _compared(work: str, base: Path, targets: dict[str, object], *overrides: str) -> Iterator[Figure]:
    with scratch() as adapter:
        _write(base, {adapter: targets})
        with scratch() as cache:
            merged = ours(adapter, cache, *overrides, until="export")
    with scratch() as cache:
        alone = ours(base, cache, *overrides, until="export")
    work = f"{work}, with an adapter of rank 16"
    yield Figure(f"{work}: memory to export", "GiB", [merged.gib], at_most=1.5)
    yield Figure(f"{work}: processor time", "s", [merged.cpu_seconds], "the base alone", [alone.cpu_seconds])


def _write(base: Path, targets: Mapping[Path, Mapping[str, object]]) -> None:
    """Have peft write a seeded adapter of rank 16 into each folder."""
    run(sys.executable, "-c", _WRITE, base, json.dumps({str(folder): own for folder, own in targets.items()}))


_WRITE = """
import json, sys, peft, torch, transformers
torch.manual_seed(0)
for folder, targets in json.loads(sys.argv[2]).items():
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(sys.argv[1])
        model = transformers.AutoModelForCausalLM.from_config(config)
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, **targets))
    factors = {name: 0.01 * torch.randn(x.shape) for name, x in model.named_parameters() if "lora_" in name}
    model.save_pretrained(folder, state_dict=factors, save_embedding_layers=False)
"""

if __name__ == "__main__":
    run_suite(chosen_adapters, merged_adapter)
