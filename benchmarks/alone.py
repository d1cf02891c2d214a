"""Runs a program in a process of its own, for its memory: python -m benchmarks.alone QPC RUNS"""

import json
import math
import random
import sys
from pathlib import Path

import numpy as np
import psutil

import pipeline
from benchmarks.contenders import NEW_TOKENS, PROMPT_TOKENS, THREADS
from stages.lib.ir.program_spec import ProgramSpec


def main(path: Path, runs: int) -> None:
    """Print each run's rates, and the memory that neither a mapped file nor the state accounts for."""
    with pipeline.load_program(path, threads=THREADS) as program:
        prompts = [random.Random(seed).choices(range(100, 5000), k=PROMPT_TOKENS) for seed in range(runs)]
        settings = {
            "max_new_tokens": NEW_TOKENS,
            "ignore_stop": True,
            "reuse_prefix": False,
            "checkpoint_settings": False,
        }
        metrics = [program.generate([prompt], **settings).metrics for prompt in prompts]
        memory = psutil.Process().memory_info()
    spec = ProgramSpec.read(path.parent)
    sizes = spec.specializations[0]
    state = sum(
        math.prod(port.sized(sizes)) * np.dtype(port.dtype).itemsize for port in spec.interface.states
    )
    prefill, decode = zip(*((PROMPT_TOKENS / m.ttft_s, m.decode_tokens_per_s) for m in metrics), strict=True)
    print(
        json.dumps(
            {"prefill": prefill, "decode": decode, "private_bytes": memory.rss - memory.shared - state}
        )
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
