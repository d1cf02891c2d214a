"""A cursor says where a sequence ends, and so which positions its next tokens get."""

from array import array
from typing import NamedTuple

import numpy as np

from stages.lib.runtime.spans import Span


class Cursor(NamedTuple):
    """The end of a sequence. An image takes fewer rotary positions than tokens, so the two counts differ."""

    length: int = 0
    lags: tuple[int, ...] = ()
    """How far the rotary position is behind the length after each token, up to the end of the last image."""
    history: bytes = b""
    """The bytes of `keys`, which are cheap to add to and to compare."""
    run_for: int = 0
    """The `final_length` with which the latest tokens were run."""
    tentative: int = 0
    """How many of the latest tokens were run as tentative."""
    adapter: int = 0
    """The id of the adapter with which all of the tokens were run."""

    @property
    def keys(self) -> np.ndarray:
        """The sequence so far, as `Span.keys` gives it. For text, these are the token ids."""
        return np.frombuffer(self.history, np.int64)

    @property
    def lag(self) -> int:
        return self.lags[-1] if self.lags else 0

    def rope(self, span: Span) -> np.ndarray:
        """Return the rotary positions that the span gets here, in a shape that broadcasts to [3, tokens]."""
        return self.length - self.lag + (span.images.rope if span.images else np.arange(len(span)))

    def final_length(self, span: Span) -> int:
        """Return the length that the sequence is known to reach, with the span and all that follows it."""
        return self.length + len(span) + span.following

    def adapter_for(self, span: Span) -> int:
        """Return the adapter with which the span runs here. A sequence keeps that of its first span."""
        return self.adapter if self.length else span.adapter

    def after(self, span: Span) -> "Cursor":
        """Return the end of the sequence once the span has been added."""
        length, lags = self.length + len(span.token_ids), self.lags
        if span.images is not None:
            used = np.maximum.accumulate(span.images.rope.max(axis=0, initial=-1)) + 1
            over_text = (self.lag,) * (self.length - len(lags))
            lags = (*lags, *over_text, *(self.lag + np.arange(1, len(span) + 1) - used).tolist())
        is_plain = span.images is None and type(span.token_ids) is list  # NumPy is slow for a decoded token.
        history = self.history + (array("q", span.token_ids) if is_plain else span.keys).tobytes()
        return Cursor(length, lags, history, length + span.following, span.tentative, self.adapter_for(span))

    def rewound(self, length: int) -> "Cursor":
        """Return the end of the sequence's first `length` tokens."""
        tentative = max(self.tentative - (self.length - length), 0)
        history = self.keys[:length].tobytes()
        return Cursor(length, self.lags[:length], history, self.run_for, tentative, self.adapter)
