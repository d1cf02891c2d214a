"""Declares the choices by which one program's graph differs from the export's. It imports nothing heavy."""

from dataclasses import dataclass, field
from typing import Literal

from stages.lib.ir.context_forms import ContextForms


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
class Forms:
    """Says how the kernels are written for one program.

    The defaults give the export's own graph, which is right at any shapes. Every form reads the same weights.
    """

    chunks: tuple[int, ...] = ()
    """The values that `seq_len` takes in the program's specializations. Empty means any."""
    positions: int | None = None
    """The number of positions that a token may have. None means any."""
    rows: int | None = None
    """The rows of a decode step, and the most that any run has. None means any number."""
    experts: ExpertForm = ExpertForm()
    known_only: bool = False
    """Whether a form that the vendor's compiler is not known to take is a fault, and not only noted."""
    context: ContextForms = field(default_factory=ContextForms)

    notes: tuple[str, ...] = field(default=(), compare=False)
    """Sentences that tell the user what was chosen, and why."""
