"""Declares the settings of a GPU, and the limits that its programs are built within."""

import os
from dataclasses import dataclass
from typing import Literal

from stages.lib.ir.program_spec import Shapes
from stages.lib.runtime.options import RunOptions

ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
"""The provider's own variable. Set to 1, it stands for `hw.allow_software` where there is no config."""
LARGEST_BUFFER = 2**30
"""Every Vulkan driver must offer buffers of this many bytes, so an export suits an adapter it never saw."""
LONGEST_CHUNK = 31
"""For more queries, the provider's attention takes a shader that is wrong on some adapters (docs/gpu.md)."""


@dataclass
class Settings:
    """Declares the config's `hw` section."""

    target: str = "gpu"
    provider: Literal["webgpu"] = "webgpu"
    allow_software: bool = False
    state_memory: str | None = None


@dataclass(frozen=True)
class GpuRunOptions(RunOptions):
    """Says which adapters may run a program."""

    allow_software: bool = False


def allows_software(options: RunOptions) -> bool:
    """Say whether the user has agreed to an adapter that the processor emulates."""
    in_config = isinstance(options, GpuRunOptions) and options.allow_software
    return in_config or os.environ.get(ALLOW_SOFTWARE) == "1"


def most_padding(shapes: Shapes, guesses: int) -> int:
    """Return the most padding that a row gets after its tokens, where a run has several rows of several."""
    prefills_together = shapes.full_batch_size is None and shapes.batch_size > 1
    return shapes.prefill_seq_len if prefills_together else guesses * (shapes.slots > 1)


def cache_length(shapes: Shapes, guesses: int) -> int:
    """Return the places in a cache. Attention writes a chunk's padding too, which needs room at the end."""
    return shapes.ctx_len + most_padding(shapes, guesses)
