"""Runs transformers' own tower on a probe."""

from typing import Any

import numpy as np
import torch

from stages.lib.models.tower_inputs import Prompt, tower_inputs
from stages.lib.models.towers import image_features
from stages.lib.probes.inputs import seeded_pixels
from stages.lib.uses.encode_images.probes import ImageProbe
from stages.records import decode


def expected(network: Any, fields: Any) -> np.ndarray:
    if not (probe := decode(ImageProbe, fields)).step:
        return np.empty(0, np.float32)
    pixels = torch.from_numpy(seeded_pixels(probe.grid, probe.vision))
    inputs = tower_inputs(probe.vision, Prompt((), 0, [pixels], [probe.grid]))
    result = network.base_model.get_image_features(**inputs, return_dict=True)
    return probe.compared({name: rows.numpy() for name, rows in image_features(result).items()})
