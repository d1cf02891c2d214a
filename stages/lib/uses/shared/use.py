"""Builds, validates and evaluates a model that gives one row for each text."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stages.lib.parts import Graph, Part
from stages.lib.uses.protocol import UseStep
from stages.lib.uses.shared.settings import (
    ATTENTION_MASK,
    HEAD_KEY,
    INPUT_IDS,
    POOLING_MASK,
    TOKEN_TYPES,
    Head,
    TextSettings,
    as_json,
)
from stages.lib.uses.stateless import StatelessUse
from stages.progress import Progress
from stages.tasks import Code

if TYPE_CHECKING:
    import numpy as np

    from stages.lib.models.checkpoints.folder import Checkpoint
    from stages.lib.probes.arrays import ByProbe
    from stages.lib.request import Request
    from stages.lib.uses.shared.program import TextProgram
    from stages.lib.uses.shared.reading import SettingsReader

_SHORTEST_VARIANT = 32
_BUILDING = {"load": ("reading", "network"), "transform": ("network",)}
"""These steps run only so much of the package, and every build's key holds the first."""


class TextUse(StatelessUse):
    name: str
    gives_scores: bool = True
    """Whether a row holds logits. If not, it is a vector."""
    reads_pairs: bool = False
    """Whether each input is a query with a document."""

    measures: tuple[str, ...] = ("top1",)
    """The figures of `agreement` that a budget may be set on."""

    @abstractmethod
    def check_head(self, head: Head) -> None:
        """Raise `UnsupportedError` if the checkpoint's rows are not what the use needs."""

    @abstractmethod
    def agreement(
        self, actual: "np.ndarray", original: "np.ndarray", queries: "np.ndarray"
    ) -> dict[str, float]:
        """Return how well rows agree with the original ones. `queries` numbers the query of each pair."""

    def code_of(self, step: UseStep) -> Code:
        if step not in _BUILDING:
            return super().code_of(step)
        modules = tuple(f"{__package__}.{name}" for name in _BUILDING[step])
        return Code(modules, dispatchers=(type(self).__module__, __name__, StatelessUse.__module__))

    def recognises(self, checkpoint: "Checkpoint", progress: Progress) -> bool:
        return _reader(checkpoint, progress).inferred_use() == self.name

    def configure(self, checkpoint: "Checkpoint", progress: Progress) -> dict[str, Any]:
        self.check_head(head := (reader := _reader(checkpoint, progress)).head(scores=self.gives_scores))
        return {HEAD_KEY: as_json(head), **(reader.padding_token() if head.labels else {})}

    def describe(self, checkpoint: "Checkpoint", progress: Progress) -> dict[str, Any]:
        reader = _reader(checkpoint, progress)
        # transformers' own classifiers know no chat template.
        may_use_template = self.reads_pairs or not self.gives_scores
        return as_json(
            reader.settings(reader.head(scores=self.gives_scores), may_use_template=may_use_template)
        )

    def model_class(self, config: Any) -> Any:
        from stages.lib.uses.shared.network import network_class

        return network_class(config)

    def parts(self, request: "Request") -> Sequence[Part]:
        output = "logits" if self.gives_scores else "output"
        graph = Graph(
            "text",
            f"{__package__}.wrapper:TextWrapper",
            inputs=(INPUT_IDS, ATTENTION_MASK),
            outputs=(output,),
            optional_ports=(TOKEN_TYPES, POOLING_MASK),
            arguments={"output": output, "takes_pairs": self.gives_scores},
            packs_texts=True,
        )
        lengths = [longest := max_length(request)]
        if request.target.static_shapes:
            doublings = (_SHORTEST_VARIANT << power for power in range(longest.bit_length()))
            lengths = [*(length for length in doublings if length < longest), longest]
        rows = request.shapes.batch_size
        return [
            Part("text", graph, variants=tuple({"batch_size": rows, "seq_len": each} for each in lengths))
        ]

    def probes(self, model: Path) -> Mapping[str, Any]:
        from stages.lib.uses.shared.probes import make_probes

        return make_probes(model, as_pairs=self.reads_pairs)

    def expected(self, network: Any, probe: Any) -> "np.ndarray":
        from stages.lib.uses.shared.reference import expected_row
        from stages.lib.uses.shared.tokenising import Tokens

        return expected_row(network, Tokens(**probe))

    def actual(self, program: "TextProgram", probes: Mapping[str, Any]) -> "ByProbe":
        from stages.lib.uses.shared.tokenising import Tokens

        fitting = {
            name: Tokens(**each) for name, each in probes.items() if len(each["ids"]) <= program.max_length
        }
        return dict(zip(fitting, program.rows(list(fitting.values())), strict=True))

    def least_size(self, expected: "ByProbe") -> float:
        """A logit may be near 0 by chance, so its error is held against the largest, or against 1."""
        return max(1.0, *(float(abs(row).max()) for row in expected.values())) if self.gives_scores else 0.0

    def figures(self, actual: "ByProbe", original: "ByProbe") -> dict[str, float]:
        import numpy as np

        ours, theirs = (np.stack([outputs[name] for name in actual]) for outputs in (actual, original))
        return self.agreement(ours, theirs, queries=np.zeros(len(actual), int))


def max_length(request: "Request") -> int:
    """Return the most tokens of a text. The checkpoint's own limit counts unless `ctx_len` is given."""
    own, ctx_len = TextSettings.of(request.facts).max_length, request.shapes.ctx_len
    return min(own, ctx_len) if own and "ctx_len" in request.defaulted else ctx_len


def _reader(checkpoint: "Checkpoint", progress: Progress) -> "SettingsReader":
    from stages.lib.uses.shared.reading import SettingsReader

    return SettingsReader(checkpoint, progress)
