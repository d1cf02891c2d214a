"""Measures a program on windows of text: its perplexity, and how far it is from the original weights."""

import itertools
from typing import Any

import numpy as np

from stages.evaluate.figures import TextFigures, WorstPassage, finite
from stages.evaluate.predictions import OriginalPredictions
from stages.evaluate.scoring import Pair, log_probabilities, predict
from stages.evaluate.windows import PASSAGE_TOKENS, ScoredPassage, TextWindows
from stages.lib.probes.statistics import Mean, divergence
from stages.lib.runtime.program import Program
from stages.progress import Progress

WORST_PASSAGES = 5


def measure_text(
    program: Program, text: TextWindows, original: OriginalPredictions | None, progress: Progress
) -> TextFigures:
    """Return the figures. Without the original's predictions, there is only the perplexity."""
    pairs = [Pair(window.context, window.scored) for window in text.windows]
    offsets = [0, *itertools.accumulate(len(pair.continuation) for pair in pairs)]
    loss, original_loss, kl, agrees = np.zeros((4, text.tokens))
    with progress.task("Running the program on the text", text.tokens) as advance:
        for index, tokens, logits in predict(program.sequences, pairs):
            start, stop = offsets[index] + tokens.start, offsets[index] + tokens.stop
            token_ids = pairs[index].continuation[tokens]
            loss[start:stop] = -log_probabilities(logits, token_ids)
            if original:
                expected = original.logits(start, stop)
                original_loss[start:stop] = -log_probabilities(expected, token_ids)
                kl[start:stop] = list(map(divergence, logits, expected))  # Whole pieces take much memory.
                agrees[start:stop] = logits.argmax(-1) == expected.argmax(-1)
            advance(len(logits))

    passages = [passage for window in text.windows for passage in window.passages]
    cuts = np.cumsum([passage.tokens for passage in passages[:-1]], dtype=np.int64)
    samples = _samples(passages, np.split(np.arange(text.tokens), cuts))
    found = _perplexity("perplexity", [loss[each] for each in samples])
    if original:
        found |= _perplexity("original_perplexity", [original_loss[each] for each in samples])
        found |= _mean("kl", [kl[each] for each in samples]) | _mean(
            "top1", [agrees[each] for each in samples]
        )
        found["worst_passages"] = _worst(passages, np.split(kl, cuts))
    longest = max(len(context) + len(scored) for context, scored in pairs)
    return TextFigures(program.runner, text.tokens, len(pairs), longest, **found)


def _samples(passages: list[ScoredPassage], positions: list[np.ndarray]) -> list[np.ndarray]:
    """Join the positions of passages with the same text, since a repeat makes no figure more certain."""
    joined: dict[str, list[np.ndarray]] = {}
    for passage, own in zip(passages, positions, strict=True):
        joined.setdefault(passage.text, []).append(own)
    return [np.concatenate(each) for each in joined.values()]


def _mean(name: str, passages: list[np.ndarray]) -> dict[str, Any]:
    mean = Mean.over(passages)
    return {name: finite(mean.value), f"{name}_error": mean.error}


def _perplexity(name: str, losses: list[np.ndarray]) -> dict[str, Any]:
    mean = Mean.over(losses)
    with np.errstate(over="ignore"):
        value = float(np.exp(mean.value))
    return {name: finite(value), f"{name}_error": None if mean.error is None else finite(value * mean.error)}


def _worst(passages: list[ScoredPassage], divergences: list[np.ndarray]) -> tuple[WorstPassage, ...]:
    """Rank passages by their mean KL. A very short one is discounted, or single tokens would lead."""
    harm = np.array([kl.sum() / max(len(kl), PASSAGE_TOKENS // 2) for kl in divergences])
    worst = np.argsort(-harm, kind="stable")[:WORST_PASSAGES]
    return tuple(WorstPassage(**vars(passages[at]), kl=finite(divergences[at].mean())) for at in worst)
