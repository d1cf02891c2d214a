"""How a graph's weight is made from a model's parameters."""

from dataclasses import dataclass, replace
from typing import Self

from stages.lib.quantize.precision import Role
from stages.records import Record

KERNELS = "pipeline.kernels"
"""The ONNX domain of kernel ops, which export lowers."""
KERNEL_GRAPH_FILE = "graph.onnx"
HEAD_GRAPH_FILE = "draft_head.onnx"
"""The kernel graph of a draft head, in the folders of both transform and export."""


@dataclass(frozen=True)
class WeightSpec(Record):
    """A weight without its values. A kernel graph stores it as the attribute of a `Weight` node."""

    parameters: tuple[str, ...]
    """The parameters that are joined along axis 0. A name that starts with a dot is relative to its layer."""
    shape: tuple[int, ...]
    """The shape of the result. A matrix is [out, in], and a stack of experts is [experts, out, in]."""
    role: Role = "vector"
    transposed: bool = False
    """Whether the parameter has its last two axes the other way round."""
    offset: float = 0.0
    """This is added to every element, for norms that scale by 1 + w."""
    shuffle: int = 1
    """Axis 1 is cut into this many runs, which are interleaved."""

    def within(self, layer: str) -> Self:
        """Return the spec with the layer's prefix before each relative name."""
        return replace(self, parameters=tuple(layer + p if p.startswith(".") else p for p in self.parameters))


@dataclass(frozen=True)
class WeightSpecs(Record):
    """Every weight of a kernel graph, with full names, for a stage that chooses their schemes."""

    FILE = "weight_specs.json"

    weights: tuple[WeightSpec, ...]
    draft_head: tuple[WeightSpec, ...] = ()
    """The further weights that only a draft head has."""
    draft_output: WeightSpec | None = None
    """The matrix that gives that head's logits. Export may store it twice: see `copy_for_drafts`."""
