"""How a graph's weight is made from a model's parameters."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Self

from stages.records import Record

KERNELS = "pipeline.kernels"
"""The ONNX domain of kernel ops, which export lowers."""
KERNEL_GRAPH_FILE = "graph.onnx"


@dataclass(frozen=True)
class WeightSpec:
    parameters: tuple[str, ...]
    """Joined along axis 0. A name that starts with a dot is relative to its layer."""
    shape: tuple[int, ...]
    """Of the result. A matrix is [out, in], and a stack of experts [experts, out, in]."""
    role: str = "vector"
    """Decides the storage at each precision: see `stages.lib.quantize.formats`."""
    transposed: bool = False
    """The parameter has its last two axes the other way round."""
    offset: float = 0.0
    """Added to every element, for norms that scale by 1 + w."""
    shuffle: int = 1
    """Axis 1 is cut into this many runs, which are interleaved."""

    def within(self, layer: str) -> Self:
        return replace(self, parameters=tuple(layer + p if p.startswith(".") else p for p in self.parameters))

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**{**fields, "parameters": tuple(fields["parameters"]), "shape": tuple(fields["shape"])})


@dataclass(frozen=True)
class WeightSpecs(Record):
    """Every weight of a graph, with full names."""

    FILE = "recipes.json"

    weights: tuple[WeightSpec, ...]
