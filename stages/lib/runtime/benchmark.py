"""Measures a program's speed, at a short prompt and at one that fills its context."""

from dataclasses import fields
from statistics import median

import numpy as np

from stages.lib.runtime.options import BenchOptions
from stages.lib.runtime.program import Program
from stages.lib.runtime.results import Measurement, Metrics, Spread
from stages.progress import Progress


def measure(program: Program, options: BenchOptions, progress: Progress) -> list[Measurement]:
    """Time each length of prompt. Stop tokens are ignored and no prefix is reused, so runs do equal work."""
    new_tokens, lengths = options.lengths(program.ctx_len)
    measurements = []
    for name, length in lengths.items():
        prompts = np.random.default_rng(0).integers(0, program.vocab_size, (program.slots, length)).tolist()
        runs = []
        with progress.task(
            f"Timing a prompt of {length} tokens", options.warmup + options.repeats
        ) as advance:
            for _ in range(options.warmup + options.repeats):
                generation = program.generate(
                    prompts,
                    max_new_tokens=new_tokens,
                    ignore_stop=True,
                    reuse_prefix=False,
                    checkpoint_settings=False,
                )
                runs.append(generation)
                advance(1)
        del runs[: options.warmup]
        metrics, outputs = _spreads([run.metrics for run in runs]), [o for run in runs for o in run.outputs]
        guesses = sum(o.draft_tokens for o in outputs), sum(o.accepted_tokens for o in outputs)
        measurements.append(
            Measurement(name, length, new_tokens, program.slots, options.repeats, metrics, *guesses)
        )
    return measurements


def _spreads(runs: list[Metrics]) -> dict[str, Spread]:
    series = {field.name: [getattr(run, field.name) for run in runs] for field in fields(Metrics)}
    return {name: Spread(median(values), min(values), max(values)) for name, values in series.items()}
