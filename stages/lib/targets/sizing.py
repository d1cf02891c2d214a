"""Declares what a target calculates of a program from the model's sizes. None of it is measured."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunWork:
    """Describes one prefill chunk or decode step, over all of a program's devices."""

    tokens: int
    flops: int
    """The floating-point operations when the context is full."""
    bytes_read: int
    """The weights and state that are read from the devices' memory when the context is full."""
    max_tokens_per_s: float
    """The ceiling that arithmetic and memory bandwidth set at the start of a sequence."""
    max_tokens_per_s_at_full_context: float


@dataclass(frozen=True)
class Sizing:
    """Says what one program takes of each of its devices, and how fast it can be at best."""

    part: str
    devices: int
    weights_bytes: int
    state_bytes: int
    activation_bytes: int
    capacity_bytes: int
    """What a program may fill of one device. This and the three sizes above are for each device."""
    prefill: RunWork | None = None
    decode: RunWork | None = None
    notes: tuple[str, ...] = ()

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.state_bytes + self.activation_bytes

    @property
    def fits(self) -> bool:
        return self.total_bytes <= self.capacity_bytes
