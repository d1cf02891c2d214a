"""Runs a program that scores documents for a query."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.errors import InputError
from stages.lib.uses.shared.program import TextProgram, TextResult, listed, sigmoid, wait_for
from stages.lib.uses.shared.settings import ScoreActivation

_ACTIVATIONS: dict[ScoreActivation, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": np.asarray,
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
}


@dataclass(frozen=True, eq=False)
class Ranking(TextResult):
    scores: np.ndarray
    """Each document's score, in the order in which they were given."""
    logits: np.ndarray
    """The same before the checkpoint's activation, such as a sigmoid."""
    order: tuple[int, ...]
    """The documents' indices, the best first."""


class Reranker(TextProgram):
    def rerank(
        self,
        query: str,
        documents: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = True,
    ) -> Ranking:
        """Score each document as an answer to the query. The keywords are those of `Embedder.embed`."""
        return wait_for(
            self.submit(query, documents, prompt=prompt, prompt_name=prompt_name, truncate=truncate)
        )

    def submit(
        self,
        query: str,
        documents: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = True,
    ) -> Future[Ranking]:
        """Do as `rerank` does, but return once the texts are queued. Cancelling the future drops them."""
        pairs = [(query, document) for document in listed(documents)]
        if others := [text for text in (query, *(pair[1] for pair in pairs)) if not isinstance(text, str)]:
            raise InputError(f"The query and each document must be a string, which {others[0]!r:.60} is not.")

        def finish(rows: np.ndarray, **usage: Any) -> Ranking:
            # The logits give the order, since a sigmoid makes large ones equal.
            order = tuple(np.argsort(-rows[:, 0], kind="stable").tolist())
            return Ranking(
                scores=_ACTIVATIONS[self.settings.score_activation](rows[:, 0]),
                logits=rows[:, 0],
                order=order,
                **usage,
            )

        return self._submit(pairs, self._prompt(prompt, prompt_name), truncate, finish)
