"""An adapter is WebGPU's word for a GPU with its driver."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["discrete", "integrated", "virtual", "software"]
"""The kinds of adapter, in the order in which the provider prefers them."""


@dataclass(frozen=True)
class Adapter:
    """Describes one adapter."""

    name: str
    kind: Kind
    driver: str
    memory_bytes: int
    has_fp16: bool
    binding_bytes: int = 2**27
    """The most of a buffer that a shader can be given at once. Every adapter offers the default."""

    def __str__(self) -> str:
        label = ", a software adapter whose timings say nothing about a GPU"
        return self.name + label * (self.kind == "software")
