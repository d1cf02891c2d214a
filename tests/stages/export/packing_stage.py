"""A user's stage that gives the layers of a model different schemes, and packs some weights itself."""

import re

import numpy as np

from stages.lib.ir.weight_source import OVERRIDES_DATA, WeightOverrides, WeightSource
from stages.lib.ir.weight_spec import WeightSpecs
from stages.lib.models.checkpoints.parameters import Parameters
from stages.lib.models.checkpoints.pieces import Packed
from stages.lib.models.checkpoints.stored import Stored
from stages.lib.quantize.blocks import Blocks
from stages.tasks import Task

PACKED = Blocks(4, 32, zero_points=True)
BY_LAYER = {"1": Blocks(8, 32, zero_points=True), "2": Blocks(4, 16, zero_points=True)}


def tasks(request):
    return [Task({}, "lang")]


def run(out, options, progress, *, graph, model, checkpoint):
    source, overrides = WeightSource(Parameters(model, checkpoint, progress)), WeightOverrides()
    with (out / OVERRIDES_DATA).open("wb") as file:

        def store(array):
            piece = Stored(OVERRIDES_DATA, file.tell(), "U8" if array.itemsize == 1 else "F32", array.shape)
            file.write(array.tobytes())
            return piece

        for spec in WeightSpecs.read(graph).weights:
            for name in spec.parameters if spec.role in ("matrix", "experts", "embedding") else ():
                layer = re.search(r"\.(\d+)\.|$", name)[1]
                if layer in BY_LAYER:
                    overrides.schemes[name] = BY_LAYER[layer]
                elif layer != "3":
                    values = source.parameters.read(name)
                    values = values.swapaxes(-1, -2) if spec.transposed else values
                    # Like calibration, this moves weights further than rounding to nearest would.
                    moved = values * np.float32(1.2 if layer else 1)
                    overrides.packed[name] = Packed(PACKED, *map(store, PACKED.encode(moved)))
    overrides.write(out)
