"""Lists the costly operators that our CPU kernels leave to ONNX Runtime."""

from collections import Counter

import onnx_ir as ir
from onnx import ModelProto, inliner

from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.bundle import PartFiles
from stages.lib.targets.cpu.library import OWN_GRAPH

_COSTLY = {
    *("MatMul", "FusedMatMul", "MatMulNBits", "Gemm", "Einsum", "MoE", "QMoE", "Conv", "RMSNormalization"),
    *("GroupQueryAttention", "MultiHeadAttention", "GatedDeltaNet", "LinearAttention"),
}


def uncovered_operators(part: PartFiles) -> dict[str, int]:
    """Count, by type, the costly operators that stay ONNX Runtime's when our kernels run this program."""
    name = OWN_GRAPH if (part.folder / OWN_GRAPH).is_file() else ProgramSpec.read(part.folder).graph
    model = ir.from_proto(
        inliner.inline_local_functions(ModelProto.FromString((part.folder / name).read_bytes()))
    )
    return dict(Counter(node.op_type for node in model.graph.all_nodes() if node.op_type in _COSTLY))
