"""The portable delta rule in real fp16 arithmetic, which ONNX Runtime would widen."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import torch_recurrent_gated_delta_rule

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.forms import Forms
from stages.lib.ir.layers import layer_calls
from stages.lib.ir.lowering import lower
from stages.lib.ir.scope import GraphOptions
from stages.lib.ir.weight_spec import KERNELS
from stages.lib.quantize.schemes import FP16
from stages.lib.targets.ai100.graph.dialect import DIALECT

HEADS, KEY, VALUE = 2, 16, 8
FLOAT = ir.DataType.FLOAT


def one_layer(chunks):
    names = ("qkv", "log_decay", "strength")
    op, inputs = GraphBuilder(), [ir.val(name) for name in names]
    sizes = {"key_heads": HEADS, "value_heads": HEADS, "key_width": KEY, "value_width": VALUE}
    body = op.graph(inputs, [op.DeltaRule(*inputs, domain=KERNELS, **sizes)])
    op, inputs = GraphBuilder(), [ir.val(name, FLOAT) for name in names]
    result = op.Identity(op.Layer(*inputs, domain=KERNELS, kind="Layer0", prefix="", index=0))
    result.name = "logits"
    tokens = [
        ir.val(name, ir.DataType.INT64, ["batch_size", "seq_len"]) for name in ("input_ids", "position_ids")
    ]
    kind = ir.Function(KERNELS, "Layer0", graph=body, attributes=())
    source = ir.Model(op.graph([*tokens, *inputs], [result]), ir_version=10, functions=[kind])
    model, _ = lower(source, DIALECT, GraphOptions(lambda specs: FP16, slots=False, forms=Forms(chunks)))
    assert len(layer_calls(model.graph)) == 1
    return model


def narrowed(model):
    for body in (model.graph, *model.functions.values()):
        for node in body.all_nodes():
            if node.op_type == "Constant" and (tensor := node.attributes["value"].value).dtype == FLOAT:
                node.attributes["value"] = ir.AttrTensor(
                    "value", ir.tensor(tensor.numpy().astype(np.float16))
                )
    return ReferenceEvaluator(ir.to_proto(model))


def case(name, length):
    random = np.random.RandomState(0)
    query, key, value = (random.randn(1, length, HEADS, width) for width in (KEY, KEY, VALUE))
    log_decay, strength = -random.rand(1, length, HEADS), random.rand(1, length, HEADS)
    if name == "one key, never forgotten":
        key, log_decay, strength = key[:, :1].repeat(length, 1), 0 * log_decay, 0 * strength + 1
    if name == "forgotten at once":
        log_decay[:, ::5] = -5000
    return [x.astype(np.float16) for x in (query, key, value, log_decay, strength)]


@pytest.mark.parametrize(
    ("length", "chunks"),
    [(1, ()), (200, ()), (1, (1,)), (7, (7,)), (64, (64,)), (1, (200, 1)), (200, (200, 1))],
)
@pytest.mark.parametrize("name", ["ordinary", "one key, never forgotten", "forgotten at once"])
def test_it_stays_finite_and_close_in_fp16(name, length, chunks, monkeypatch):
    # The evaluator joins a Loop's results along their first axis, where the standard adds a new one.
    monkeypatch.setattr(np, "vstack", np.stack)
    query, key, value, log_decay, strength = tensors = case(name, length)
    expected, state = torch_recurrent_gated_delta_rule(
        *(torch.from_numpy(x).float() for x in tensors),
        initial_state=None,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    feeds = {
        "input_ids": np.zeros((1, length), np.int64),
        "position_ids": np.arange(length)[None],
        "qkv": np.concatenate([x.reshape(1, length, -1) for x in (query, key, value)], -1),
        "log_decay": log_decay,
        "strength": strength,
        "recurrent_state.0": np.full((1, HEADS, KEY, VALUE), np.nan, np.float16),
    }
    for actual, wanted in zip(narrowed(one_layer(chunks)).run(None, feeds), (expected, state), strict=True):
        assert actual.dtype == np.float16
        np.testing.assert_allclose(actual, wanted.numpy(), atol=0.02 * wanted.abs().max().item())
