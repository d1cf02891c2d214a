"""Runs the vision tower, which turns an image's pixels into features for the language half."""

from typing import Protocol, runtime_checkable

import numpy as np

from stages.errors import InputError
from stages.lib.ir.interface import FEATURES
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.session import Session
from stages.lib.runtime.spans import TOKEN_AXIS, Features, Grid


@runtime_checkable
class _LimitsImages(Protocol):
    max_patches: int


def max_patches(session: Session) -> int | None:
    """Return the most patches that the session's device takes in one image, if it has such a limit."""
    return session.max_patches if isinstance(session, _LimitsImages) else None


def encode_image(session: Session, spec: ProgramSpec, pixel_values: np.ndarray, grid: Grid) -> Features:
    """Run the vision program on one image, or on one tile of it."""
    if (grids := fixed_grids(spec)) is not None and grid not in grids:
        raise InputError(f"The vision program has no variant for {grid[0]} x {grid[1]} patches.")
    if (most := max_patches(session)) and grid[0] * grid[1] > most:
        raise InputError(
            f"An image of {grid[0]} x {grid[1]} patches is more than the {most} that {session.runner} takes. "
            "Use a smaller image, and list smaller ones in image_sizes."
        )
    feeds = {"pixel_values": pixel_values, "image_grid_thw": np.zeros((1, 1, *grid), np.int64)}
    outputs = session.run({port.name: feeds[port.name] for port in spec.interface.inputs})
    return {name: np.take(outputs[name], 0, TOKEN_AXIS - 1) for name in FEATURES if name in outputs}


def fixed_grids(spec: ProgramSpec) -> list[Grid] | None:
    """Return the only sizes of image that a vision program takes, or None if its shapes are free."""
    return compiled_grids(spec) if spec.static_shapes else None


def compiled_grids(spec: ProgramSpec) -> list[Grid]:
    """Return the sizes of image that a vision program was compiled and validated for."""
    if (vision := spec.interface.vision) and vision.tile:
        return [vision.grid(*vision.tile.shape[-2:])]
    return [(symbols["grid_h"], symbols["grid_w"]) for symbols in spec.specializations]
