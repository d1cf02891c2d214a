"""Runs a program that embeds texts."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.errors import InputError
from stages.lib.uses.shared.program import TextProgram, TextResult, listed, wait_for
from stages.lib.uses.shared.tokenising import Text


@dataclass(frozen=True, eq=False)
class Embeddings(TextResult):
    vectors: np.ndarray
    """A float32 row for each text."""


class Embedder(TextProgram):
    @property
    def dimensions(self) -> int:
        """The length of a vector, unless fewer are asked for."""
        return min(self.settings.dimensions or self._width, self._width)

    def embed(
        self,
        texts: str | Iterable[Text],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = True,
    ) -> Embeddings:
        """Return a vector for each text, or for each list of token ids.

        `prompt` goes before each text, and `prompt_name` names one of the checkpoint's, such as `query`.
        `dimensions` keeps the first so many values, and normalises them again if the model normalises.
        A text of more than `max_length` tokens is cut, or without `truncate` refused.
        """
        return wait_for(
            self.submit(
                texts, prompt=prompt, prompt_name=prompt_name, dimensions=dimensions, truncate=truncate
            )
        )

    def submit(
        self,
        texts: str | Iterable[Text],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = True,
    ) -> Future[Embeddings]:
        """Do as `embed` does, but return once the texts are queued. Cancelling the future drops them."""
        if dimensions is not None and not (type(dimensions) is int and 1 <= dimensions <= self.dimensions):
            raise InputError(f"dimensions is {dimensions!r:.40}. Give 1 to {self.dimensions}.")
        kept = dimensions or self.dimensions
        normalises = kept < self.dimensions and self.settings.head.steps[-1:] == ("normalize",)

        def finish(rows: np.ndarray, **usage: Any) -> Embeddings:
            vectors = np.ascontiguousarray(rows[:, :kept])
            return Embeddings(vectors=normalised(vectors) if normalises else vectors, **usage)

        return self._submit(listed(texts), self._prompt(prompt, prompt_name), truncate, finish)


def normalised(vectors: np.ndarray) -> np.ndarray:
    result: np.ndarray = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return result
