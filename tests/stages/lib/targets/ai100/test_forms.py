"""Each form of the experts and of the delta rule gives transformers' logits."""

import json

import numpy as np
import pytest

import pipeline
from stages.lib.probes.statistics import TOLERANCE, relative_error
from stages.lib.runtime.spans import Span
from stages.lib.targets.shared import host
from tests.support.checkpoints import miniature, one_pass, pretrained, short_hybrid


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory, build):
    """`hybrid(tokens, *overrides)` compares the last logits with transformers', and gives the build."""
    folder = short_hybrid(tmp_path_factory.mktemp("checkpoint"))
    model = pretrained(folder)

    def compare(tokens, *overrides):
        built = build(f"model={folder}", "model.vision=false", "hw=ai100", "until=compile", *overrides)
        ids = np.random.default_rng(0).integers(20, 400, tokens).tolist()
        expected = one_pass(model, ids)[-1]
        with pipeline.load_program(
            next(s.path for s in built.stages if s.stage == "compile"), threads=1
        ) as program:
            sequences = program._sequences
            sequences.extend({0: Span(np.array(ids[:-1]))})
            actual = sequences.extend({0: Span(np.array(ids[-1:]))})[0]
        assert relative_error(actual, expected).max() < TOLERANCE
        return built

    return compare


@pytest.mark.parametrize(("chunk", "tokens"), [(1, 9), (64, 100), (160, 300), (1024, 1100)])
def test_the_delta_rule_is_right_for_any_chunk(hybrid, chunk, tokens):
    hybrid(tokens, f"prefill_seq_len={chunk}", "ctx_len=1152", "hw.experts=dense")


@pytest.mark.parametrize("form", ["gathered", "dense", "packed"])
def test_each_form_of_the_experts_is_right_and_is_named(hybrid, form):
    built = hybrid(150, "prefill_seq_len=101", "ctx_len=256", "mode=disaggregated", f"hw.experts={form}")
    assert sum(f"program's experts are {form}" in note for note in built.notes) == 2


def test_the_host_may_group_gathered_products_by_expert(hybrid, monkeypatch):
    monkeypatch.setattr(host, "_MANY_WEIGHTS", 0)
    hybrid(150, "prefill_seq_len=101", "ctx_len=256", "mode=disaggregated", "hw.experts=packed")


@pytest.mark.parametrize(
    ("overrides", "forms"),
    [
        ("", ["gathered"]),
        ("full_batch_size=64", ["dense"]),
        ("mode=disaggregated prefill_seq_len=16", ["gathered", "gathered"]),
        ("mode=disaggregated", ["packed in pieces of 16", "gathered"]),
        ("mode=disaggregated prefill_seq_len=1024", ["packed in pieces of 64", "gathered"]),
        ("mode=disaggregated hw.prefill.experts=dense", ["dense", "gathered"]),
    ],
)
def test_a_plan_says_which_form_suits_256_experts(cli, tmp_path, overrides, forms):
    config = json.loads((miniature("qwen3_moe", tmp_path) / "config.json").read_text())
    config |= {name: 256 for name in config if name in ("num_experts", "num_local_experts")}
    (folder := tmp_path / "many").mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"num_experts_per_tok": 8}))
    ran = cli("plan", f"model={folder}", "hw=ai100", *overrides.split(), "--json")
    assert ran.status == 0, ran.stderr
    notes = [note for note in ran.json["builds"][0]["notes"] if "experts are" in note]
    assert all(f"experts are {form}" in note for form, note in zip(forms, notes, strict=True))


@pytest.mark.parametrize(
    ("model", "most"),
    [
        ("llama", 1),
        *(pytest.param(m, n, marks=pytest.mark.exhaustive) for m in ("gpt_oss", "gemma2") for n in (1, 3)),
    ],
)
def test_attention_by_blocks_of_heads_gives_transformers_logits(build, model, most):
    shapes = ("hw=ai100", "prefill_seq_len=16", "ctx_len=256", "model.layers=1")
    plain, cut = (build(f"model={model}", *shapes, *more) for more in ([], [f"hw.head_block_size={most}"]))
    graphs = [(each.step("compile").path / "program.onnx").read_bytes() for each in (plain, cut)]
    assert cut.validation["ok"] and graphs[1].count(b"MatMul") > graphs[0].count(b"MatMul")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("size", "is_limited"), [(5, True), (100, False)])
def test_the_language_program_holds_as_many_features_as_are_asked_for(build, size, is_limited):
    shapes = ("hw=ai100", "prefill_seq_len=32", "ctx_len=384", "image_sizes=[[128,192]]", "model.layers=2")
    built = build("model=qwen3_vl_moe", *shapes, f"hw.vision_size={size}")
    folder = built.step("compile", "lang").path
    variants = json.loads((folder / "specializations.json").read_text())["specializations"]
    assert built.validation["ok"] and {each["vision_size"] for each in variants} == {str(size)}
    assert ("limit_mm_per_prompt" in (folder / "vllm.json").read_text()) == is_limited
