"""Declares what a target calculates of a program from the model's sizes. None of it is measured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

ACCEPTANCES = (50, 70, 85, 100)
"""A gain is calculated for these chances, in percent, that a guess is right if those before it are."""


@dataclass(frozen=True)
class RunWork:
    """Describes one prefill chunk or decode step, over all of a program's devices."""

    tokens: int
    flops: int
    """The floating-point operations when the context is full."""
    bytes_read: int
    """The weights and state that are read from the devices' memory when the context is full."""
    max_tokens_per_s: float | None
    """The ceiling that arithmetic and memory bandwidth set at the start of a sequence.

    It is None for a device whose rates are not known.
    """
    max_tokens_per_s_at_full_context: float | None


@dataclass(frozen=True)
class Guessing:
    """Says what speculative decoding can gain at the start of a sequence."""

    guesses: int
    check: RunWork
    """A decode step in which every row checks so many guesses."""
    cost: float
    """The time of that step, in plain steps."""
    head_cost: float
    """The time in which a draft head makes those guesses, in plain steps. Other guesses count as free."""
    gains: dict[str, float]
    """The ratio of its tokens per second to a plain step's, by acceptance, as in `70%`."""

    @classmethod
    def of(cls, plain: RunWork, check: RunWork, head: RunWork | None) -> Self | None:
        if not (plain.max_tokens_per_s and check.max_tokens_per_s):
            return None
        length = check.tokens // plain.tokens
        cost = length * plain.max_tokens_per_s / check.max_tokens_per_s
        head_rate = head.max_tokens_per_s if head else None
        head_cost = (length - 1) * plain.max_tokens_per_s / head_rate if head_rate else 0.0
        tokens = {f"{share}%": sum((share / 100) ** n for n in range(length)) for share in ACCEPTANCES}
        return cls(length - 1, check, cost, head_cost, {s: n / (cost + head_cost) for s, n in tokens.items()})

    @property
    def note(self) -> str:
        gains = ", ".join(f"{gain:.2f} at {share}" for share, gain in self.gains.items())
        guessing = f"With {self.head_cost:.2f} for the head" if self.head_cost else "If guesses cost nothing"
        return (
            f"A step that checks {self.guesses} guesses (speculation.guesses) is calculated to cost "
            f"{self.cost:.2f} plain ones. {guessing}, the gain by acceptance is {gains}."
        )


@dataclass(frozen=True)
class PartitionSizing:
    """Says what one partition of a pipeline takes of each of its devices."""

    first_layer: int
    layers: int
    devices: int
    weights_bytes: int
    state_bytes: int
    activation_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.state_bytes + self.activation_bytes


@dataclass(frozen=True)
class Sizing:
    """Says what one program takes of each of its devices, and how fast it can be at best."""

    part: str
    devices: int
    weights_bytes: int
    state_bytes: int
    activation_bytes: int
    capacity_bytes: int | None
    """What a program may fill of one device, if known. This and the three sizes above are for each device."""
    prefill: RunWork | None = None
    decode: RunWork | None = None
    guessing: Guessing | None = None
    notes: tuple[str, ...] = ()
    partitions: tuple[PartitionSizing, ...] = ()
    """A pipeline's partitions. The sizes above are then those of the one with the most weights and state."""
    card_devices: int | None = 1
    """The devices that one card has, if known."""

    @property
    def on_all_devices(self) -> tuple[int, int]:
        """The bytes of weights, and of state, on all of the program's devices together."""
        shares = self.partitions or (self,)
        weights = sum(share.weights_bytes * share.devices for share in shares)
        return weights, sum(share.state_bytes * share.devices for share in shares)

    @property
    def holds_weights_and_state(self) -> bool:
        return self.weights_bytes + self.state_bytes <= (self.capacity_bytes or math.inf)

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.state_bytes + self.activation_bytes

    @property
    def fits(self) -> bool:
        room = self.capacity_bytes or math.inf
        return all(share.total_bytes <= room for share in self.partitions or (self,))


def devices_and_cards(sizings: Sequence[Sizing]) -> tuple[int, int | None]:
    """Return how many devices a build's programs take if none shares any, and how many cards have those."""
    devices = sum(sizing.devices for sizing in sizings)
    on_a_card = sizings[0].card_devices if sizings else 1
    return devices, on_a_card and -(-devices // on_a_card)
