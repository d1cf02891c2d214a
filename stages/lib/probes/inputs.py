"""The inputs on which a program is compared with transformers. They do not depend on a program's shapes."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from stages.lib.models.facts import ModelFacts, VisionFacts
from stages.lib.probes import prose
from stages.lib.probes.passages import PASSAGES

Grid = tuple[int, int]
Encode = Callable[[str], Sequence[int]]

SHORT_PROBE = "recipe"
"""This probe's prompt is long enough for the kernels of prefill, and short enough to take little time."""
LONG_PROMPT = 277
"""This is more than two chunks of 128, and a prime, so that the last chunk is padded whatever its length."""
MAX_IMAGE_TOKENS = 1600
"""Past this, the reference's tower would take more time than the build."""
PASSAGE_TOKENS = 127
"""This many fit one chunk, and a context, of 128."""
_FEW_TOKENS = 32
_PAST_BOUNDARIES = 37
_TWICE_AROUND = 512
"""The probe goes to twice a boundary up to this one, so that a window's state also wraps within a chunk."""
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
    stops_at_all: bool = False
    """Whether a program is compared at every run of kept positions, and not only at the last that fits."""
    adapter: int = 0
    """The id of the adapter that it runs with."""


@dataclass(frozen=True)
class Passage:
    """A text on which a model's loss and a precision's cost are measured. All passages have one length."""

    name: str
    kind: str
    token_ids: tuple[int, ...]


def make_probes(
    facts: ModelFacts, encode: Encode, image_sizes: Sequence[tuple[int, int]], boundaries: Sequence[int] = ()
) -> tuple[Probe, ...]:
    """Return a model's probes: four of text, one that crosses any boundaries, and some with images."""
    text, limit = partial(_tokens, facts, encode), _short_limit(facts)
    # With LongRoPE, one pass over a longer sequence says nothing of the logits of its short beginning.
    original = facts.original_context or math.inf
    short, long = [at for at in boundaries if at < original], [at for at in boundaries if at >= original]
    probes = [
        _probe("essay", text(prose.ESSAY, LONG_PROMPT + 24), 24),
        _probe("code", text(prose.CODE, 7 + 16), 16),
        _probe(SHORT_PROBE, text(prose.RECIPE, 45 + 20), 20),
        _probe("question", text(prose.QUESTION, 1 + 4), 4),
        *([_boundary_probe(short, text)] if short else ()),
        *(_image_probes(facts.vision, image_sizes, text) if facts.vision else ()),
    ]
    if limit:
        probes = [
            replace(p, token_ids=p.token_ids[:limit], kept=tuple(at for at in p.kept if at < limit))
            for p in probes
        ]
    if long:
        probe = _boundary_probe(long, text)
        probes.append(replace(probe, name="long", kept=tuple(at for at in probe.kept if at >= original)))
    # A probe keeps no position before the end of its last image, so one that is cut there is left out.
    return tuple(probe for probe in probes if probe.kept)


def make_passages(
    facts: ModelFacts, encode: Encode, *, few: bool = False, short: bool = False
) -> tuple[Passage, ...]:
    """Return the passages. `few` takes only one of each kind, and `short` only their beginnings."""
    length = min(_FEW_TOKENS if short else PASSAGE_TOKENS, _short_limit(facts) or PASSAGE_TOKENS)
    return tuple(
        Passage(f"{kind} {number}", kind, tuple(_tokens(facts, encode, source, length)))
        for kind, sources in PASSAGES.items()
        for number, source in enumerate(sources[:1] if few else sources, 1)
    )


def _short_limit(facts: ModelFacts) -> int | None:
    """Return the most tokens that a sequence can have without changing how its first ones are treated."""
    return min(filter(None, (facts.max_context, facts.original_context)), default=None)


def _tokens(facts: ModelFacts, encode: Encode, source: str, count: int) -> list[int]:
    """Return exactly `count` tokens of the text, which is repeated if it has fewer."""
    vision = facts.vision
    reserved = vision.enclosed([vision.image_token_id]) if vision else []
    ids = [token for token in encode(source) if token < facts.vocab_size and token not in reserved]
    return list(itertools.islice(itertools.cycle(ids or [0]), count))


def _boundary_probe(boundaries: Sequence[int], text: Callable[[str, int], list[int]]) -> Probe:
    """Make a probe that is prefilled up to each boundary, decoded across it, and prefilled on past it."""
    end = max(2 * at if at <= _TWICE_AROUND else at for at in boundaries) + _PAST_BOUNDARIES
    kept = {at + step for at in boundaries for step in (-2, -1, 0, 1) if at + step >= 0} | {end, end + 1}
    source = "\n".join(itertools.chain(*PASSAGES.values()))
    return Probe("boundaries", tuple(text(source, end + 2)), tuple(sorted(kept)), stops_at_all=True)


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
        return vision.enclosed([vision.image_token_id] * vision.tokens(grid))

    grids = sorted({vision.grid(*size) for size in sizes}, key=lambda grid: (vision.tokens(grid), grid))
    grids = [grid for grid in grids if vision.tokens(grid) <= MAX_IMAGE_TOKENS]
    before, after = text(prose.QUESTION, 9), text(prose.RECIPE, 3 + _STEPS_AFTER_IMAGE)
    for grid in grids:
        yield _probe(f"image {grid[0]}x{grid[1]}", before + image(grid) + after, _STEPS_AFTER_IMAGE, (grid,))
    # Where a whole prompt attends to itself, a program of static shapes takes one image and little text.
    if grids and not vision.attends_across_prompt:
        first, second = grids[0], grids[:2][-1]
        ids = before + image(first) + text(prose.ESSAY, _BETWEEN_IMAGES) + image(second) + after
        yield _probe("two images", ids, _STEPS_AFTER_IMAGE, (first, second))


def probe_pixels(probe: Probe, vision: VisionFacts) -> list[np.ndarray]:
    """Return the pixels of each of the probe's images."""
    return [seeded_pixels(grid, vision, index) for index, grid in enumerate(probe.grids)]


def seeded_pixels(grid: Grid, vision: VisionFacts, seed: int = 0) -> np.ndarray:
    """Return an image of noise. Unlike in a photo, no two of its patches are alike."""
    return np.random.RandomState([seed, *grid]).uniform(-1, 1, vision.pixel_shape(grid)).astype(np.float32)
