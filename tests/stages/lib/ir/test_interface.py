import json

import pytest

from stages.lib.ir.interface import Interface
from stages.lib.ir.program_spec import ProgramSpec

KINDS = {
    "conv_state.0": "recurrent",
    "recurrent_state.0": "recurrent",
    "past_key.5": "full",
    "past_value.5": "full",
}


def ports(*names):
    return [{"name": name, "dtype": "float32", "shape": ["batch_size", 2]} for name in names]


def kinds(interface):
    return {port.name: port.state for port in interface.states}


def test_the_states_of_format_1_get_their_kinds():
    fields = {
        "inputs": ports("input_ids", "vision_embeds", *KINDS),
        "outputs": ports("logits", *(f"{name}_RetainedState" for name in KINDS)),
        "vision": None,
        "weights": 1,
        "matmul_weights": 1,
    }
    program = {"target": "cpu", "part": "lang", "precision": "fp32", "shapes": None, "graph": "model.onnx"}
    interface = Interface.parse(json.dumps({"format": 1, **fields}))
    spec = ProgramSpec.parse(json.dumps({"format": 1, "interface": fields, "specializations": [], **program}))
    assert kinds(interface) == KINDS
    assert spec.interface == interface == Interface.parse(interface.encode())
    assert not any(port.state for port in interface.outputs)


@pytest.mark.parametrize("target", ["cpu", "ai100"])
def test_an_export_records_the_kinds_that_its_kernels_declare(build, target):
    built = build("model=qwen3_5_moe", "model.vision=false", f"hw={target}", "until=export")
    assert kinds(Interface.read(built.step("export").path)).items() >= KINDS.items()
