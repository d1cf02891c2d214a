"""What a compiled program is: all that the runtime needs to drive it."""

from dataclasses import dataclass

from stages.compile.options import Shapes
from stages.interface import Interface
from stages.records import Record


@dataclass(frozen=True)
class ProgramSpec(Record):
    """Lies in the program's folder, whose parent holds the weights."""

    FILE = "program.json"

    target: str
    part: str
    precision: str
    shapes: Shapes | None
    specializations: tuple[dict[str, int], ...]
    """Values of the graph's symbolic dims, one set per compiled variant."""
    interface: Interface
    graph: str
    """The ONNX file that the host runs, relative to the program's folder."""
