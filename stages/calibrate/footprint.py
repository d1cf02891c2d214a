"""Calculates what a model's weights would take, from their shapes. No weight is read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stages.calibrate.candidates import can_be_quantised, candidates
from stages.calibrate.schemes import offered_blocks, padded_size, stored, taken_together
from stages.lib.ir.scheme_choice import SchemeChooser
from stages.lib.ir.weight_source import WeightSource
from stages.lib.ir.weight_spec import WeightSpec, WeightSpecs
from stages.lib.parts import Graph
from stages.lib.quantize.schemes import Scheme
from stages.lib.request import Request


@dataclass(frozen=True)
class Footprint:
    """Holds the weights of each of a model's graphs, which are the same at every precision."""

    graphs: Mapping[Graph, WeightSpecs]
    source: WeightSource

    def plain(self, request: Request) -> int:
        """Return the bytes that export writes without calibration, less the padding between tensors."""
        return sum(
            math.prod(shape) * dtype.itemsize
            for graph, specs in self.graphs.items()
            for chooser in [self._chooser(request, graph)]
            for group in taken_together((*specs.weights, *specs.draft_head))
            for whole, scheme in stored(group, chooser.choose(group), specs.draft_output)
            for dtype, shape in scheme.layout(whole).values()
        )

    def least(self, request: Request) -> int:
        """Return the least `quantize.max_size` that calibration takes."""
        total = 0
        for graph, specs in self.graphs.items():
            chooser = self._chooser(request, graph)
            for group in taken_together(specs.weights):
                schemes = _schemes(group, chooser) if graph.is_quantised else [chooser.floats]
                total += min(padded_size(group, scheme, specs.draft_output) for scheme in schemes)
            total += sum(padded_size([spec], chooser.choose([spec])) for spec in specs.draft_head)
        return total

    def _chooser(self, request: Request, graph: Graph) -> SchemeChooser:
        dialect, precision = request.target.dialect(), request.precision_of(graph).exported_as
        return SchemeChooser(precision, self.source, dialect.holds, dialect.floats)


def _schemes(group: Sequence[WeightSpec], plain: SchemeChooser) -> list[Scheme]:
    """Return the schemes among which calibration would choose."""
    scheme = plain.choose(group)
    if not all(map(can_be_quantised, group)) or plain.source.packed_as(group[0]) == scheme:
        return [scheme]
    return [*offered_blocks(group, candidates(group[0].shape[-1]), plain), plain.floats]
