"""What the two steps of calibration are told about a build."""

from dataclasses import dataclass

from stages.lib.quantize.precision import Precision


@dataclass(frozen=True)
class SurveyOptions:
    tokens: int
    """How many tokens are sampled, or the most that are taken from a file."""


@dataclass(frozen=True)
class CalibrateOptions:
    target: str
    precision: Precision
    graph: str
    """The name of the graph that is calibrated. Any other keeps its floats."""
    max_bytes: int | None = None
    """The most that the exports' weight files may take together. None is what the precision alone takes."""
