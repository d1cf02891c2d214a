"""Scores our programs and llama.cpp's saved predictions on the same tokens, for `benchmarks.suites.accuracy`.

It is a process of its own, so that its memory does not count in the builds that follow.
"""

import json
import sys
from collections import defaultdict
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.figures import interleave
from benchmarks.runners import Ours, Transformers
from stages.lib.probes.statistics import Mean, log_softmax

FLOOR = 16
"""llama.cpp saves no log-probability that is further than this below a token's largest."""
REPEATS = 5


class SavedLogits:
    """Reads what `llama-perplexity --save-all-logits` writes: the second half of each window of a text."""

    def __init__(self, path: Path) -> None:
        length, self._vocabulary, count = np.fromfile(path, np.int32, 3, offset=8).tolist()
        self.windows = np.fromfile(path, np.int32, count * length, offset=20).reshape(count, length)
        self.scored = slice(length // 2, length - 1)
        rows = np.memmap(path, np.uint16, "r", 20 + self.windows.nbytes)
        self._rows = rows.reshape(count, length - 1 - length // 2, -1)

    def log_probabilities(self, window: int) -> np.ndarray:
        rows = self._rows[window]
        scale, lowest = rows[:, :4].copy().view(np.float32).T[..., None]
        return rows[:, 4 : 4 + self._vocabulary] * scale + lowest


def floored(logits: np.ndarray) -> np.ndarray:
    values = log_softmax(logits)
    return np.maximum(values, values.max(-1, keepdims=True) - FLOOR)


def main(checkpoint: Path, folder: Path, programs: dict[str, str]) -> None:
    saved = {path.name: SavedLogits(path) for path in folder.glob("*.logits")}
    text, original = next(iter(saved.values())), Transformers(checkpoint)
    runners = {name: Ours(path) for name, path in programs.items()}
    divergences = defaultdict(list)
    for window, ids in enumerate(text.windows.tolist()):
        logits = original.logits(ids)[text.scored]
        probabilities, expected = np.exp(log_softmax(logits)), floored(logits)
        actual = {name: floored(runner.logits(ids)[text.scored]) for name, runner in runners.items()}
        actual |= {name: each.log_probabilities(window) for name, each in saved.items()}
        for name, values in actual.items():
            divergences[name].append((probabilities * (expected - values)).sum(-1))
    prompt = text.windows[0, :128].tolist()
    racers = {name: partial(runners[name].speed, prompt) for name in list(runners)[:2]}
    decode = {
        name: [each.decode for each in own[1:]] for name, own in interleave(racers, 1 + REPEATS).items()
    }
    print(json.dumps([{name: asdict(Mean.over(each)) for name, each in divergences.items()}, decode]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
