"""Declares the records that say how a model is divided into programs.

A use lists them. Stages and targets read their fields, and never decide anything by their names.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

Speculation = Literal["auto", "off", "lookup", "mtp", "draft"]
"""The ways of guessing tokens ahead, which docs/reference/speculation.md describes."""

MOST_TENTATIVE = 8
"""The most tokens that a recurrent state can take tentatively, and so drop again."""


@dataclass(frozen=True)
class Graph:
    """Describes a piece of a model that is traced once and exported once, with its own file of weights."""

    name: str
    """Its name, such as `lang`."""
    wrapper: str
    """`module:Class` of the `Wrapper` that is traced. The class's name ends that of the export's folder."""
    inputs: tuple[str, ...]
    """The names of the inputs that it always has, apart from state."""
    outputs: tuple[str, ...]
    """The same for its outputs. The first is its result."""
    optional_ports: tuple[str, ...] = ()
    """The names of the ports that only some models or targets give it."""
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)
    """The wrapper's keywords, which must be such as JSON can hold."""
    keeps_state: bool = False
    """Whether it takes a sequence one chunk at a time, so that its layers remember the earlier tokens."""
    packs_texts: bool = False
    """Whether it takes whole texts whose tokens meet only in kernel ops, so that none needs padding."""
    is_tower: bool = False
    """Whether it is the model's vision tower, which takes one image of one of `image_sizes`."""
    is_quantised: bool = True
    """Whether it follows `precision` below 16 bits. If not, it keeps the target's own floats."""
    pack_folder: str | None = None
    """Its folder in a pack, if that is not named like the graph."""
    draft_head: "Graph | None" = None
    """A second graph that guesses tokens ahead. It is exported with this one, so the two share weights."""

    @property
    def wrapper_name(self) -> str:
        return self.wrapper.rpartition(":")[2]


@dataclass(frozen=True)
class Part:
    """Describes one program, which is a graph compiled for some shapes. Several parts may share a graph."""

    name: str
    """Its name, such as `decode`. Code decides by the other fields, and never by this one."""
    graph: Graph
    """The graph that is compiled."""
    prefills: bool = False
    """Whether a graph with state is compiled for a chunk of `prefill_seq_len` tokens."""
    decodes: bool = False
    """Whether a graph with state is compiled for one token of every slot."""
    variants: tuple[dict[str, int], ...] = field(default=(), hash=False)
    """For a graph that has no state and is no tower, each set of values that its symbolic dimensions take."""
    speculation: Speculation = "auto"
    """How a part that decodes guesses tokens ahead, unless whoever opens the program chooses otherwise."""
    guesses: int = 0
    """How many guesses a decode step is built to check. With 0, the graph has no forms for them."""
    is_draft_head: bool = False
    """Whether it runs its graph's draft head, on a target where that is a program of its own."""

    @property
    def holds_sequences(self) -> bool:
        """Whether it keeps the state of the model's own sequences."""
        return self.graph.keeps_state and not self.is_draft_head

    @property
    def shares_state(self) -> bool:
        """Whether it only prefills or only decodes, so that its state passes to or from another program."""
        return self.prefills != self.decodes

    @property
    def full_name(self) -> str:
        """Its name in a build's result. That begins with its graph's name, as in `lang_decode`."""
        return self.name if self.name == self.graph.name else f"{self.graph.name}_{self.name}"
