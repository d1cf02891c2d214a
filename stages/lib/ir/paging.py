"""Names the inputs of a paged graph, which takes the tokens of several sequences in one run with no padding.

Such a graph keeps no state. Its caller owns a few *pools* of memory, and says in each run which entries of
them belong to which sequence. The operators update those entries in place.
"""

from dataclasses import dataclass
from typing import NamedTuple

from stages.lib.ir.states import StateKind

PAGE_TOKENS = 32
"""The number of positions whose keys and values make up one page."""
ENTRY_ALIGNMENT = 4096
"""An entry's bytes are a multiple of this, so that a free one can be given back to the system."""

SPANS = "spans"
"""An input with a `SpanRow` for each span of the run, in the order of their tokens."""
LOGIT_TOKENS = "logit_tokens"
"""An input with the indices of the run's tokens whose logits are wanted. It may be empty."""
SLOTS = "slots"
"""A feed with each span's slot. No graph reads it, but validation needs it to tell the probes apart."""
PAGES, PAGE_TABLE = "pages", "page_table"
"""The layers with window w share the pool `pages.<w>` and the input `page_table.<w>`. No window is 0."""
STATES, PENDING = "states", "pending"
"""The pools of recurrent states and of their tentative tokens. A sequence has one index in both."""


class SpanRow(NamedTuple):
    """Describes consecutive tokens of one sequence."""

    first: int
    """The index of the first token among those of the run."""
    count: int  # type: ignore[assignment]
    position: int
    """The length of the sequence before the span. At 0, the recurrent state is cleared."""
    state: int = 0
    """The sequence's entry in `STATES` and `PENDING`."""
    replayed: int = 0
    """How many of the previous span's tentative tokens stay. They are folded into the state first."""
    tentative: int = 0
    """How many of the last tokens are kept in `PENDING`, and not yet folded into the state."""


@dataclass(frozen=True)
class Pool:
    """Describes an input [entries, width]. An entry holds one page, or one recurrent state, of all layers."""

    name: str
    dtype: str
    width: int

    @property
    def window(self) -> int:
        """The number of latest positions that a token reads, or 0 where there is no such limit."""
        return int(self.name.partition(".")[2] or 0)

    @property
    def kind(self) -> StateKind:
        return "recurrent" if self.name in (STATES, PENDING) else "window" if self.window else "full"

    @property
    def table(self) -> str:
        """The name of the input [spans, pages] that lists each span's pages in a pool of pages."""
        return f"{PAGE_TABLE}.{self.window}"

    @property
    def entry_bytes(self) -> int:
        return self.width * (2 if self.dtype == "float16" else 4)


def is_pool(name: str) -> bool:
    return name.partition(".")[0] in (PAGES, STATES, PENDING)
