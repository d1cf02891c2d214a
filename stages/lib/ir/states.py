"""The kinds of state in which a layer remembers earlier tokens, and what the runtime may do with each."""

from dataclasses import dataclass
from typing import Literal

StateKind = Literal["full", "window", "recurrent"]
"""How a state relates to the tokens so far. Axis 0 of every state is the slot.

- `full` holds the keys or values of every token, each at its position on `POSITION_AXIS`. A new token leaves
  the earlier ones as they are, so a sequence is rewound by forgetting its length.
- `window` holds the keys or values of the latest tokens, and wraps around. A new token overwrites an old one.
- `recurrent` sums up all the tokens, and each of them changes all of it. Position 0 clears it.
"""

POSITION_AXIS = 2
KEYS_AND_VALUES: tuple[StateKind, ...] = ("full", "window")


@dataclass(frozen=True)
class State:
    """A state that a lowering asks for. Layer `i` gets it through the graph's input `<name>.<i>`."""

    name: str
    kind: StateKind

    @property
    def pending(self) -> "State":
        """Beside a recurrent state in a program that checks guesses, the tokens that it may yet drop."""
        return State(f"{self.name}_pending", self.kind)

    @property
    def length(self) -> "State":
        """Beside the same, the number of tokens that it sums up."""
        return State(f"{self.name}_length", self.kind)


KEYS = State("past_key", "full")
VALUES = State("past_value", "full")
CONVOLUTION = State("conv_state", "recurrent")
RECURRENT = State("recurrent_state", "recurrent")
DILATED_CONVOLUTION = State("dilated_conv_state", "recurrent")
NGRAM = State("ngram_state", "recurrent")
INDEX_KEYS = State("index_key", "full")
INDEX_GROUP = State("index_group_state", "recurrent")
STATES = (KEYS, VALUES, CONVOLUTION, RECURRENT, DILATED_CONVOLUTION, NGRAM, INDEX_KEYS, INDEX_GROUP)
