from dataclasses import dataclass


@dataclass(frozen=True)
class TransformOptions:
    part: str
    """`lang` or `vision`."""
    vision: bool
    """Whether the language half takes the tower's outputs."""
