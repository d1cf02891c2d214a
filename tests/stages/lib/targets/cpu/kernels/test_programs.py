"""Whole programs on our kernels: what is swapped, which kernels are chosen, and what the verdict covers."""

import platform

import numpy as np
import onnx
import pytest

import pipeline
from stages.errors import InputError, ValidationError
from stages.lib.runtime.spans import Span
from stages.lib.targets.cpu.kernels import library, swap
from stages.lib.targets.cpu.kernels.body import DOMAIN
from tests.stages.lib.targets.cpu.kernels.operators import each_instruction_set, runs_here

pytestmark = pytest.mark.skipif(not runs_here("avx2"), reason="our kernels cannot run here")

DENSE = "model=llama", "seq=short"
HYBRID = "model=qwen3_5_moe", "model.vision=false", "seq=short", "precision=int4"
COSTLY = {"MatMulNBits", "FusedMatMul", "QMoE", "MoE", "GroupQueryAttention", "GatedDeltaNet", "Conv"}
PROMPT = list(range(30, 71))


def folder_of(built):
    return built.programs["lang_qpc_path"]


def logits(built, **options):
    """Return the logits of a prompt and of a step after it, and the name of what ran them."""
    with pipeline.load_program(folder_of(built), **options) as program:
        steps = [program._sequences.extend({0: Span(ids)}, logits="all")[0] for ids in (PROMPT, [9])]
        return np.concatenate(steps), program.runner


@pytest.fixture
def fresh_choice():
    library.choose_kernels.cache_clear()
    yield
    library.choose_kernels.cache_clear()


@pytest.mark.parametrize("overrides", [DENSE, HYBRID])
def test_the_stored_graph_is_plain_and_every_costly_node_is_swapped(build, overrides):
    stored = (folder_of(build(*overrides, "until=compile")) / "model.onnx").read_bytes()
    assert DOMAIN not in {opset.domain for opset in onnx.load_from_string(stored).opset_import}
    nodes = onnx.load_from_string(swap.swap_kernels(stored, 1)).graph.node
    assert COSTLY.isdisjoint(node.op_type for node in nodes)
    assert {"Linear", "Attention"} <= {node.op_type for node in nodes if node.domain == DOMAIN}


@each_instruction_set
def test_the_runner_names_the_kernels_and_they_agree_with_the_stock_operators(build, instruction_set):
    built = build(*DENSE, "until=compile")
    (ours, runner), (stock, plain) = (logits(built, kernels=name) for name in (instruction_set, "stock"))
    assert runner.endswith(
        {"avx512": "our AVX-512 VNNI kernels", "avx2": "our AVX2 kernels"}[instruction_set]
    )
    assert plain.endswith("stock operators")
    np.testing.assert_allclose(ours, stock, atol=1e-5 * np.abs(stock).max())


def test_logits_do_not_depend_on_the_number_of_threads(build):
    built = build(*HYBRID, "until=compile")
    np.testing.assert_array_equal(logits(built, threads=3)[0], logits(built, threads=1)[0])


def test_a_fault_in_our_kernels_fails_the_verdict(build, monkeypatch, tmp_path):
    def skip_rotation(body, **options):
        swap_mixers(body, **options)
        for node in body.each("Attention"):
            next(each for each in node.attribute if each.name == "turned").i = 0

    swap_mixers = swap.swap_mixers
    monkeypatch.setattr(swap, "swap_mixers", skip_rotation)
    assert build(*DENSE, "hw.kernels=stock", f"cache.dir={tmp_path}").validation["ok"]
    with pytest.raises(ValidationError):
        build(*DENSE, f"cache.dir={tmp_path}")


def test_a_float16_cache_validates_and_rounds_a_little(build):
    narrow, wide = build(*DENSE, "hw.fp16_kv_cache=true"), build(*DENSE, "until=compile")
    assert narrow.validation["ok"]
    expected = logits(wide)[0]
    assert 1e-6 < np.abs(logits(narrow)[0] - expected).max() / np.abs(expected).max() < 1e-2


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "cause"),
    [
        (platform, "machine", lambda: "aarch64", "this processor is aarch64"),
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
    with pytest.raises(InputError, match=f"hw.kernels is avx2, but .*{cause}"):
        library.choose_kernels("avx2")


def test_unknown_kernels_are_refused_with_the_choices(build):
    with pytest.raises(InputError, match=r"hw\.kernels is 'neon'. Give auto, avx512, avx2 or stock"):
        build(*DENSE, "hw.kernels=neon")
