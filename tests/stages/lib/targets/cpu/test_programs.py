"""Whole programs on our kernels: what they cover, which are chosen, and what the verdict covers."""

import hashlib
import platform
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

import pipeline
from stages.errors import InputError, ValidationError
from stages.lib.runtime.bundle import PartFiles
from stages.lib.targets.cpu import compilation, library
from stages.lib.targets.cpu.library import OPERATOR_SET, OWN_GRAPH
from stages.lib.targets.cpu.own import mixers
from stages.lib.targets.cpu.own.plans import operators_of
from tests.stages.lib.targets.cpu.operators import FASTEST, each_instruction_set, needs_our_kernels, run
from tests.support import uncovered
from tests.support.uncovered import uncovered_operators

pytestmark = needs_our_kernels

DENSE = "model=llama", "seq=short"
HYBRID = "model=qwen3_5_moe", "model.vision=false", "seq=short", "precision=int4"
PROMPT = list(range(30, 71))


def folder_of(built, part="lang"):
    return built.programs[f"{part}_qpc_path"].parent


def logits(path, **options):
    """Return the logits of a prompt, and the name of what ran it."""
    with pipeline.load_program(path, **options) as program:
        return program.logits([PROMPT])[0], program.runner


@pytest.fixture
def fresh_choice():
    library.choose_kernels.cache_clear()
    yield
    library.choose_kernels.cache_clear()


def test_the_plain_graph_ships_beside_ours(build):
    folder = folder_of(build(*DENSE, "until=compile"))
    plain, ours = (
        onnx.load(folder / name, load_external_data=False) for name in ("qpc/model.onnx", OWN_GRAPH)
    )
    assert OPERATOR_SET not in {opset.domain for opset in plain.opset_import}
    # A layer is five products and attention, with its norms, rotation, gate and sums folded into them.
    layer = ["Linear", "Linear", "Attention", "Linear", "Linear", "Linear"]
    (plan,) = (operators_of(node) for node in ours.graph.node if node.domain == OPERATOR_SET)
    # The wanted tokens are picked before the last layer's MLP.
    assert plan == [
        "Cos",
        "Sin",
        *layer * 3,
        *layer[:-2],
        "Gather",
        "PickAdapters",
        *layer[-2:],
        "Norm",
        "Linear",
    ]


def test_a_hybrid_mixture_is_one_plan_whose_last_experts_take_only_the_wanted_tokens(build):
    folder = folder_of(build(*HYBRID, "speculation.method=off", "until=compile"))
    nodes = onnx.load(folder / OWN_GRAPH, load_external_data=False).graph.node
    (plan,) = (operators_of(node) for node in nodes if node.domain == OPERATOR_SET)
    after_mixers = plan[max(at for at, name in enumerate(plan) if name in ("Attention", "Recurrence")) :]
    assert after_mixers.index("Gather") < after_mixers.index("Softmax") < after_mixers.index("Experts")


@pytest.mark.parametrize(
    ("overrides", "part", "expected"),
    [
        (DENSE, "lang", {}),
        (HYBRID, "lang", {}),
        (("model=nemotron_h", "seq=short"), "lang", {}),
        (("model=llama4_text", "seq=short"), "lang", {}),
        (("model=qwen4_moe", "seq=short"), "lang", {"Einsum", "GroupQueryAttention", "MatMul"}),
        (("model=qwen4_moe", "seq=short"), "vision", {"MultiHeadAttention"}),
    ],
)
def test_the_costly_operators_that_our_kernels_do_not_cover(build, overrides, part, expected):
    folder = folder_of(build(*overrides, "until=compile"), part)
    assert set(uncovered_operators(PartFiles.at(folder))) == set(expected)


@each_instruction_set
def test_the_runner_names_the_kernels_and_they_agree_with_the_stock_operators(build, instruction_set):
    folder = folder_of(build(*DENSE, "until=compile"))
    (ours, runner), (stock, plain) = (logits(folder, kernels=name) for name in (instruction_set, "stock"))
    assert runner.endswith(f"our {compilation.INSTRUCTION_SETS[instruction_set].title} kernels")
    assert plain.endswith("stock operators")
    np.testing.assert_allclose(ours, stock, atol=1e-5 * np.abs(stock).max())


def test_opening_a_program_imports_no_onnx(build):
    script = "import sys, pipeline; pipeline.load_program(sys.argv[1]).logits([[1]]); print(*sys.modules)"
    command = [sys.executable, "-c", script, folder_of(build(*DENSE, "until=compile"))]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert {"onnx", "onnx_ir", "onnxruntime"} & set(modules) == {"onnxruntime"}


def test_a_fault_in_our_dialect_fails_the_verdict(build, monkeypatch, tmp_path):
    attention = mixers.attention
    monkeypatch.setattr(mixers, "attention", lambda *inputs, turned=0, **rest: attention(*inputs, **rest))
    assert build(*DENSE, "hw.kernels=stock", f"cache.dir={tmp_path}").validation["ok"]
    with pytest.raises(ValidationError):
        build(*DENSE, f"cache.dir={tmp_path}")


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize("model", ["llama", "gpt_oss", "llama4_text"])
def test_a_float16_cache_validates_and_rounds_a_little(build, model, kernels):
    overrides = f"model={model}", "seq=short", f"hw.kernels={kernels}"
    narrow, wide = build(*overrides, "hw.fp16_kv_cache=true"), build(*overrides, "until=compile")
    assert narrow.validation["ok"]
    actual, expected = (logits(folder_of(each), kernels=kernels)[0] for each in (narrow, wide))
    assert 1e-6 < np.abs(actual - expected).max() / np.abs(expected).max() < 1e-2


def test_a_program_of_another_operator_set_runs_on_the_stock_operators(build, monkeypatch):
    folder = folder_of(build(*DENSE, "until=compile"))
    for module in (library, uncovered):
        monkeypatch.setattr(module, "OWN_GRAPH", "pipeline.cpu.v1000.graph")
    with pipeline.load_program(folder) as program:
        assert program.runner.endswith("stock operators")
        assert any("run the `pack` command" in note for note in program.notes)
    assert uncovered_operators(PartFiles.at(folder)) == {
        "FusedMatMul": 21,
        "GroupQueryAttention": 4,
        "RMSNormalization": 5,
    }
    with pytest.raises(Exception, match="not a registered"):
        run(FASTEST, "Cos", [np.float32([1])], domain="pipeline.cpu.v1000")


def test_the_operator_set_changes_with_the_operators():
    """If this fails, stored graphs may no longer mean the same. Raise the number in `OPERATOR_SET`."""
    source = "".join(
        (compilation.SOURCES / name).read_text() for name in ("operators.c", "call.h", "spans.h")
    )
    declared = re.findall(r'\.name = "\w+", \w+, "\S+"|X\(\w+\)|enum \{ PAGE.*|int64_t first, .*', source)
    assert (OPERATOR_SET, hashlib.sha256(str(declared).encode()).hexdigest()[:8]) == (
        "pipeline.cpu.v2",
        "b29ddda6",
    )


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "cause"),
    [
        (platform, "machine", lambda: "riscv64", "this processor is riscv64"),
        (library, "library_name", lambda name: "absent.so", "where `cc` is a C compiler"),
    ],
)
def test_the_stock_operators_stand_in_with_a_note(
    cli, fresh_choice, monkeypatch, owner, name, replacement, cause
):
    monkeypatch.setattr(owner, name, replacement)
    ran = cli("generate", *DENSE, "--token-ids", "1,2,3", "--max-new-tokens", 2)
    assert ran.status == 0
    assert cause in " ".join(ran.stderr.split())
    with pytest.raises(InputError, match=f"hw.kernels is {FASTEST}, but .*{cause}"):
        library.choose_kernels(FASTEST)


def test_unknown_kernels_are_refused_with_the_choices(build):
    with pytest.raises(
        InputError, match=r"hw\.kernels is 'sse'. Give auto, avx512, avx2, i8mm, neon or stock"
    ):
        build(*DENSE, "hw.kernels=sse")


def test_validation_tells_its_probes_apart_when_the_stock_operators_swap_rows(build):
    overrides = "model=llama", "model.layers=1", "seq=short", "full_batch_size=8", "hw.kernels=stock"
    assert build(*overrides).validation["ok"]
