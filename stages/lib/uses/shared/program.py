"""The programs of embed, rerank and classify tokenise and run texts alike, and differ in what a row means."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from stages.errors import InputError, StageError
from stages.lib.runtime.base_program import BaseProgram
from stages.lib.runtime.bundle import Bundle
from stages.lib.uses.protocol import OpenSession
from stages.lib.uses.shared.batching import TextBatcher
from stages.lib.uses.shared.runs import runner_for
from stages.lib.uses.shared.settings import TextSettings
from stages.lib.uses.shared.tokenising import Text, TextTokeniser, Tokens
from stages.progress import Progress
from stages.spelling import hint

Result = TypeVar("Result")
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
"""These two names are always taken. Each means the first of the checkpoint's prompts so named, or none."""


@dataclass(frozen=True, eq=False)
class TextResult:
    tokens: int
    """The number of tokens that the model read."""
    truncated: tuple[int, ...]
    """The indices of the texts that were too long, and were cut."""


class TextProgram(BaseProgram):
    """Any number of threads may share it, and their texts are then run together."""

    def __init__(self, bundle: Bundle, open_session: OpenSession, progress: Progress) -> None:
        super().__init__(bundle, open_session, progress)
        spec, self.settings = bundle.main_spec, TextSettings.of(self.facts)
        self.max_length = spec.specializations[-1]["seq_len"]
        """The most tokens of one text, with its prompt and special tokens."""
        self.tokeniser = TextTokeniser(bundle.model, self.max_length, self._files.opening)
        self._width = int(spec.interface.outputs[0].shape[-1])
        runner = runner_for(self.open_part(spec), spec, self.facts.layout.heads)
        self._batcher = TextBatcher(runner, self._width)

    def rows(self, texts: Sequence[Tokens]) -> np.ndarray:
        """Return the graph's output for each text, as it is."""
        return wait_for(self._batcher.submit(texts, lambda rows: rows))

    def close(self) -> None:
        self._batcher.close()
        super().close()

    def _submit(
        self, texts: Sequence[Text], prompt: str, truncate: bool, finish: Callable[..., Result]
    ) -> Future[Result]:
        """Tokenise and queue the texts. `finish` gets their rows, and the fields of a `TextResult`."""
        tokens = self.tokeniser.tokenise(texts, prompt, truncate=truncate)
        truncated = tuple(index for index, text in enumerate(tokens) if text.dropped)

        def checked(rows: np.ndarray) -> Result:
            if (faulty := np.flatnonzero(~np.isfinite(rows).all(1))).size:
                raise StageError(f"Text {faulty[0]} gives NaN or infinity. Build with a wider precision.")
            return finish(rows, tokens=sum(len(text.ids) for text in tokens), truncated=truncated)

        return self._batcher.submit(tokens, checked)

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        prompts = self.settings.prompts
        if prompt is not None and name is not None:
            raise InputError("Both a prompt and a prompt's name are given. Give one of them.")
        if not isinstance(prompt, str | None):
            raise InputError(f"The prompt is {prompt!r:.60}. Give a string.")
        if name is None:
            return self.settings.default_prompt if prompt is None else prompt
        if name not in (known := {**_PROMPT_NAMES, **prompts}):
            raise InputError(f"The checkpoint has no prompt named {name!r:.60}. {hint(str(name), known)}")
        return next(filter(None, map(prompts.get, _PROMPT_NAMES.get(name, [name]))), "")


def listed(texts: Any) -> list[Any]:
    """Return the texts as a list. A string is one text, and not a list of letters."""
    if not isinstance(texts, Iterable):
        raise InputError(f"The texts are {texts!r:.60}. Give a list of strings.")
    return [texts] if isinstance(texts, str) else list(texts)


def wait_for(future: Future[Result]) -> Result:
    """Return the result. If the wait is interrupted, the texts that are left do not run."""
    try:
        return future.result()
    finally:
        future.cancel()


def sigmoid(x: np.ndarray) -> np.ndarray:
    result: np.ndarray = np.exp(-np.logaddexp(0, -x))
    return result
