"""Measures what merging a LoRA adapter adds to a build, from load to export: python -m benchmarks.adapters"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.contenders import config_of, ours, published, run, scratch, seeded
from benchmarks.figures import Figure, run_suite

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def adapters() -> Iterator[Figure]:
    yield from _compared("SmolLM2-135M, fp32", published("smollm2_135m"), {"target_modules": "all-linear"})
    if config := config_of("Qwen/Qwen3-30B-A3B"):
        experts = {"target_modules": ATTENTION, "target_parameters": ["gate_up_proj", "down_proj"]}
        with seeded(config, "--layers", 2, "--sparse-experts") as base:
            yield from _compared("2 layers of Qwen3-30B-A3B's shape, int4", base, experts, "precision=int4")


def _compared(work: str, base: Path, targets: dict[str, object], *overrides: str) -> Iterator[Figure]:
    with scratch() as adapter:
        run(sys.executable, "-c", _WRITE, base, adapter, json.dumps(targets))
        with scratch() as cache:
            merged = ours(adapter, cache, *overrides, until="export")
    with scratch() as cache:
        alone = ours(base, cache, *overrides, until="export")
    work = f"{work}, with an adapter of rank 16"
    yield Figure(f"{work}: memory to export", "GiB", [merged.gib], at_most=1.5)
    yield Figure(f"{work}: processor time", "s", [merged.cpu_seconds], "the base alone", [alone.cpu_seconds])


_WRITE = """
import json, sys, peft, torch, transformers
base, folder, targets = sys.argv[1:]
with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(base))
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, **json.loads(targets)))
torch.manual_seed(0)
factors = {name: 0.01 * torch.randn(each.shape) for name, each in model.named_parameters() if "lora_" in name}
model.save_pretrained(folder, state_dict=factors, save_embedding_layers=False)
"""

if __name__ == "__main__":
    run_suite(adapters)
