"""hw.fp32_nodes=auto finds the nodes that fp16 cannot compute, and no others."""

import shutil
import subprocess

import numpy as np
import onnx_ir as ir
import pytest

from stages.lib.targets.ai100.precision.losses import Losses
from stages.lib.targets.shared.host import ort
from tests.stages.lib.targets.ai100.test_simulation import X, model_of
from tests.support.checkpoints import overflowing, read_tensors, write_tensors

SMALL = ("hw=ai100", "prefill_seq_len=16", "ctx_len=32")


def masked(op, x, hidden=-np.inf):
    return op.Where(op.Less(op.Abs(x), 0.1), hidden, x)


def running_softmax(op, x, offset):
    scores = masked(op, op.Add(x, offset), -(2.0**15))
    return op.Exp(op.Sub(scores, op.ReduceMax(scores, axes=[1])))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        pytest.param(lambda op, x: op.Softmax(masked(op, op.Mul(x, 3.0))), [], id="harmless"),
        pytest.param(
            lambda op, x: op.Sqrt(op.Abs(op.Mul(op.Neg(x), 3e4))), ["Abs", "Mul", "Sqrt"], id="overflow"
        ),
        pytest.param(
            lambda op, x: op.Log(op.Mul(op.Sigmoid(x), 1e-7)), ["Log", "Mul", "Sigmoid"], id="underflow"
        ),
        pytest.param(
            lambda op, x: op.Softmax(op.Transpose(op.Add(x, 3000.0))),
            ["Add", "Softmax", "Transpose"],
            id="large scores",
        ),
        pytest.param(lambda op, x: running_softmax(op, x, 1.0), [], id="a finite mask"),
        pytest.param(
            lambda op, x: running_softmax(op, x, 3000.0),
            ["Add", "ReduceMax", "Sub", "Where"],
            id="large scores behind a finite mask",
        ),
    ],
)
def test_the_nodes_at_fault_are_kept_with_those_that_feed_them(body, expected):
    losses = Losses(model := model_of(body))
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString())
    names = [port.name for port in session.get_outputs()]
    losses.add(dict(zip(names, session.run(None, {"x": X}), strict=True)))
    assert sorted(name.removeprefix("layer/").partition("_")[0] for name in losses.fp32_nodes()) == expected


def test_a_planted_overflow_passes_once_the_nodes_are_found(cli, sdk, tmp_path):
    """The tests of validation plant the same overflow, and see it fail without them."""
    arguments = (
        f"model={overflowing(tmp_path)}",
        "model.layers=2",
        *SMALL,
        f"hw.sdk_root={sdk.root}",
        "--json",
    )
    ran = cli(*arguments, "hw.fp32_nodes=auto")
    assert ran.status == 0, ran.stderr
    report = ran.json["builds"][0]["validation"]
    assert report["peak_activation"] > 65504 and report["kl"] < 0.01
    assert all(words in " ".join(report["notes"]) for words in ("in layer 1", "nodes in fp32"))
    assert any(word.startswith("-node-precision-info=") for word in sdk.calls[-1])


def test_where_no_node_is_found_the_compiler_gets_no_file(build, sdk, tmp_path):
    settings = ("model=llama", "model.layers=1", *SMALL, "hw.fp32_nodes=auto", "until=compile")
    program = build(*settings, f"hw.sdk_root={sdk.root}", f"cache.dir={tmp_path}").step("compile").path
    assert (program / "node_precision.yaml").read_bytes() == b""
    subprocess.run([program / "compile.sh", sdk.root], check=True, capture_output=True, cwd=tmp_path)
    assert [any("node-precision" in word for word in call) for call in sdk.calls] == [False, False]


@pytest.mark.exhaustive
def test_an_encoder_s_overflow_is_found_too(build, sdk, text_model, tmp_path):
    folder = shutil.copytree(text_model("embed/bert"), tmp_path / "model")
    tensors = read_tensors(folder)
    for name in ("intermediate", "output"):
        tensors[f"encoder.layer.0.{name}.dense.weight"] *= 3000
    write_tensors(folder, tensors)
    settings = (f"model={folder}", "hw=ai100", f"hw.sdk_root={sdk.root}", f"cache.dir={tmp_path / 'cache'}")
    report = build(*settings, "hw.fp32_nodes=auto").validation
    assert report["peak_activation"] > 65504 and report["figures"]["cosine"] > 0.999
    assert "nodes in fp32" in " ".join(report["notes"])
