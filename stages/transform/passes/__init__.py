"""These passes find kernel ops in traced arithmetic, whatever the family calls its modules."""

import onnx_ir as ir

from stages.lib.ir.patterns import prune, rewrite
from stages.transform.passes.join_linears import join_linears
from stages.transform.passes.layout import cancel_cut, cancel_layout
from stages.transform.passes.rms_norm import find_rms_norm
from stages.transform.passes.rotate import find_partial_rotation, find_rotation


def simplify(graph: ir.Graph) -> None:
    """Run every pass on the graph, in place."""
    prune(graph)
    for rule in (find_rms_norm, find_partial_rotation, find_rotation, cancel_layout, cancel_cut):
        rewrite(graph, rule)
    join_linears(graph)
