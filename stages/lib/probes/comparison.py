"""Declares what passes between a use and the two stages that compare its programs with transformers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from stages.lib.probes.options import ReferenceOptions, ValidateOptions
from stages.lib.probes.report import ValidationReport
from stages.lib.runtime.bundle import Bundle
from stages.progress import Progress
from stages.records import Record

if TYPE_CHECKING:
    from stages.lib.probes.reference_model import ReferenceModel

Result = TypeVar("Result")


@dataclass(frozen=True)
class ReferenceRun:
    """Holds what a use is given to record transformers' outputs."""

    out: Path
    model: Path
    """The load stage's folder."""
    options: ReferenceOptions
    reference: "ReferenceModel"
    round_weights: Callable[[], None] | None
    """Gives `reference` the exported weights in place of the checkpoint's. It is None if they are equal."""
    progress: Progress

    def run(self, calls: Sequence[Callable[[], Result]], weights: str = "the original") -> list[Result]:
        """Return the results of calls that each run `reference.network` once."""
        total = len(calls) * len(self.reference.layers)
        with self.progress.task(f"Running transformers with {weights} weights", total) as advance:
            return self.reference.run(calls, advance)


@dataclass(frozen=True)
class WeightCheck(Record):
    """Says what the reference stage found when it compared the exported weights with the checkpoint's."""

    FILE = "weight_check.json"
    FORMAT = 3

    faults: tuple[str, ...]
    """A sentence for each weight that lies further from the checkpoint's than rounding explains."""
    checked: int
    """The number of stored values that were compared."""
    loaded_by_transformers: bool
    """This is false where the weights were read through the load stage's index, as the export's are."""


@dataclass(frozen=True)
class ValidationRun:
    """Holds what a use is given to compare a build's programs."""

    bundle: Bundle
    reference: Path
    """The folder that `record_reference` wrote into."""
    options: ValidateOptions
    progress: Progress


@dataclass(frozen=True)
class Findings:
    """Holds what the programs gave with float32 activations, against transformers with the same weights."""

    report: ValidationReport
    faults: Sequence[str]
    """A sentence, without its full stop, for each output that is past the tolerance."""
    peaks: Mapping[str, float]
    """The largest activation in each layer, by a phrase that names the layer."""
    advice: str = ""
    """A sentence on how to find the cause of a fault."""


class Comparison(Protocol):
    """Compares one build's programs with the reference. Validation calls these methods in their order."""

    def compare(self) -> Findings:
        """Find out whether the programs are right."""

    def judge(self, report: ValidationReport) -> ValidationReport:
        """Add what the precision costs as shipped. Raise `report.failed(...)` if the build must fail."""

    def short_probe(self) -> Record:
        """Return what `Use.check` runs on other kernels and devices. Its `FILE` is `PROBE_FILE`."""
