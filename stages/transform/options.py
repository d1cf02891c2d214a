"""The options of the transform stage."""

from dataclasses import dataclass

from stages.lib.models.facts import Tile


@dataclass(frozen=True)
class TransformOptions:
    """These say which part of a model is traced."""

    part: str
    """This is `lang` for the language half, or `vision` for the tower."""
    vision: bool
    """Whether the language half takes the tower's outputs."""
    tile: Tile | None = None
    """The one size of image that the tower takes, if it has one."""
