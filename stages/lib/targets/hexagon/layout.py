"""Declares how a program is divided into the graphs that are compiled, and those into binaries."""

from dataclasses import dataclass, field

from stages.records import Record

PIECES_FOLDER = "pieces"
"""This folder of a prepared program holds all that the compiler reads, apart from the weights."""
HOST_FOLDER = "host"
"""This folder among the binaries holds those that the emulator runs in place of the shared ones."""
WITH_HOST_BINARIES = "--host-binaries"
"""This argument of the compiler's call asks for that folder."""


@dataclass(frozen=True)
class Variant:
    """Names the pieces that run a program at one set of shapes. A piece is the ONNX file of that name."""

    symbols: dict[str, int]
    pieces: tuple[str, ...]
    """They run in this order, and each takes what it needs of the earlier ones' outputs by name."""
    all_logits: str | None = None
    """A further piece that gives the logits of every token of the chunk, for whoever asks for them."""


@dataclass(frozen=True)
class Layout(Record):
    """Lists a program's pieces."""

    FILE = "pieces.json"
    FORMAT = 3

    variants: tuple[Variant, ...]
    binaries: tuple[tuple[str, ...], ...]
    """The pieces in each binary. They have the same layers, and share one copy of their weights."""
    provider_options: dict[str, str] = field(default_factory=dict)
    """Once it is compiled, the options that the provider needs to open it."""
