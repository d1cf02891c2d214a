from dataclasses import dataclass


@dataclass(frozen=True)
class LoadOptions:
    layers: int | None = None
    """Keep only the first so many layers."""
    vision: bool | None = None
    """None builds the tower where the checkpoint has one, and an image processor."""
