from dataclasses import dataclass

from stages.lib.models.facts import VisionFacts


@dataclass(frozen=True)
class ExportOptions:
    target: str
    precision: str
    """A `Precision.exported_as`, or for the tower a `Precision.vision`."""
    slots: bool = False
    """Whether rows name their state slot through `batch_index`: continuous batching with static shapes."""
    vision: VisionFacts | None = None
    """Set for a tower, and for a language half that takes its outputs."""
