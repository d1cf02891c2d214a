"""What the survey found. It does not depend on the precision or the size, so a sweep of those shares it."""

from dataclasses import dataclass

from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.quantize.blocks import Blocks
from stages.records import Record

FEEDBACK_DATA = "feedback.data"


@dataclass(frozen=True)
class WeightFinding:
    """What is known of one weight."""

    spec: WeightSpec
    losses: tuple[tuple[Blocks, float], ...]
    """The KL, in nats per token, that each scheme is expected to add."""
    feedback: tuple[int | None, ...]
    """The offset of the matrix's `Feedback`, or of each expert's. None means that it saw too few tokens."""


@dataclass(frozen=True)
class WeightFindings(Record):
    FILE = "findings.json"

    tokens: int
    sampled: bool
    """Whether the model wrote the text itself."""
    weights: tuple[WeightFinding, ...]
