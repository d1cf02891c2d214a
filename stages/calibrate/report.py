"""Declares the report of what calibration did."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Self

from stages.calibrate.findings import WeightFinding, WeightFindings
from stages.lib.quantize.blocks import Blocks
from stages.lib.quantize.schemes import Scheme
from stages.records import Record


@dataclass(frozen=True)
class CalibrationReport(Record):
    FILE = "report.json"

    summary: str
    """The line that the terminal shows."""
    tokens: int
    """How much text was read."""
    sampled: bool
    """Whether the model wrote the text itself."""
    experts: int
    """The experts of all layers that are quantised."""
    experts_fallen_back: int
    """Those of them that saw too few tokens, and are rounded to nearest."""
    schemes: dict[str, str]
    """The scheme of each parameter that was calibrated."""

    @classmethod
    def of(cls, findings: WeightFindings, schemes: Mapping[WeightFinding, Scheme]) -> Self:
        weights: Counter[str] = Counter()
        fell_back: dict[tuple[str, int], bool] = {}
        names: dict[str, str] = {}
        for finding, scheme in schemes.items():
            spec, is_quantised = finding.spec, isinstance(scheme, Blocks)
            weights[f"{scheme.bits} bits" if isinstance(scheme, Blocks) else "float32"] += prod(spec.shape)
            names |= dict.fromkeys(spec.parameters, str(scheme) if is_quantised else "float32")
            for index, offset in enumerate(
                finding.feedback if is_quantised and spec.role == "experts" else ()
            ):
                expert = spec.parameters[0].rpartition(".")[0], index
                fell_back[expert] = fell_back.get(expert, False) or offset is None
        text = "that the model sampled" if findings.sampled else "of the file"
        shares = ", ".join(
            f"{count / weights.total():.1%} in {kind}" for kind, count in sorted(weights.items())
        )
        summary = f"{findings.tokens} tokens {text}; weights are {shares or 'left as they were'}"
        count = sum(fell_back.values())
        if fell_back:
            summary += f"; {count} of {len(fell_back)} experts saw too few tokens and are rounded to nearest"
        return cls(summary, findings.tokens, findings.sampled, len(fell_back), count, names)
