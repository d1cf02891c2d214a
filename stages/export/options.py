from dataclasses import dataclass

from stages.lib.models.facts import VisionFacts
from stages.lib.quantize.precision import Precision


@dataclass(frozen=True)
class ExportOptions:
    target: str
    precision: Precision
    slots: bool = False
    """Whether rows name their state slot through `batch_index`: continuous batching with static shapes."""
    vision: VisionFacts | None = None
    """Set for a tower, and for a language half that takes its outputs."""
