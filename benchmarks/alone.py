"""Runs a program in a process of its own, for its memory: python -m benchmarks.alone QPC"""

import math
import sys
from pathlib import Path

import numpy as np
import psutil

import pipeline
from benchmarks.contenders import NEW_TOKENS, PROMPT_TOKENS, THREADS
from stages.lib.ir.program_spec import ProgramSpec


def main(path: Path) -> None:
    """Generate, and print the bytes of memory that neither a mapped file nor the state accounts for."""
    with pipeline.load_program(path, threads=THREADS) as program:
        program.generate([list(range(100, 100 + PROMPT_TOKENS))], max_new_tokens=NEW_TOKENS, ignore_stop=True)
        memory = psutil.Process().memory_info()
    spec = ProgramSpec.read(path.parent)
    sizes = spec.specializations[0]
    state = sum(
        math.prod(port.sized(sizes)) * np.dtype(port.dtype).itemsize for port in spec.interface.states
    )
    print(memory.rss - memory.shared - state)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
