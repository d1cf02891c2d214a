"""Times one program for `benchmarks.suites.release`: release_worker.py PROGRAM THREADS

It runs under this commit and under the release, so it uses only names that both have. Each line of
its input names a function and its arguments, and gets one line with the result.
"""

import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from threading import Event
from time import perf_counter
from typing import Any

import numpy as np
import psutil

import pipeline
from stages.lib.runtime.spans import Span

_RANDOM = random.Random(0)


def tokens(count: int) -> list[int]:
    return _RANDOM.choices(range(100, 5000), k=count)


def private_bytes() -> int:
    """Return the resident memory that no file backs, and so not the weights."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


class Works:
    def __init__(self, program: Any) -> None:
        self._program = program

    def _generate(self, prompts: list[list[int]], new: int, **options: Any) -> Any:
        settings = {"reuse_prefix": False, "checkpoint_settings": False} | options
        return self._program.generate(prompts, max_new_tokens=new, ignore_stop=True, **settings)

    def alone(self, prompt: int, new: int) -> dict[str, float]:
        metrics = self._generate([tokens(prompt)], new).metrics
        return {"prefill": prompt / metrics.ttft_s, "decode": metrics.decode_tokens_per_s}

    def save_logits(self, ids: list[int], folder: str) -> str:
        """Return the path of a file with the logits after each of these tokens."""
        sequences = getattr(self._program, "sequences", None) or self._program._sequences  # The release's.
        sequences.release(0)
        np.save(path := f"{folder}/{os.getpid()}.npy", sequences.extend({0: Span(ids)}, logits="all")[0])
        return path

    def clients(self, count: int, prompt: int, new: int) -> float:
        """Return the new tokens in a second, over clients that all start at once."""
        prompts, started = [tokens(prompt) for _ in range(count)], perf_counter()
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda own: self._generate([own], new), prompts))
        return count * new / (perf_counter() - started)

    def resident(self, count: int, length: int) -> int:
        """Return how much the memory grows with so many sequences, the runs' own buffers included."""
        before = private_bytes()
        self._generate([tokens(length - 10) for _ in range(count)], 11, reuse_prefix=True)
        return private_bytes() - before

    def shared(self, count: int, common: int, own: int, new: int) -> dict[str, float]:
        prefix, before, started = tokens(common), private_bytes(), perf_counter()
        outputs = self._generate([prefix + tokens(own) for _ in range(count)], new, reuse_prefix=True).outputs
        computed = sum(output.prompt_tokens - output.cached_tokens for output in outputs)
        return {"seconds": perf_counter() - started, "bytes": private_bytes() - before, "computed": computed}

    def longest_gap(self, prompt: int, word: int) -> float:
        """Return the longest wait for a token of one client, while another's prompt is prefilled."""
        times, is_under_way, is_over = list[float](), Event(), Event()

        def on_text(index: int, text: str) -> None:
            times.append(perf_counter())
            is_under_way.set()
            if is_over.is_set():
                raise InterruptedError

        with ThreadPoolExecutor(1) as pool:
            # Every token is the same whole word, so that each is streamed as it comes.
            answer = pool.submit(self._generate, [tokens(8)], 1000, on_text=on_text, logit_bias={word: 100})
            is_under_way.wait()
            self._generate([tokens(prompt)], 1)
            is_over.set()
        assert isinstance(answer.exception(), InterruptedError), "The answer ended before the prefill did."
        return max(later - earlier for earlier, later in pairwise(times))


def main(path: str, threads: int) -> None:
    with pipeline.load_program(path, threads=threads) as program:
        works = Works(program)
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(getattr(works, name)(*arguments)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
