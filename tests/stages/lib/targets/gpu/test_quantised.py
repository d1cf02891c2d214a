"""A quantised checkpoint's own blocks pass through to the adapter, and validate there."""

import pytest

from tests.support.checkpoints import resized
from tests.support.quantised import quantised

pytestmark = pytest.mark.usefixtures("adapter")
SIZES = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "hidden_size": 96}
EXPERTS = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 160}


@pytest.mark.parametrize(
    ("format", "precision"),
    [
        pytest.param("gptq-ordered", "int4", marks=pytest.mark.slow),
        pytest.param("awq", "int4", marks=pytest.mark.exhaustive),
        pytest.param("nvfp4", "int8", marks=pytest.mark.exhaustive),
        pytest.param("mxfp4", "int8", marks=pytest.mark.exhaustive),
    ],
)
def test_it_validates_with_no_node_on_the_cpu(build, tmp_path, format, precision):
    dense = resized("gpt_oss" if format == "mxfp4" else "qwen2_moe", tmp_path, **SIZES, **EXPERTS)
    model = quantised(dense, format, tmp_path).folder
    built = build(f"model={model}", "hw=gpu", f"precision={precision}", "ctx_len=32", "prefill_seq_len=8")
    assert built.validation["ok"] and any("no second rounding" in note for note in built.notes)
    assert [note for note in built.validation["notes"] if "WebGPU" in note] == []
