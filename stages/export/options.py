"""What the export stage is told about a build."""

from dataclasses import dataclass

from stages.lib.models.facts import VisionFacts
from stages.lib.quantize.precision import Precision


@dataclass(frozen=True)
class ExportOptions:
    target: str
    precision: Precision
    slots: bool = False
    """Whether rows name their slot through `batch_index`, as continuous batching at static shapes needs."""
    vision: VisionFacts | None = None
    """This is set for a tower, and for a language half that takes its outputs."""
    original_context: int | None = None
    """See `ModelFacts.original_context`."""
