"""The options of the transform stage."""

from dataclasses import dataclass

from stages.lib.parts import Graph


@dataclass(frozen=True)
class TransformOptions:
    use: str
    graph: Graph
    """The piece of the model that is traced."""
