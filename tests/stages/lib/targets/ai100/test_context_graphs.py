"""The graphs of long contexts, as a second compiler sees them."""

import math

import numpy as np
import pytest

from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.miniatures import write_checkpoint, write_tokenizer
from stages.lib.models.miniatures.shrink import miniature_config
from tests.stages.lib.targets.ai100.second_compiler import at_static_shapes, feeds_for, openvino, run_on_both

CORE_BYTES = 8 * 10**6
QWEN3_5_35B_ATTENTION = {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256}


def programs(built):
    return [(step.path, ProgramSpec.read(step.path)) for step in built.stages if step.stage == "compile"]


def largest_intermediate(graph):
    """Return the bytes, with floats in fp16, of the largest tensor that is no weight, input or new state."""
    model = openvino.Core().read_model(graph)
    computed, sizes = set(model.get_parameters()), []
    for node in model.get_ordered_ops():
        if any(port.get_source_output().get_node() in computed for port in node.inputs()):
            computed.add(node)
            for output in node.outputs():
                if not any(name.endswith("_RetainedState") for name in output.names):
                    kind = output.element_type
                    sizes.append(math.prod(output.shape) * (2 if kind.is_real() else kind.size))
    return max(sizes)


@pytest.fixture(scope="module")
def wide_attention(tmp_path_factory):
    """Write one narrow layer that has the attention of Qwen3.5-35B-A3B."""
    config = miniature_config("llama") | QWEN3_5_35B_ATTENTION
    config |= {"num_hidden_layers": 1, "max_position_embeddings": 32768}
    write_checkpoint(config, folder := tmp_path_factory.mktemp("wide"))
    write_tokenizer(folder, config)
    return folder


@pytest.mark.parametrize(
    ("overrides", "fits"),
    [("mode=disaggregated", True), ("hw.attention_block_size=0", False)],
)
def test_no_intermediate_of_attention_outgrows_a_core_by_default(build, wide_attention, overrides, fits):
    built = build(f"model={wide_attention}", "hw=ai100_ultra", "ctx_len=32768", overrides, "until=compile")
    for folder, spec in programs(built):
        longest = {symbols["seq_len"]: symbols for symbols in spec.specializations}
        for symbols in longest.values():
            assert symbols["comp_ctx_lengths"] >= 32767
            assert (largest_intermediate(at_static_shapes(folder, spec, symbols)) <= CORE_BYTES) == fits


def test_a_second_compiler_agrees_on_every_form_of_a_long_context(build):
    shapes = ("prefill_seq_len=32", "ctx_len=40", "comp_ctx_lengths=[16]", "full_batch_size=2")
    forms = ("hw.attention_block_size=16", "hw.sub_functions=true", "model.layers=2")
    ((folder, spec),) = programs(build("model=gemma2", "hw=ai100_ultra", *shapes, *forms, "until=compile"))
    assert {port.state for port in spec.interface.states} == {"full", "window"}
    prefill = spec.specializations[0]
    theirs, ours, _ = run_on_both(at_static_shapes(folder, spec, prefill), feeds_for(spec, prefill))
    for actual, expected in zip(theirs, ours, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())
