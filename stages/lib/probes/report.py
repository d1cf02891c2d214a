"""Declares the report of what validation found."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from stages.errors import ValidationError
from stages.lib.probes.statistics import TOLERANCE
from stages.records import Record

Failure = Literal["program", "chance", "drift", "budget"]
"""What fails a build. The program is wrong, or the model predicts no better than chance, or the program's
arithmetic takes it too far from its own weights, or it is right but costs more than the user's budget."""


@dataclass(frozen=True)
class ValidationReport(Record):
    """Holds the verdict and its figures. A figure is None where it was not measured, or is not finite."""

    FILE = "report.json"

    ok: bool
    summary: str
    runner: str
    layerwise: bool
    max_error: float | None
    covered: tuple[str, ...] = ()
    not_covered: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    max_kl: float | None = None
    tolerance: float = TOLERANCE
    noise: float | None = None
    """The rounding noise of transformers itself, from which the tolerance follows."""
    weights_checked: int = 0
    warnings: tuple[str, ...] = ()
    kl: float | None = None
    kl_error: float | None = None
    """The standard error of `kl`."""
    kl_by_kind: dict[str, float | None] = field(default_factory=dict)
    top1: float | None = None
    top1_error: float | None = None
    kl_tokens: int = 0
    kl_after_images: float | None = None
    kl_is_estimate: bool = False
    experts: dict[str, int] = field(default_factory=dict)
    """`reached` and `total` over all layers, and the `near_ties` that were excused."""
    peak_activation: float | None = None
    loss: float | None = None
    """The original model's own loss on real text, in nats per token."""
    loss_by_kind: dict[str, float | None] = field(default_factory=dict)
    chance_loss: float | None = None
    """The loss of a model that finds every token equally likely."""
    loss_exemption: str | None = None
    """Why the model need not do better than chance, if it need not."""
    figures: dict[str, float | None] = field(default_factory=dict)
    """What the precision costs in the use's own terms, where that is not KL."""
    adapter_error: float | None = None
    """What `max_error` is over the probes of `model.adapters`."""
    same_bits_with_guesses: bool = False
    """Whether speculative decoding was shown to change no logit."""
    failure: Failure | None = None

    def having_tried(self, cases: Mapping[str, bool]) -> Self:
        """Return the report with further cases, each described and marked as tried or not."""
        covered = (*self.covered, *(what for what, tried in cases.items() if tried))
        missed = (*self.not_covered, *(what for what, tried in cases.items() if not tried))
        return replace(self, covered=covered, not_covered=missed)

    def failed(self, message: str, failure: Failure = "program") -> ValidationError:
        """Return the error that fails the build, which carries this report."""
        return ValidationError(message, replace(self, ok=False, summary=message, failure=failure).as_json())

    def as_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = json.loads(self.encode())
        return fields


def finite(number: float | None) -> float | None:
    return number if number is not None and math.isfinite(number) else None
