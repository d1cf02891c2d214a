"""Lays several texts out as the inputs of one run: end to end where a session can take that, or padded."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from stages.errors import InputError
from stages.lib.ir.interface import TOKEN_PLACES
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.session import Session
from stages.lib.uses.shared.settings import ATTENTION_MASK, INPUT_IDS, POOLING_MASK, TOKEN_TYPES
from stages.lib.uses.shared.tokenising import Tokens

_PACKED_TOKENS = 768
"""So many tokens are enough to pay for reading the weights, and their activations stay in the cache."""
_PADDED_TOKENS, _MOST_SCORES = 4096, 1 << 25


class TextRunner(ABC):
    def __init__(self, session: Session, spec: ProgramSpec) -> None:
        self._session, self._spec = session, spec

    @abstractmethod
    def fits(self, lengths: Sequence[int]) -> bool:
        """Say whether the last of these lengths should join the others in a run. Any text can run alone."""

    @abstractmethod
    def run(self, texts: Sequence[Tokens]) -> np.ndarray:
        """Return a row for each text."""

    def _end_to_end(self, texts: Sequence[Tokens]) -> dict[str, np.ndarray]:
        """Return every input's values for all the tokens, one text after another."""
        lengths = np.array([len(text.ids) for text in texts])
        places = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        joined = itertools.chain.from_iterable
        feeds = {
            INPUT_IDS: np.fromiter(joined(text.ids for text in texts), np.int64),
            ATTENTION_MASK: np.ones_like(places),
            TOKEN_PLACES: places,
        }
        if TOKEN_TYPES in (ports := self._spec.interface.names):
            types = joined(text.types or [0] * len(text.ids) for text in texts)
            feeds[TOKEN_TYPES] = np.fromiter(types, np.int64)
        if POOLING_MASK in ports:
            unpooled = np.repeat([text.unpooled for text in texts], lengths)
            feeds[POOLING_MASK] = (places >= unpooled).astype(np.int64)
        return feeds

    def _run(self, feeds: dict[str, np.ndarray], count: int) -> np.ndarray:
        return self._session.run(feeds)[self._spec.part.graph.outputs[0]][:count].astype(np.float32)

    def _run_padded(self, texts: Sequence[Tokens], rows: int, length: int) -> np.ndarray:
        """Pad on the right with zeros. A spare row gets a text of one token, so that it gives no NaN."""
        feeds = self._end_to_end([*texts, *[Tokens([0])] * (rows - len(texts))])
        places = feeds.pop(TOKEN_PLACES)
        padded = {name: np.zeros((rows, length), np.int64) for name in feeds}
        for name, values in feeds.items():
            padded[name][np.cumsum(places == 0) - 1, places] = values
        return self._run(padded, len(texts))


def runner_for(session: Session, spec: ProgramSpec, heads: int) -> TextRunner:
    if getattr(session, "packs_texts", False):
        return _Packed(session, spec)
    return _Compiled(session, spec) if spec.static_shapes else _Padded(session, spec, heads)


class _Packed(TextRunner):
    def fits(self, lengths: Sequence[int]) -> bool:
        return sum(lengths) <= _PACKED_TOKENS

    def run(self, texts: Sequence[Tokens]) -> np.ndarray:
        return self._run({name: values[None] for name, values in self._end_to_end(texts).items()}, len(texts))


class _Compiled(TextRunner):
    """Each text runs in the shortest variant that holds it, so its row does not depend on the others."""

    def fits(self, lengths: Sequence[int]) -> bool:
        variant = self._variant(lengths[0])
        return len(lengths) <= variant["batch_size"] and self._variant(lengths[-1]) == variant

    def run(self, texts: Sequence[Tokens]) -> np.ndarray:
        variant = self._variant(len(texts[0].ids))
        return self._run_padded(texts, variant["batch_size"], variant["seq_len"])

    def _variant(self, length: int) -> dict[str, int]:
        return next(symbols for symbols in self._spec.specializations if symbols["seq_len"] >= length)


class _Padded(TextRunner):
    """Texts of like lengths are padded to the longest of them."""

    def __init__(self, session: Session, spec: ProgramSpec, heads: int) -> None:
        super().__init__(session, spec)
        self._heads = heads
        self._device_scores = getattr(session, "max_patches", np.inf) ** 2

    def fits(self, lengths: Sequence[int]) -> bool:
        tokens, most = len(lengths) * max(lengths), min(_MOST_SCORES, self._device_scores)
        return tokens <= min(_PADDED_TOKENS, 2 * sum(lengths)) and self._heads * tokens * max(lengths) <= most

    def run(self, texts: Sequence[Tokens]) -> np.ndarray:
        longest = max(len(text.ids) for text in texts)
        if self._heads * longest**2 > self._device_scores:
            most = int((self._device_scores / self._heads) ** 0.5)
            raise InputError(
                f"A text has {longest} tokens, and this device holds the attention of {most}. Build the "
                f"program with ctx_len={most}."
            )
        return self._run_padded(texts, len(texts), longest)
