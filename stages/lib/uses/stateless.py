"""A use that gives one array for each input needs only to list its probes, and to say how they are run."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stages.lib.runtime.options import RunOptions
from stages.lib.uses.protocol import Use

if TYPE_CHECKING:
    import numpy as np

    from stages.lib.probes.arrays import ByProbe
    from stages.lib.probes.comparison import Comparison, ReferenceRun, ValidationRun


class StatelessUse(Use):
    """Records, compares and checks a use's outputs by their relative error."""

    drift_limit: float = 0.1
    """How far rounded activations may take an output from transformers' with the same weights."""

    @abstractmethod
    def probes(self, model: Path) -> Mapping[str, Any]:
        """Return the inputs by name, as JSON can hold them. `model` has the facts and the tokenizer."""

    @abstractmethod
    def expected(self, network: Any, probe: Any) -> "np.ndarray":
        """Return what transformers' model gives for one probe, alone and without padding."""

    @abstractmethod
    def actual(self, program: Any, probes: Mapping[str, Any]) -> "ByProbe":
        """Return what the object from `open` gives for each of the probes that fit its shapes."""

    def least_size(self, expected: "ByProbe") -> float:
        """Return the size that an error is held against, where the output's own largest value is less."""
        return 0.0

    def figures(self, actual: "ByProbe", original: "ByProbe") -> dict[str, float]:
        """Return what the precision costs in the use's own terms, against the checkpoint's weights."""
        return {}

    def record_reference(self, run: "ReferenceRun") -> None:
        from stages.lib.uses.stateless_comparison import record_reference

        record_reference(self, run, self.probes(run.model))

    def comparison(self, run: "ValidationRun") -> "Comparison":
        from stages.lib.uses.stateless_comparison import OutputComparison

        return OutputComparison(self, run)

    def check(self, program: Any, short_probe: Path, options: RunOptions) -> str:
        from stages.lib.uses.stateless_comparison import OutputProbe

        return OutputProbe.read_file(short_probe).fault(self, program)
