"""Counts the multiplications and the bytes of weights of a mixture's runs, and holds them to what is needed.

The graph gives the operators, and the provider's profile the shapes that each ran with. The profile does not
look inside QMoE and MoE, so the provider's log of its dispatches says what rows they gave each expert.
"""

import json
import math
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.ir.weight_table import WeightTable
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Span
from stages.lib.targets.gpu import provider
from stages.lib.targets.gpu.session import GpuSession
from stages.lib.targets.shared.host import ort
from tests.support.checkpoints import resized

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("adapter")]
EXPERTS, K, TOKENS, WIDTH = 64, 4, 256, 128
SIZES = {
    "num_experts": EXPERTS,
    "num_experts_per_tok": K,
    "hidden_size": WIDTH,
    "moe_intermediate_size": WIDTH,
}
_INFO = 1


def needed(export, tokens):
    """Return the multiplications with weights that a sequence's tokens need, and the bytes that one needs."""
    multiplications = size = 0
    for weight in (each.weight for each in WeightTable.read(export).weights):
        share = K / EXPERTS if weight.spec.role == "experts" else 1
        if weight.spec.role != "vector" and "embed_tokens" not in weight.name:
            multiplications += share * math.prod(weight.shape) * (1 if "lm_head" in weight.name else tokens)
            size += share * sum(dtype.itemsize * math.prod(shape) for dtype, shape in weight.layout.values())
    return multiplications, size


def spent(session, run, capfd):
    """Return the multiplications of a run, the bytes of weights that it reads, and each expert's rows."""
    chosen = {
        node.name: node.attributes["k"].as_int()
        for function in session._model.functions.values()
        for node in function
        if node.op_type in ("QMoE", "MoE")
    }
    capfd.readouterr()
    run()
    rows = [
        int(n)
        for n in re.findall(r'Starting program "\w+HiddenStateGather.*" \((\d+)', capfd.readouterr().err)
    ]
    events = json.loads(Path(session._session.end_profiling()).read_text())
    start = max(event["ts"] for event in events if event["name"] == "model_run")
    multiplications = size = 0
    for event in (each for each in events if each["cat"] == "Node" and each["ts"] >= start):
        node = event["args"]
        if not (outputs := int(node["output_size"])) or node["provider"] == "CPUExecutionProvider":
            continue
        (x, *others), (result, *_) = (
            [next(iter(each.items())) for each in node[f"{side}_type_shape"]] for side in ("input", "output")
        )
        if node["op_name"] in ("MatMul", "Gemm", "MatMulNBits"):
            multiplications += math.prod(result[1]) * x[1][-1]
            size += sum(map(_bytes, others)) * (node["op_name"] != "MatMul")
        elif node["op_name"] in ("QMoE", "MoE"):
            k = next(k for name, k in chosen.items() if event["name"].endswith(f"{name}_kernel_time"))
            multiplications += x[1][0] * k * 3 * WIDTH**2
            size += int(node["parameter_size"]) * (len(rows) or k) / EXPERTS
        elif node["op_name"].startswith("Gather") and int(node["parameter_size"]) > outputs:
            size += outputs
        else:
            size += int(node["parameter_size"])
    return multiplications, size, rows


def _bytes(tensor):
    dtype, shape = tensor
    return np.dtype("float32" if dtype == "float" else dtype).itemsize * math.prod(shape)


@pytest.mark.parametrize(
    ("precision", "most_read"), [("int4", 1.2), pytest.param("fp16", 2, marks=pytest.mark.exhaustive)]
)
def test_a_run_does_little_more_than_its_tokens_need(
    build, tmp_path, monkeypatch, capfd, precision, most_read
):
    """In fp16 a decode step reads its experts twice, since it copies them. One of four slots is busy."""
    model = resized("qwen3_moe", tmp_path, num_hidden_layers=1, tie_word_embeddings=False, **SIZES)
    shapes = f"prefill_seq_len={TOKENS}", "ctx_len=320", "full_batch_size=4"
    built = build(f"model={model}", "hw=gpu", f"precision={precision}", *shapes, "until=compile")
    folder, plain = built.step("compile").path, ort.SessionOptions

    def profiling():
        options = plain()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        return options

    def measured(tokens):
        """Return what the last of a prompt's runs spends, as multiples of what it needs."""
        with closing(GpuSession(folder, RunOptions())) as session:
            session.captures = False  # A replay does what the run that it recorded did, but has no profile.
            sequences = Sequences(ProgramSpec.read(folder), session, session)
            if tokens == 1:
                sequences.extend({0: Span([5])})
            prompt = Span(np.random.default_rng(0).integers(30, 250, tokens).tolist())
            *totals, rows = spent(session, lambda: sequences.extend({0: prompt}), capfd)
        return *np.divide(totals, needed(folder.parent, tokens)), rows

    monkeypatch.setattr(ort, "SessionOptions", profiling)
    provider._device()  # Only the sessions below are to log.
    monkeypatch.setattr(provider, "_FATAL_ONLY", _INFO)
    (multiplied, _, rows), (_, read, no_rows) = measured(TOKENS), measured(1)
    print(f"{precision}: a prefill multiplies {multiplied:.3f} times, and a step reads {read:.3f} times")
    assert sum(rows) == TOKENS * K and len(rows) <= EXPERTS and not no_rows
    assert 1 <= multiplied <= 2 and 1 <= read <= most_read
