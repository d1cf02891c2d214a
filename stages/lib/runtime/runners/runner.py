"""Declares what a runner does, whichever way its session holds state."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from stages.lib.models.facts import VisionFacts
from stages.lib.runtime.sampling.sampler import DeviceSampler
from stages.lib.runtime.spans import Span
from stages.lib.runtime.state.allocator import Snapshot


@dataclass(frozen=True)
class StepLimits:
    """How many tokens of prompts one step of the scheduler should take. Decoded tokens come on top."""

    in_all: int
    per_prompt: int
    beside_answers: int
    """What replaces `in_all` while other calls' answers wait, unless a prompt fits per_prompt whole."""
    padded_to: int = 1
    """A piece of a prompt counts as the next multiple of this."""
    alone: int = 0
    """A long prompt takes up to this many tokens instead, if it delays no answer and the memory is free."""

    @property
    def prompts_at_once(self) -> int:
        """How many long prompts one step takes."""
        return self.in_all // self.per_prompt


class Runner(ABC):
    """Runs tokens through a program, on the state that its allocator has reserved for them."""

    limits: StepLimits
    hidden: dict[int, list[tuple[int, np.ndarray]]]
    """If the graph gives final hidden states, those of each slot's chunks in the latest `run`.

    Each has its chunk's position, and a row for each token.
    """
    step_lengths: tuple[int, ...] = (1,)
    """Where shapes are fixed, the numbers of tokens to which a decode step can pad its rows."""
    sampler: DeviceSampler | None = None
    """If the device can sample, a decode step takes a `Span.draw`. Such a span gets no logits."""
    why_no_guesses = ""
    """A clause on why one run cannot check several guessed tokens, if it cannot."""

    @abstractmethod
    def run(self, spans: Mapping[int, Span], wanted: Mapping[int, int]) -> dict[int, np.ndarray]:
        """Add a span to each named slot, and return the logits after so many of its last tokens.

        They are [tokens, vocabulary]. `wanted` is 0, 1 or the span's length, and 1 where it names no number.
        """

    def run_in_chunks(self, spans: Mapping[int, Span], wanted: Mapping[int, int]) -> dict[int, np.ndarray]:
        """Do as `run` does, but take at most `prefill_seq_len` tokens of a slot at once."""
        return self.run(spans, wanted)

    @abstractmethod
    def settle(self) -> None:
        """Make the allocator's moves now, and free the memory that no sequence needs."""

    @abstractmethod
    def state_of(self, slot: int) -> list[np.ndarray]:
        """Return arrays that hold all the state of a slot with no tentative tokens, until the next run."""

    @abstractmethod
    def memory_of(self, blank: Snapshot) -> list[np.ndarray]:
        """Return the contiguous arrays of a blank snapshot, to be filled with what `state_of` gave."""

    def close(self) -> None:
        """Free the memory of the runner's own, if it has any."""
        return


def cut(spans: Mapping[int, Span], length: int, images: int | None = None) -> Iterator[dict[int, Span]]:
    """Yield the first chunk of every span, then the next, until all have ended."""
    for chunks in zip_longest(*(span.chunks(length, images) for span in spans.values())):
        yield {slot: chunk for slot, chunk in zip(spans, chunks, strict=True) if chunk is not None}


def separate_images(chunks: Mapping[int, Span], vision: VisionFacts | None) -> list[Mapping[int, Span]]:
    """Give text that contains the image token a run of its own, or it would take an image's features."""
    if vision is None or not any(chunk.images for chunk in chunks.values()):
        return [chunks]
    text = {s: c for s, c in chunks.items() if not c.images and vision.image_token_id in c.token_ids}
    return [{s: c for s, c in chunks.items() if s not in text}, text] if text else [chunks]


def joined(pieces: Mapping[int, list[np.ndarray]], wanted: Mapping[int, int]) -> dict[int, np.ndarray]:
    """Return the wanted logits of each slot, from those of its chunks."""
    rows = {slot: np.concatenate(own) if len(own) > 1 else own[0] for slot, own in pieces.items()}
    return {slot: own[len(own) - wanted.get(slot, 1) :] for slot, own in rows.items()}
