"""Settings under `hw` for the CPU."""

from dataclasses import dataclass

from stages.targets import Target

TARGET = Target(precisions=("fp32", "int8", "int4"), static_shapes=False)


@dataclass(frozen=True)
class Hardware:
    """A CPU program runs on any processor, so nothing about one is compiled in."""
