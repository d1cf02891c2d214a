from dataclasses import dataclass


@dataclass(frozen=True)
class ExportOptions:
    target: str
    precision: str
    """A `Precision.exported_as`, or for the tower a `Precision.vision`."""
    slots: bool = False
    """Whether rows name their state slot through `batch_index`: continuous batching with static shapes."""
