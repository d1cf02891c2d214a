"""The inputs and outputs of an exported graph, readable without onnx.

On every target, a graph with state keeps these conventions:

- A chunk is padded on the right with position -1, and padding changes no state that a real token reads. A row
  that is idle is all padding, and may have -1 as its token and its `batch_index`.
- A token's position is its place in the cache. The last place takes the writes of padding, so a row holds at
  most `ctx_len` - 1 tokens.
- Position 0 clears a row's recurrent state.
- A row's logits come from its own last real token.
"""

from dataclasses import dataclass
from typing import Any

from stages.lib.ir.states import KEYS_AND_VALUES, StateKind
from stages.lib.models.facts import VisionFacts
from stages.records import Record

GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "model.onnx.data"
WEIGHTS_FILES = f"{WEIGHTS_FILE}*"
"""This pattern matches the first file of weights, and those that a large model has after it."""
RETAINED = "_RetainedState"
"""The output `<name>_RetainedState` is the value of the input `<name>` in the next run."""
FEATURES = ("vision_embeds", "deepstack_features")
"""The outputs of a vision tower, which the language half takes under the same names."""
FINAL_HIDDEN, HEAD_HIDDEN = "final_hidden_states", "previous_hidden_states"
"""The output with every token's hidden state after the final norm, and the draft head's input for it."""
NUM_LOGITS = "num_logits"
"""An optional input, with the default 1, that asks for the logits of each row's last so many tokens."""
LOGITS_TO_KEEP = "num_logits_to_keep"
"""The same for fixed shapes: an input [n, 1] whose length n, a symbol of the same name, is that number."""
COMP_CTX_LENGTHS = "comp_ctx_lengths"
"""An input whose length, a symbol of the same name, says how much of the cache a run reads."""
SEQUENCE_LENGTHS = "sequence_lengths"
"""An input [batch, 1] with the length of each row's whole sequence, by which LongRoPE chooses its factors."""
TOKEN_PLACES = "token_places"
"""An input [1, tokens] of a graph whose texts lie end to end. It has each token's place in its own text."""
LORA_IDS = "lora_ids"
"""An input [batch, 1] with each row's adapter, or in a paged graph [1, tokens]. The base model is 0."""
LOOKAHEAD = "lookahead"
"""An input [batch, seq] with the number of later tokens in its chunk that each token also attends to."""
PADDING = -1
"""The position of a token that only fills up a chunk."""

_FORMAT_1_STATES: dict[str, StateKind] = {
    "past_key": "full",
    "past_value": "full",
    "conv_state": "recurrent",
    "recurrent_state": "recurrent",
}


def weights_file(number: int) -> str:
    """Return the name of an export's file of weights. They are numbered from 0."""
    return f"{WEIGHTS_FILE}.{number}" if number else WEIGHTS_FILE


@dataclass(frozen=True)
class Port:
    """One input or output of a graph."""

    name: str
    dtype: str
    """The element type, by its NumPy name."""
    shape: tuple[int | str, ...]
    state: StateKind | None = None
    """The kind of state that an input carries. It is None for any other input, and for every output."""

    @property
    def holds_keys_or_values(self) -> bool:
        return self.state in KEYS_AND_VALUES

    def sized(self, symbols: dict[str, int]) -> tuple[int, ...]:
        """Return the shape, with each symbolic dimension replaced by its value."""
        return tuple(symbols[dim] if isinstance(dim, str) else dim for dim in self.shape)


@dataclass(frozen=True)
class Interface(Record):
    """What an export records about its graph, for the compiler and the runtime."""

    FILE = "interface.json"
    FORMAT = 3

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    vision: VisionFacts | None
    """This is set on a vision tower, and on a language half that takes a tower's outputs."""
    weights: int
    """The number of elements in the weights file."""
    matmul_weights: int
    """The number of those elements that belong to the constant operand of a MatMul."""
    original_context: int | None = None
    """With LongRoPE, a sequence of more tokens than this has all of them rotated by the long factors."""
    draft_head: "Interface | None" = None
    """The ports of the draft head whose weights lie in the same file. It has no counts of its own."""

    @classmethod
    def upgrade(cls, fields: dict[str, Any], format: int) -> dict[str, Any]:
        """Give each state its kind. In format 1, only the name of an input told it."""
        if format > 1:
            return fields
        inputs = [
            port | {"state": _FORMAT_1_STATES.get(port["name"].partition(".")[0])}
            for port in fields["inputs"]
        ]
        return fields | {"inputs": inputs}

    @property
    def names(self) -> set[str]:
        return {port.name for port in (*self.inputs, *self.outputs)}

    @property
    def states(self) -> tuple[Port, ...]:
        """The inputs that carry a layer's memory of earlier tokens."""
        return tuple(port for port in self.inputs if port.state)
