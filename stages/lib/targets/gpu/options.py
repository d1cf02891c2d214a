"""Declares the settings of a GPU, and the limits that its programs are built within."""

import os
from dataclasses import dataclass, field
from typing import Literal

from stages.errors import InputError
from stages.lib.ir.interface import NUM_LOGITS
from stages.lib.ir.program_spec import Shapes
from stages.lib.runtime.options import RunOptions

ALLOW_SOFTWARE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"
"""The provider's own variable. Set to 1, it stands for `hw.allow_software` where there is no config."""
LARGEST_BUFFER = 2**30
"""Every Vulkan driver must offer buffers of this many bytes, so an export suits an adapter it never saw."""
SMALLEST_BINDING = 2**27
"""Every adapter can give a shader this many bytes of a buffer at once."""
FUSED_QUERIES = 31
"""For more tokens of a row, the provider's attention takes a shader that is wrong on some adapters."""
REACH = "reach"
"""An optional input that says how many places of the caches hold tokens once the chunk is written."""
HOST_INPUTS = (NUM_LOGITS, REACH)
"""The inputs that size tensors, and so stay on the host. A decode step leaves them at their defaults."""


@dataclass
class Settings:
    """These keys are for this machine's GPU, which needs the `gpu` extra."""

    target: str = "gpu"
    """This names the kind of hardware, and each preset sets it.

    A target of your own is named by its importable module.
    """
    provider: Literal["webgpu"] = "webgpu"
    """This is ONNX Runtime's execution provider. `webgpu` runs on Vulkan and Metal."""
    allow_software: bool = False
    """True takes an adapter that the processor emulates, such as Mesa's lavapipe.

    Its timings mean nothing.
    """
    device_ids: list[int] = field(default_factory=list)
    """This chooses the adapter, by the one number that `doctor` gives it, as in `[1]`. Empty takes 0."""
    fp16_kv_cache: bool = False
    """True keeps keys and values in fp16, which halves their memory. Recurrent state stays float32."""
    state_memory: str | None = None
    """The state of kept prefixes may take at most this much memory.

    Give a size such as `2GB`. It applies at run time. Null is half of what the weights leave of the machine's
    memory, or of its container's. They lie on the adapter, and never take more than a quarter of the memory
    that the program leaves there.
    """


@dataclass(frozen=True)
class Hardware:
    """Holds the settings that are compiled into a program."""

    fp16_kv_cache: bool
    adapter: int = field(compare=False)
    """The adapter that a plan compares the program with. It changes nothing that is built."""


@dataclass(frozen=True)
class GpuRunOptions(RunOptions):
    """Says which adapters may run a program."""

    allow_software: bool = False


def allows_software(options: RunOptions) -> bool:
    """Say whether the user has agreed to an adapter that the processor emulates."""
    in_config = isinstance(options, GpuRunOptions) and options.allow_software
    return in_config or os.environ.get(ALLOW_SOFTWARE) == "1"


def adapter_number(options: RunOptions) -> int:
    """Return the place of the chosen adapter among those that `doctor` lists."""
    if len(options.device_ids) > 1:
        raise InputError(
            f"hw.device_ids is {list(options.device_ids)}, but a program runs on one GPU. Give one."
        )
    return next(iter(options.device_ids), 0)


def cache_length(shapes: Shapes) -> int:
    """Return the places in a cache. The fused attention reads a row's padding too, which needs room."""
    return shapes.ctx_len + min(shapes.prefill_seq_len, FUSED_QUERIES) * (shapes.slots > 1)
