"""Declares the choices by which one program's graph differs from the export's. It imports nothing heavy."""

from dataclasses import dataclass, field
from typing import Literal

from stages.lib.parts import Part

_LENGTH_STEP = 32


@dataclass(frozen=True)
class ExpertForm:
    """Says how the routed experts are computed.

    - `gathered` fetches an expert's weights for each token that chose it.
    - `dense` runs every expert on every token.
    - `packed` sorts the tokens by expert into pieces, and fetches an expert's weights for each piece.
    """

    name: Literal["gathered", "dense", "packed"] = "packed"
    piece: int = 64
    """The rows of a piece, in the packed form."""


@dataclass(frozen=True)
class ContextForms:
    """The defaults keep every token of every layer, and attend to the whole cache at once."""

    comp_ctx_lengths: tuple[int, ...] = ()
    """The lengths of cache that a run can read, ascending to `ctx_len`. Empty means always all of it."""
    attention_block: int | None = None
    """The most positions that attention scores at once. None means no limit."""
    head_block: int | None = None
    """The most query heads that attention scores at once. None means all."""
    window_states: bool = False
    """Whether a layer whose sliding window is shorter than the context keeps only the window."""
    kv_copies: int = 1
    """How many times the state holds each head of keys and values."""
    tag: str | None = None
    """A word that ends the name of each state's input, after an underscore."""
    ctx_len: int = 0
    """The context that these forms were chosen for. The defaults suit any, and leave this 0."""
    guesses: int = 0
    """The most guesses that a decode step checks after its token. Every state can drop such a run."""

    @property
    def longest_step(self) -> int:
        """The most tokens of a row that a decode step takes."""
        return 1 + self.guesses

    @property
    def step_lengths(self) -> tuple[int, ...]:
        """The values of `seq_len` in a decode step. With several lengths of cache, QEfficient has one."""
        return (self.longest_step,) if self.comp_ctx_lengths or not self.guesses else (1, self.longest_step)

    @property
    def spare_places(self) -> int:
        """How much longer than its window a window's state is."""
        return self.longest_step if self.guesses else 0

    def blocks(self, length: int) -> int:
        """Return the number of blocks in which a state of that many positions is read."""
        return -(-length // self.attention_block) if self.attention_block else 1

    def keeps_only(self, window: int) -> bool:
        """Say whether a layer with that sliding window has a state of the window's length."""
        return self.window_states and 0 < window < self.ctx_len

    def read_lengths(self, part: Part, seq_len: int) -> tuple[int, ...]:
        """Return the lengths of cache that one program can read with a chunk of `seq_len`.

        Within a program, the compiler wants prefill and decode to share no length. So those of prefill move
        down to a multiple of 32. The longest gives up only the last position, which no token takes, so that
        it still serves every prompt.
        """
        if part.shares_state or seq_len <= self.longest_step or not self.comp_ctx_lengths:
            return self.comp_ctx_lengths
        *shorter, longest = self.comp_ctx_lengths
        moved = {(length - 1) // _LENGTH_STEP * _LENGTH_STEP for length in shorter}
        return (*sorted(moved - {0, *shorter}), longest - 1)

    def boundaries(self) -> dict[str, int]:
        """Return the positions at which a sequence enters another length or block, by their description."""
        found = {f"the comp_ctx_lengths entry of {length}": length for length in self.comp_ctx_lengths[:-1]}
        if (count := self.blocks(self.ctx_len)) > 1:
            # Every length is cut into the same number of blocks.
            size = -(-min(self.comp_ctx_lengths, default=self.ctx_len) // count)
            found[f"an attention block of {size}"] = size
        return found


@dataclass(frozen=True)
class Forms:
    """Says how the kernel ops are lowered for one program.

    The defaults give the export's own graph, which is right at any shapes. Every form reads the same weights.
    """

    chunks: tuple[int, ...] = ()
    """The values that `seq_len` takes in the program's specializations. Empty means any.

    A decode step counts as 1, whatever guesses it checks.
    """
    positions: int | None = None
    """The number of positions that a token may have. None means any."""
    rows: int | None = None
    """The rows of a decode step, and the most that any run has. None means any number."""
    longest_chunk: int | None = None
    """Where shapes are free, the length of chunk that tensors are sized for. A longer one is still right."""
    fp16_cache: bool = False
    """Whether the graph's keys and values are fp16. The dialect's `state_access` then converts them."""
    experts: ExpertForm = ExpertForm()
    vision_size: int | None = None
    """How many image tokens' features a language graph takes. None means those of the largest image."""
    known_only: bool = False
    """Whether a form that the vendor's compiler is not known to take is a fault, and not only noted."""
    context: ContextForms = field(default_factory=ContextForms)

    notes: tuple[str, ...] = field(default=(), compare=False)
    """Sentences that tell the user what was chosen, and why."""
