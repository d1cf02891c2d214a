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
    """Whether the build passed."""
    summary: str
    """The line that the terminal shows."""
    runner: str
    """What ran the program as it is shipped."""
    layerwise: bool
    """Whether one layer was validated at a time."""
    max_error: float | None
    """The largest difference from transformers' outputs, as a share of their largest value."""
    covered: tuple[str, ...] = ()
    """The cases that the probes tried."""
    not_covered: tuple[str, ...] = ()
    """The cases that the program allows, and that the probes did not try."""
    notes: tuple[str, ...] = ()
    """Sentences on the model, and on what the target saw."""
    max_kl: float | None = None
    """The budget for `kl`."""
    tolerance: float = TOLERANCE
    """The most that `max_error` may be."""
    noise: float | None = None
    """The rounding noise of transformers itself, from which the tolerance follows. It is measured only
    where it can decide the verdict."""
    weights_checked: int = 0
    """The number of stored values that were compared with the checkpoint."""
    warnings: tuple[str, ...] = ()
    """Sentences on what did not fail the build, such as a cost past the default budget."""
    kl: float | None = None
    """What the precision cost: the KL divergence from the original weights, in nats per token."""
    kl_error: float | None = None
    """The standard error of `kl`."""
    kl_by_kind: dict[str, float | None] = field(default_factory=dict)
    """The KL on each kind of text."""
    top1: float | None = None
    """The share of tokens at which the program and the original have the same likeliest token."""
    top1_error: float | None = None
    """The standard error of `top1`."""
    kl_tokens: int = 0
    """The number of tokens on which those were measured."""
    kl_after_images: float | None = None
    """The KL on tokens that follow images. It is held to the same budget."""
    kl_is_estimate: bool = False
    """Whether the device's arithmetic was only simulated on the host."""
    experts: dict[str, int] = field(default_factory=dict)
    """`reached` and `total` over all layers, and the `near_ties` that were excused."""
    peak_activation: float | None = None
    """The largest activation of any layer, if the device computes in a narrower type than float32."""
    loss: float | None = None
    """The original model's own loss on real text, in nats per token."""
    loss_by_kind: dict[str, float | None] = field(default_factory=dict)
    """That loss on each kind of text."""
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
    """Why it failed: a wrong `program`, a model no better than `chance`, a `drift` that the rounding of the
    weights does not explain, or a missed `budget`."""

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
