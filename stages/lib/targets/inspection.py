"""Declares what validation asks of a target beyond running a program as it is shipped."""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stages.lib.ir.interface import Port

if TYPE_CHECKING:
    from stages.lib.runtime.session import Session

FORCED, CHOSEN, PEAK = "forced", "chosen", "peak"
"""The kinds of port that an inspection adds to a layer. A port's name is `<kind>.<layer>.<number>`."""
HIDDEN_IN, HIDDEN_OUT = "hidden_in", "hidden_out"
"""The ports at which a segment begins and ends."""


def router_of(port: str) -> tuple[int, int]:
    """Return the layer that a `FORCED` or `CHOSEN` port belongs to, and the router's number within it."""
    _, layer, number = port.split(".")
    return int(layer), int(number)


@dataclass(frozen=True)
class Segment:
    """Names the part of a language model that lies between the inputs of two layers."""

    start: int | None = None
    """The layer at whose input the segment begins. None begins at the tokens."""
    stop: int | None = None
    """The layer at whose input the segment ends. None ends at the logits."""

    def __str__(self) -> str:
        return "the embedding" if self.start is None else f"layer {self.start}"


WHOLE = Segment()


def by_layer(layers: int) -> list[Segment]:
    """Return a segment for the embedding and one for each layer. The last runs on to the logits."""
    cuts = [None, *range(layers), None]
    return [Segment(start, stop) for start, stop in itertools.pairwise(cuts)]


@dataclass(frozen=True)
class Inspection:
    """Says how a program differs from the shipped one while it is validated."""

    exact: bool = False
    """Whether all activations are float32, so that only the weights are rounded."""
    steer_routers: bool = False
    """Whether each router reports its choice as `CHOSEN`, and goes on with `FORCED` unless that is -1."""
    record_peaks: bool = False
    """Whether each layer reports its largest activation as `PEAK`."""
    simulate: bool = False
    """Whether the host rounds as the device would. Only a target with narrow floats is asked for this."""
    all_logits: bool = False
    """Whether a graph that gives only each row's last logits gets the input `num_logits`, if it can."""
    segment: Segment = WHOLE


@dataclass(frozen=True)
class InspectedProgram:
    """Holds a program that has been opened for an inspection."""

    session: "Session"
    forced_ports: tuple[str, ...] = ()
    """The names of the `FORCED` inputs that the session must be fed."""
    computes_as_shipped: bool = False
    """Whether the arithmetic is that of the shipped program on the host, which saves a second run."""
    added_inputs: tuple[Port, ...] = ()
    """The inputs that the runtime must feed beyond those of the program's own interface."""
    notes: tuple[str, ...] = ()
    """Sentences for the report on what the target saw, such as nodes that its device did not run."""
