"""Measures programs on a GPU, beside transformers on the same card: python -m benchmarks.gpu [NAME ...]

The checkpoints are seeded from the sizes below, so nothing is downloaded. torch must be a build that drives
the card. With a software adapter, torch runs on the processor too, and every figure is labelled.
"""

import gc
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch

from benchmarks.bandwidth import bandwidth, limit
from benchmarks.contenders import PROMPT_TOKENS, ours, scratch, seeded
from benchmarks.figures import Figure, run_suite
from benchmarks.runners import Ours, Speed, Transformers
from benchmarks.suites import release
from stages.errors import BuildError
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.gpu.adapter import Adapter
from stages.lib.targets.gpu.discovery import usable_adapter

PROMPT = range(100, 100 + PROMPT_TOKENS)
REPEATS = 3
LLAMA_3_2_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
QWEN3_5_35B_A3B = {
    "model_type": "qwen3_5_moe_text",
    "vocab_size": 248320,
    "tie_word_embeddings": False,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
TINY = QWEN3_5_35B_A3B | {
    "vocab_size": 512,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "num_experts": 16,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
ROUTED = TINY | {
    "vocab_size": 5120,
    "hidden_size": 512,
    "head_dim": 128,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
ROUTED_PROMPT = 256


def gpu_tiny() -> Iterator[Figure]:
    """Show in seconds that the suite works on this machine."""
    yield from compare("A tiny hybrid mixture", TINY)


def gpu_dense() -> Iterator[Figure]:
    yield from compare("Llama-3.2-1B's shape", LLAMA_3_2_1B)


def gpu_mixture() -> Iterator[Figure]:
    """Measure a large mixture, for which transformers needs a card of 80 GB."""
    yield from compare("Qwen3.5-35B-A3B's shape", QWEN3_5_35B_A3B, at_least=15)


def gpu_release() -> Iterator[Figure]:
    """Measure a small mixture with 4 of 64 experts beside the last release. A software adapter will do."""
    work = f"A mixture with 4 of 64 experts, int4, on {usable_adapter(RunOptions())}"
    with scratch() as folder:
        (folder / "config.json").write_text(json.dumps({**ROUTED, "dtype": "bfloat16"}))
        overrides = "hw=gpu", f"prefill_seq_len={ROUTED_PROMPT}"
        with seeded(folder) as checkpoint, release.both(checkpoint, 1, 512, *overrides) as race:
            race(1, "alone", ROUTED_PROMPT, 3)  # This compiles the shaders.
            results = race(REPEATS, "alone", ROUTED_PROMPT, 9)
    yield release.figure(f"{work}: prefill", "tokens/s", results, itemgetter("prefill"), at_least=4)
    yield release.figure(f"{work}: decode", "tokens/s", results, itemgetter("decode"))


def compare(name: str, config: Mapping[str, Any], at_least: float | None = None) -> Iterator[Figure]:
    """Time the two contenders one after the other, since a card may not hold both."""
    adapter = usable_adapter(RunOptions())
    device = torch_device(adapter)
    with scratch() as folder:
        (folder / "config.json").write_text(json.dumps({**config, "dtype": "bfloat16"}))
        with seeded(folder, "--sparse-experts") as checkpoint:
            build = ours(checkpoint, folder / "cache", "hw=gpu", "precision=int4", "ctx_len=512").build
            ceiling = limit(build, checkpoint, [bandwidth(device)])
            theirs = speeds(Transformers(checkpoint, torch.bfloat16, device))
            release_torch_memory(device)
            own = Ours(build["programs"]["lang_qpc_path"])
            with own.program:
                mine = speeds(own)
    work, peer = f"{name}, int4, on {adapter}", "transformers bf16"
    decode, peer_decode = ([speed.decode for speed in each] for each in (mine, theirs))
    prefill, peer_prefill = ([1000 * len(PROMPT) / s.ttft_ms for s in each] for each in (mine, theirs))
    yield Figure(f"{work}: decode", "tokens/s", decode, peer, peer_decode, at_least=at_least)
    yield Figure(f"{work}: prefill", "tokens/s", prefill, peer, peer_prefill)
    yield Figure(f"{work}: decode", "tokens/s", decode, *ceiling)


def torch_device(adapter: Adapter) -> str:
    """Return torch's name for the hardware that the adapter runs on."""
    if adapter.kind == "software":
        return "cpu"
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
        sys.exit(
            f"torch {torch.__version__} cannot drive {adapter.name}. Install a build of torch that does."
        )
    return accelerator.type


def speeds(runner: Ours | Transformers) -> Sequence[Speed]:
    """Return the speeds of all runs but the first, which compiles the shaders."""
    return [runner.speed(PROMPT) for _ in range(1 + REPEATS)][1:]


def release_torch_memory(device: str) -> None:
    """Hand back what torch keeps for later, which WebGPU could not use."""
    gc.collect()
    if device != "cpu":
        torch.accelerator.empty_cache()


if __name__ == "__main__":
    try:
        run_suite(gpu_tiny, gpu_release, gpu_dense, gpu_mixture)
    except BuildError as error:
        sys.exit(str(error))
