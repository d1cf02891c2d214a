"""A span is a run of consecutive tokens, with the rotary positions and features of any images in it."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stages.errors import InputError
from stages.lib.models.facts import VisionFacts
from stages.lib.runtime.sampling.sampler import Draw

Grid = tuple[int, int]
"""The number of an image's patches, down and across."""
Features = Mapping[str, np.ndarray]
"""These are `vision_embeds` [tokens, hidden] and `deepstack_features` [layers, tokens, hidden]."""
TOKEN_AXIS = -2
_UNKNOWN_IMAGE = -1


@dataclass(frozen=True)
class SpanImages:
    """What the images in a span add to its token ids."""

    is_image: np.ndarray
    """Whether each token of the span stands for a piece of an image."""
    rope: np.ndarray
    """The time, height and width of each token, as [3, tokens].

    They count from the rotary position that a text token would get at the start of the span, so a span can
    continue any sequence. They are negative where the span starts in the middle of an image.
    """
    features: Features
    """One row for each image token, in order."""
    keys: np.ndarray | None = None
    """What `Span.keys` returns, once the images have been hashed."""
    lookahead: np.ndarray | None = None
    """How many of the tokens after it each token attends to, in a model where some do."""

    @property
    def depend_on_images(self) -> np.ndarray:
        """Whether each token's state depends on more than the ids so far and the images before it."""
        return self.is_image if self.lookahead is None else self.is_image | (self.lookahead > 0)


@dataclass(slots=True)  # A frozen one is three times as slow to make, and every decoded token makes one.
class Span:
    """Tokens that continue a sequence. `span[start:stop]` is a span too, wherever it cuts an image."""

    token_ids: Sequence[int] | np.ndarray
    images: SpanImages | None = None
    following: int = 0
    """How many tokens are known to come next, since they did in the span that this one was cut from."""
    tentative: int = 0
    """How many of the last tokens may be dropped again before the next span, as guesses would be."""
    adapter: int = 0
    """The id of the adapter that a sequence has if this span starts it. The base model is 0."""
    hidden: np.ndarray | None = None
    """For a draft head, the model's final hidden state before each token."""
    draw: Draw | None = None
    """For the one token of a decode step, what a device needs to choose the next in place of the host."""

    def __len__(self) -> int:
        return len(self.token_ids)

    def __getitem__(self, part: slice) -> "Span":
        start, stop, _ = part.indices(len(self))
        following = self.following + len(self) - stop
        tentative = min(self.tentative, stop - start) if stop == len(self) else 0
        if (images := self.images) is None:
            hidden = None if self.hidden is None else self.hidden[part]
            return Span(self.token_ids[part], None, following, tentative, self.adapter, hidden, self.draw)
        is_image, first = images.is_image[part], images.is_image[:start].sum()
        rope = images.rope[:, part] - (images.rope[:, :start].max(initial=-1) + 1)
        rows = slice(first, first + is_image.sum())
        features = {name: value[..., rows, :] for name, value in images.features.items()}
        keys, lookahead = (None if each is None else each[part] for each in (images.keys, images.lookahead))
        own = SpanImages(is_image, rope, features, keys, lookahead)
        kept = own if own.depend_on_images.any() else None
        return Span(self.token_ids[part], kept, following, tentative, self.adapter)

    @property
    def lookahead(self) -> np.ndarray:
        """How many of the tokens after it each token attends to. They must all be in the same run."""
        if self.images is None or self.images.lookahead is None:
            return np.zeros(len(self), np.int64)
        return self.images.lookahead

    def uncut(self, stop: int) -> int:
        """Return the first place from `stop` on where a cut parts no tokens that attend to each other."""
        return stop + int(self.lookahead[stop - 1]) if self.images and 0 < stop < len(self) else stop

    @property
    def keys(self) -> np.ndarray:
        """Numbers that are equal where two spans have the same content: token ids, or negative for images."""
        if self.images is None:
            return np.asarray(self.token_ids, np.int64)
        if self.images.keys is None:
            return np.where(
                self.images.depend_on_images, _UNKNOWN_IMAGE, np.asarray(self.token_ids, np.int64)
            )
        return self.images.keys

    def with_keys(self) -> "Span":
        """Return the span with a hash of each image as the key of its tokens, whose ids are all the same."""
        if self.images is None or self.images.keys is not None:
            return self
        keys = self.keys
        for start, stop in _runs(self.images.depend_on_images):
            image, digest = self[start:stop].images, hashlib.sha256()
            assert image is not None
            seen = np.asarray(self.token_ids[start : self.uncut(stop)], np.int64)
            for array in (seen, image.rope, *image.features.values()):
                digest.update(np.ascontiguousarray(array).data)
            keys[start:stop] = _UNKNOWN_IMAGE - 1 - (int.from_bytes(digest.digest()[:8]) >> 2)
        return replace(self, images=replace(self.images, keys=keys))

    def chunks(self, length: int, image_tokens: int | None = None) -> Iterator["Span"]:
        """Yield the span in pieces of at most `length` tokens, with at most `image_tokens` from images.

        Tokens that attend to each other stay in one piece, even if they alone are more than that.
        """
        start = 0
        while start < len(self):
            chunk = self[start : start + length]
            if chunk.images and image_tokens:
                chunk = chunk[: np.searchsorted(chunk.images.is_image.cumsum(), image_tokens, "right")]
            if chunk.images and chunk.lookahead[-1]:
                ends = np.flatnonzero(chunk.lookahead == 0)
                chunk = chunk[: ends[-1] + 1] if len(ends) else self[start : self.uncut(start + 1)]
            yield chunk
            start += len(chunk)


def join_features(images: Sequence[Features]) -> Features:
    """Return the features of several images, one after another."""
    return {name: np.concatenate([image[name] for image in images], TOKEN_AXIS) for name in images[0]}


def image_span(
    token_ids: Sequence[int] | np.ndarray, grids: Sequence[Grid], features: Features, vision: VisionFacts
) -> Span:
    """Return a span whose image tokens have their M-RoPE positions. It may end in the middle of an image."""
    ids = np.asarray(token_ids, np.int64)
    is_image = ids == vision.image_token_id
    unassigned = np.flatnonzero(is_image)
    rope = np.empty((3, len(ids)), np.int64)
    done = position = 0
    for grid in grids:
        own, unassigned = np.split(unassigned, [vision.tokens(grid)])
        if not len(own):
            break
        start, stop = own[0], min(own[0] + vision.tokens(grid), len(ids))
        if not np.array_equal(own, np.arange(start, stop)):
            raise InputError(f"The image at token {start} needs {vision.tokens(grid)} image tokens in a row.")
        rope[:, done:start] = position + np.arange(start - done)
        position += start - done
        down, across = np.divmod(np.arange(len(own)), grid[1] // vision.merge_size)
        rope[:, start:stop] = position + np.stack([np.zeros_like(down), down, across])
        done, position = stop, rope[:, start:stop].max() + 1
    if len(unassigned):
        raise InputError(f"Token {unassigned[0]} is an image token, but no image is left for it.")
    rope[:, done:] = position + np.arange(len(ids) - done)
    lookahead = None
    if vision.lookahead:
        lookahead = np.zeros(len(ids), np.int64)
        for start, stop in _runs(is_image | vision.attends_across_prompt):
            lookahead[start:stop] = np.arange(stop - start)[::-1]
    # Slicing drops the features that the span ends too early for.
    return Span(ids, SpanImages(is_image, rope, features, lookahead=lookahead))[:]


def _runs(is_marked: np.ndarray) -> np.ndarray:
    """Return the start and the stop of each run of marked tokens."""
    return np.flatnonzero(np.diff(is_marked, prepend=False, append=False)).reshape(-1, 2)
