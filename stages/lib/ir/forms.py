"""Declares the choices by which one program's graph differs from the export's. It imports nothing heavy."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Forms:
    """Says how the kernels are written for one program.

    The defaults give the export's own graph, which is right at any shapes. Every form reads the same weights.
    """

    chunks: tuple[int, ...] = ()
    """The values that `seq_len` takes in the program's specializations. Empty means any."""

    notes: tuple[str, ...] = field(default=(), compare=False)
    """Sentences that tell the user what was chosen, and why."""
