"""Runs our programs, genai's and transformers' models in one way, for their speed and their logits."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

import pipeline
from benchmarks.contenders import NEW_TOKENS, THREADS, Rates
from stages.lib.probes import prose
from stages.lib.runtime.spans import Span

KL_TOKENS = 384
_SETTLE_S = 0.3
"""Idle thread pools spin for a while, at the cost of whoever runs next."""


@dataclass(frozen=True)
class Speed:
    ttft_ms: float
    decode: float
    """The tokens that are decoded in a second."""


def _speed(started: float, first: float) -> Speed:
    return Speed(1000 * (first - started), (NEW_TOKENS - 1) / (perf_counter() - first))


def text_ids(checkpoint: Path) -> list[int]:
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    return tokenizer.encode(prose.ESSAY + prose.RECIPE).ids[:KL_TOKENS]


class Ours:
    def __init__(self, program: str, kernels: str = "auto") -> None:
        self.program = pipeline.load_program(program, threads=THREADS, kernels=kernels)

    def speed(self, *prompts: Sequence[int]) -> Speed:
        sleep(_SETTLE_S)
        metrics = self.program.generate(
            prompts,
            max_new_tokens=NEW_TOKENS,
            ignore_stop=True,
            reuse_prefix=False,
            checkpoint_settings=False,
        ).metrics
        return Speed(1000 * metrics.ttft_s, metrics.decode_tokens_per_s)

    def rates(self, prompt: int, batch: int) -> Rates:
        """Time prompts of random tokens, as llama.cpp's benchmark does."""
        speed = self.speed(*(random.choices(range(100, 5000), k=prompt) for _ in range(batch)))
        return Rates(1000 * prompt / speed.ttft_ms, speed.decode)

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        sequences = self.program.sequences
        sequences.release(0)
        return sequences.extend({0: Span(ids)}, logits="all")[0]


class Genai:
    def __init__(self, folder: Path) -> None:
        import onnxruntime_genai as og  # The suites without this peer run without it.

        og.disable_telemetry_events()
        config = og.Config(str(folder))
        config.overlay(
            json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": THREADS}}}})
        )
        self._model = og.Model(config)

    def _generator(self, length: int) -> Any:
        import onnxruntime_genai as og

        settings = og.GeneratorParams(self._model)
        settings.set_search_options(max_length=length, min_length=length, do_sample=False)
        return og.Generator(self._model, settings)

    def speed(self, prompt: Sequence[int]) -> Speed:
        generator = self._generator(len(prompt) + NEW_TOKENS)
        sleep(_SETTLE_S)
        started = perf_counter()
        generator.append_tokens(list(prompt))
        generator.generate_next_token()
        first = perf_counter()
        for _ in range(NEW_TOKENS - 1):
            generator.generate_next_token()
        return _speed(started, first)

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        generator, rows = self._generator(len(ids) + 1), []
        for token in ids:
            generator.append_tokens([token])
            rows.append(generator.get_logits().ravel().copy())
        return np.stack(rows)


class Transformers:
    def __init__(self, checkpoint: Path, dtype: torch.dtype = torch.float32, device: str = "cpu") -> None:
        torch.set_num_threads(THREADS)
        self._model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype).to(device)

    @torch.inference_mode()
    def speed(self, prompt: Sequence[int]) -> Speed:
        sleep(_SETTLE_S)
        started = perf_counter()
        token, cache = self._next(prompt, None)
        first = perf_counter()
        for _ in range(NEW_TOKENS - 1):
            token, cache = self._next([token], cache)
        return _speed(started, first)

    def _next(self, ids: Sequence[int], cache: Any) -> tuple[int, Any]:
        """Return the next token and the cache. Reading the token waits for a GPU to finish."""
        tokens = torch.tensor([ids], device=self._model.device)
        result = self._model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
        return int(result.logits.argmax()), result.cache

    @torch.inference_mode()
    def logits(self, ids: Sequence[int]) -> np.ndarray:
        return self._model(torch.tensor([ids])).logits[0].numpy()
