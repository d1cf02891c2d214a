"""Lists the images of noise on which a tower is compared with transformers, and runs the program on them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stages.lib.models.facts import ModelFacts, VisionFacts, image_grids
from stages.lib.probes.arrays import ByProbe
from stages.lib.probes.inputs import MAX_IMAGE_TOKENS, seeded_pixels
from stages.lib.runtime.spans import Features, Grid
from stages.lib.uses.encode_images.program import ImageEncoder
from stages.records import decode


@dataclass(frozen=True)
class ImageProbe:
    vision: VisionFacts
    grid: Grid
    step: int
    """Only every so many tokens are compared. With 0 the image is too large to try, as the report says."""

    def compared(self, features: Features) -> np.ndarray:
        """Return the rows of all the tower's outputs as one matrix."""
        kept = (rows[..., :: self.step, :] for _, rows in sorted(features.items()))
        return np.concatenate([rows.reshape(-1, rows.shape[-1]) for rows in kept])


def probes(model: Path, image_sizes: Sequence[tuple[int, int]]) -> dict[str, Any]:
    """The first probe is stored with the program, so it keeps only a few tokens of the smallest image."""
    vision = ModelFacts.read(model).vision
    assert vision is not None
    grids = sorted(image_grids(tuple(image_sizes), vision), key=vision.tokens)
    found = {"a few tokens of an image": ImageProbe(vision, grids[0], vision.tokens(grids[0]) // 2 + 1)}
    for grid in grids:
        is_tried = grid == grids[0] or vision.tokens(grid) <= MAX_IMAGE_TOKENS
        found[f"image {grid[0]}x{grid[1]}"] = ImageProbe(vision, grid, int(is_tried))
    return {name: json.loads(json.dumps(asdict(probe))) for name, probe in found.items()}


def actual(program: ImageEncoder, stored: Mapping[str, Any]) -> ByProbe:
    found = {name: decode(ImageProbe, fields) for name, fields in stored.items()}
    return {
        name: probe.compared(program.run(seeded_pixels(probe.grid, probe.vision), probe.grid))
        for name, probe in found.items()
        if probe.step
    }
