"""The inputs on which a program is compared with transformers. They do not depend on a program's shapes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stages.lib.models.facts import ModelFacts, VisionFacts
from stages.lib.probes import prose

Grid = tuple[int, int]

LONG_PROMPT = 277
"""This is more than two chunks of 128, and a prime, so that the last chunk is padded whatever its length."""
MAX_WINDOW = 1024
MAX_IMAGE_TOKENS = 1600
"""Past these two, the reference's attention would cost more time and memory than the build."""
_BETWEEN_IMAGES = 256
_STEPS_AFTER_IMAGE = 20
_STEPS_AFTER_PREFIX = 3


@dataclass(frozen=True)
class Probe:
    """One sequence of tokens on which a program is compared with transformers."""

    name: str
    token_ids: tuple[int, ...]
    kept: tuple[int, ...]
    """The positions whose logits are stored. Each run of them is a prompt's end and the steps after it."""
    grids: tuple[Grid, ...] = ()
    """The number of patches down and across each of its images."""


def make_probes(
    facts: ModelFacts, encode: Callable[[str], Sequence[int]], image_sizes: Sequence[tuple[int, int]]
) -> tuple[Probe, ...]:
    """Return the probes for a model: four of text and, if it has a tower, some with images."""
    vision = facts.vision
    reserved = {vision.image_token_id, vision.start_token_id, vision.end_token_id} if vision else set()

    def text(source: str, count: int) -> list[int]:
        ids = [token for token in encode(source) if token < facts.vocab_size and token not in reserved]
        return list(itertools.islice(itertools.cycle(ids or [0]), count))

    window = facts.sliding_window if (facts.sliding_window or 0) <= MAX_WINDOW else 0
    long = max(LONG_PROMPT, (window or 0) + 21)
    probes = [
        _probe("essay", text(prose.ESSAY, long + 24), 24),
        _probe("code", text(prose.CODE, 7 + 16), 16),
        _probe("recipe", text(prose.RECIPE, 45 + 20), 20),
        _probe("question", text(prose.QUESTION, 1 + 4), 4),
        *(_image_probes(vision, image_sizes, text) if vision else ()),
    ]
    limit = facts.max_context
    return tuple(
        Probe(p.name, p.token_ids[:limit], tuple(at for at in p.kept if not limit or at < limit), p.grids)
        for p in probes
    )


def _probe(name: str, ids: list[int], steps: int, grids: tuple[Grid, ...] = ()) -> Probe:
    """Make a probe that also keeps a few logits below each power of two, for programs of short context."""
    prompt = len(ids) - steps
    ends = [] if grids else [2**power - 1 for power in range(3, 16) if 2**power < prompt]
    prefixes = [at for end in ends for at in range(end - _STEPS_AFTER_PREFIX - 1, end)]
    return Probe(name, tuple(ids), (*prefixes, *range(prompt - 1, len(ids))), grids)


def _image_probes(
    vision: VisionFacts, sizes: Sequence[tuple[int, int]], text: Callable[[str, int], list[int]]
) -> Iterator[Probe]:
    def image(grid: Grid) -> list[int]:
        return [vision.start_token_id, *[vision.image_token_id] * vision.tokens(grid), vision.end_token_id]

    grids = sorted({vision.grid(*size) for size in sizes}, key=lambda grid: (vision.tokens(grid), grid))
    grids = [grid for grid in grids if vision.tokens(grid) <= MAX_IMAGE_TOKENS]
    before, after = text(prose.QUESTION, 9), text(prose.RECIPE, 3 + _STEPS_AFTER_IMAGE)
    for grid in grids:
        yield _probe(f"image {grid[0]}x{grid[1]}", before + image(grid) + after, _STEPS_AFTER_IMAGE, (grid,))
    if grids:
        first, second = grids[0], grids[:2][-1]
        ids = before + image(first) + text(prose.ESSAY, _BETWEEN_IMAGES) + image(second) + after
        yield _probe("two images", ids, _STEPS_AFTER_IMAGE, (first, second))


def probe_pixels(probe: Probe, vision: VisionFacts) -> list[np.ndarray]:
    """Return seeded noise for each image. Unlike in a photo, no two of its patches are alike."""
    width = 3 * vision.temporal_patch_size * vision.patch_size**2
    return [
        np.random.RandomState([index, *grid]).uniform(-1, 1, (grid[0] * grid[1], width)).astype(np.float32)
        for index, grid in enumerate(probe.grids)
    ]
