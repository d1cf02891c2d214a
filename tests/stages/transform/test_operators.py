"""Each function is traced at one shape, and its graph is run at another against torch."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from stages.lib.ir.builder import OPSET, attributes
from stages.lib.ir.patterns import rewrite
from stages.lib.ir.weight_spec import KERNELS
from stages.lib.targets.ai100.graph.operators import STANDARD
from stages.lib.targets.shared.kernels import arithmetic
from stages.lib.tracing.markers import choose_markers
from stages.lib.tracing.patches.rotary import Phase
from stages.lib.tracing.trace_graph import UntraceableError
from stages.lib.tracing.tracer import Tracer
from stages.transform.passes import simplify

TABLE = torch.arange(40.0).reshape(5, 8)
BODIES = {
    "Gelu": arithmetic.gelu,
    "RmsNorm": arithmetic.rms_norm,
    "Sum": arithmetic.total,
}


def trace(function):
    tracer = Tracer(torch.nn.Module(), {211: "batch_size", 223: "seq_len"})
    with torch.inference_mode(), tracer:
        result = function(tracer.input("x", (211, 223, 8)) * 1)
    graph = tracer.graph
    graph = graph.op.graph(graph.inputs, [graph.op.Identity(graph.get(result))])
    simplify(graph)
    return graph


def run(graph, x):
    def lower(op, node):
        return BODIES[node.op_type](op, *node.inputs, **attributes(node)) if node.domain == KERNELS else None

    rewrite(graph, lower)
    assert {node.op_type for node in graph} <= STANDARD
    graph.opset_imports[""] = OPSET
    model = ir.to_proto(ir.Model(graph, ir_version=8)).SerializeToString()
    return onnxruntime.InferenceSession(model).run(None, {"x": x.numpy()})[0]


def whole(x):
    return (x * 4).long()


def filled_run_by_run(x):
    result = x.new_empty(*x.shape[:2], 12)
    result[..., :8].copy_(x)
    result[..., 8:] = x[..., :1]
    return result


def changed_in_a_run_of_a_run(x):
    x[..., 1:7][..., 2:4] *= 2
    return x


def turned_as_complex(x):
    pairs = torch.view_as_complex(x.reshape(*x.shape[:2], 4, 2))
    cos, sin = x[..., :4].cos(), x[..., :4].sin()
    return torch.view_as_real(pairs * (Phase(cos, sin) if x.is_meta else torch.complex(cos, sin))).flatten(2)


FUNCTIONS = {
    "arithmetic": lambda x: (1 - x).add(x, alpha=2).sub(3, alpha=2) / (2 + x.square()) * -x,
    "curves": lambda x: x.exp() + x.sin() + x.cos() + x.tanh() + x.sigmoid() + x.erf() + x.expm1(),
    "roots": lambda x: (y := x.abs() + 1).sqrt() + y.rsqrt() + y.log() + y.log1p() + y.reciprocal() + y**1.5,
    "steps": lambda x: x.floor() + x.ceil() + x.sign() + x.relu(),
    "activations": lambda x: F.silu(x) + F.gelu(x) + F.gelu(x, approximate="tanh") + F.softplus(x, beta=2),
    "bounds": lambda x: x.clamp(-1, 0.5) + x.clamp(min=x * 2) + torch.max(x, -x) + torch.minimum(x, x * x),
    "logic": lambda x: torch.where((x > 0) & ~(x >= 1) | (x < -1), x, 2.0).masked_fill(whole(x) != 1, 3),
    "division of floats": lambda x: x // 0.3 + x % 0.3,
    "division of integers": lambda x: (
        whole(x) // 3 * 100 + whole(x) % 3 * 10 + whole(x).div(3, rounding_mode="trunc")
    ),
    "views": lambda x: (
        x.flatten(0, 1).view(*x.shape[:2], 2, 4).transpose(1, 2).permute(0, 2, 3, 1).flatten(2)
    ),
    "cuts": lambda x: x[..., 1::2] + x[..., -4:] + x[..., 3, None] + x.chunk(2, -1)[1] + x[:, -0:, :4],
    "joins": lambda x: torch.cat([torch.stack(x.unbind(-1)[::-1], -1), F.pad(x, (1, 2), value=3)], -1),
    "copies": lambda x: x.repeat(1, 1, 2) + x.repeat_interleave(2, -1) + x[..., :1].expand(-1, -1, 16),
    "new tensors": lambda x: (
        torch.ones_like(x) + x.new_full(x.shape, 3) + torch.zeros(x.shape, device=x.device)
    ),
    "look-ups": lambda x: TABLE[whole(x[..., 0]) % 5] + x.gather(-1, whole(x) % 8),
    "routing": lambda x: torch.zeros_like(x).scatter_(-1, *x.softmax(-1).topk(3)[::-1]),
    "largest": lambda x: sum(x.max(-1)) + sum(x.max(-1, keepdim=True))[..., 0] + x.amax(-1),
    "sums": lambda x: x.sum(-1) + x.mean(-1) + x.norm(dim=-1) + x.norm(p=1, dim=-1),
    "spread": lambda x: x.std(-1) + x.std(-1, unbiased=False) + x.std(-1, correction=2, keepdim=True)[..., 0],
    "norms": lambda x: F.layer_norm(x, [8]) + F.rms_norm(x, [8], TABLE[1], 1e-3),
    "products": lambda x: x @ TABLE.T + F.linear(x, TABLE, TABLE[:, 0]),
    "scaled product": lambda x: torch.addmm(TABLE[:, 0], x.flatten(0, 1), TABLE.T, beta=2, alpha=3),
    "filled run by run": filled_run_by_run,
    "changed in a run of a run": changed_in_a_run_of_a_run,
    "turned as complex": turned_as_complex,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_graph_computes_what_torch_does(name):
    x = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0))
    expected = FUNCTIONS[name](x.clone()).numpy()
    np.testing.assert_allclose(run(trace(FUNCTIONS[name]), x), expected, rtol=1e-5, atol=1e-5, strict=True)


def stale_view(x):
    view = x.transpose(0, 1)
    x += 1
    return view


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.cumsum(1), "mixes tokens"),
        (lambda x: x.mean(1), "mixes tokens"),
        (lambda x: x.softmax(1), "mixes tokens"),
        (lambda x: x[:, 1:], "mixes tokens"),
        (lambda x: x[:, 0], "mixes tokens"),
        (lambda x: torch.cat([x, x], 1), "mixes tokens"),
        (lambda x: F.pad(x, (0, 0, 1, -1)), "mixes tokens"),
        (lambda x: x.mT @ x, "mixes tokens"),
        (lambda x: F.conv1d(x.mT, torch.ones(8, 8, 2, device="meta")), "mixes tokens"),
        (lambda x: x @ x.mT, "attention by code of its own"),
        (lambda x: x if x[..., 0].item() else -x, "depend on the input's values"),
        (lambda x: x.half(), "computes in torch.float16"),
        (lambda x: whole(x) & 1, "bits of integers"),
        (lambda x: x.lgamma(), "aten::lgamma"),
        (stale_view, "in place"),
    ],
)
def test_what_a_chunked_static_graph_cannot_do_is_refused(function, cause):
    with pytest.raises(UntraceableError, match=cause):
        trace(function)


def test_a_tensor_filled_run_by_run_does_not_cut_its_first_run_out_again():
    assert [node.op_type for node in trace(filled_run_by_run)].count("Concat") <= 2


def test_a_marker_divides_no_size_of_the_model():
    assert choose_markers(torch.nn.Linear(2 * 211, 227), context=1024) == [(223, 233, 239), (229, 1021, 241)]
