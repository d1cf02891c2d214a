"""The smallest graph with the contract's ports, to which a test adds the nodes that it is about."""

import onnx

from stages.compile import prepare, vendor
from stages.lib.ir.forms import Forms
from stages.lib.ir.interface import Interface, Port
from stages.lib.ir.program_spec import Shapes
from stages.lib.quantize.precision import Precision
from stages.lib.targets.ai100.target import TARGET
from stages.lib.targets.compile_options import CompileOptions
from stages.progress import Progress
from stages.records import decode
from tests.support.parts import PARTS

GRAPH = """
<ir_version: 10, opset_import: ["": 17, "com.qualcomm.cloud": 1, "layers": 1]>
toy (
    int64[batch_size, seq_len] input_ids,
    int64[batch_size, seq_len] position_ids,
    float[batch_size, 2, ctx_len, 32] "past_key.0",
    float[batch_size, 2, 4, 4] "recurrent_state.1"
) => (
    float[batch_size, 1, 1] logits,
    float[batch_size, 2, ctx_len, 32] "past_key.0_RetainedState",
    float[batch_size, 2, 4, 4] "recurrent_state.1_RetainedState"
) <int64[1] one = {1}, int64[1] three = {3}, int64[1] minus = {-1}> {
    x = Cast <to = 1> (input_ids)
    largest = ReduceMax <axes = [1]> (x)
    logits = Unsqueeze (largest, one)
    "past_key.0_RetainedState" = Identity ("past_key.0")
    "recurrent_state.1_RetainedState" = Identity ("recurrent_state.1")
    NODES
}
"""


def write_export(folder, nodes="", functions="", edit=("", "")):
    model = onnx.parser.parse_model(GRAPH.replace("NODES", nodes).replace(*edit) + functions)
    weight = model.graph.initializer.add(name="weight", dims=[4, 4], data_type=1, data_location=1)
    weight.external_data.add(key="location", value="model.onnx.data")
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    (folder / "model.onnx.data").write_bytes(bytes(64))
    Interface(_ports(model.graph.input), _ports(model.graph.output), None, 16, 0).write(folder)
    return folder


def settings(**hw):
    return decode(TARGET.settings, hw)


def compile_export(export, hw, part="lang", precision="fp16"):
    """Run both steps into one folder, as compile.sh does."""
    out = export / f"qpc-{len(list(export.iterdir()))}"
    out.mkdir()
    chosen = settings(**hw)
    options = CompileOptions(
        "ai100",
        PARTS[part],
        Precision(precision),
        TARGET.hardware(chosen, PARTS[part]),
        Shapes(1, 128, 4096),
        forms=Forms(),
    )
    prepare.run(out, options, Progress(), export=export)
    if call := TARGET.vendor_call(chosen, options):
        vendor.run(out, call.options, Progress(), export=export, prepared=out, files=call.files)
    return out


KINDS = {
    "past_key.": "full",
    "past_value.": "full",
    "conv_state.": "recurrent",
    "recurrent_state.": "recurrent",
}


def _ports(values):
    return tuple(
        Port(
            value.name,
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
            tuple(dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim),
            KINDS.get(value.name.rstrip("0123456789")),
        )
        for value in values
    )
