"""Runs a program that labels texts."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.lib.probes.statistics import log_softmax
from stages.lib.uses.shared.program import TextProgram, TextResult, listed, sigmoid, wait_for
from stages.lib.uses.shared.tokenising import Text


@dataclass(frozen=True, eq=False)
class Classification(TextResult):
    labels: tuple[str, ...]
    """The likeliest label of each text."""
    scores: np.ndarray
    """A row for each text, with a column for each of the program's `labels`."""
    logits: np.ndarray


class Classifier(TextProgram):
    @property
    def labels(self) -> tuple[str, ...]:
        return self.settings.label_names or tuple(f"LABEL_{index}" for index in range(self._width))

    def classify(self, texts: str | Iterable[Text], *, truncate: bool = True) -> Classification:
        """Label each text or pair of texts. One that is too long is cut, or without `truncate` refused."""
        return wait_for(self.submit(texts, truncate=truncate))

    def submit(self, texts: str | Iterable[Text], *, truncate: bool = True) -> Future[Classification]:
        """Do as `classify` does, but return once the texts are queued. Cancelling the future drops them."""
        return self._submit(listed(texts), self.settings.default_prompt, truncate, self._classification)

    def _classification(self, logits: np.ndarray, **usage: Any) -> Classification:
        """The scores are those of transformers' text-classification pipeline."""
        problem, names = self.settings.problem_type, self.labels
        if problem == "regression":
            scores = logits
        elif problem == "multi_label_classification" or len(names) == 1:
            scores = sigmoid(logits)
        else:
            scores = np.exp(log_softmax(logits)).astype(np.float32)
        labels = tuple(names[index] for index in logits.argmax(1))
        return Classification(labels=labels, scores=scores, logits=logits, **usage)
