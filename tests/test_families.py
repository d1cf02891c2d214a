"""Whole builds of the named families, and of one model in every layout."""

import shutil
from itertools import cycle, product
from pathlib import Path

import numpy as np
import pytest
import yaml

import pipeline
from tests.support import model_table
from tests.support.checkpoints import miniature
from tests.support.layouts import LAYOUTS, experts_one_by_one, quantise
from tests.support.matrices import matrix

PRESETS = {
    path.stem: yaml.safe_load(path.read_text())
    for path in sorted((Path(__file__).parents[1] / "conf" / "model").glob("*.yaml"))
}
FAMILIES = [name for name, preset in PRESETS.items() if "miniature" in preset]
# The families take the targets in turn, and the headline ones take them all.
IN_CI = {
    *zip(FAMILIES, cycle(model_table.TARGETS)),
    *product(("qwen3_5_moe", "qwen3_vl_moe"), model_table.TARGETS),
}
# Each needs a part of the tracer that no named family does.
OTHERS = ["deepseek_v2", "gemma4_text", "gptj", "lfm2", "olmo_hybrid"]
OTHER_STATES = [
    *("qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"),
    *("bamba", "falcon_h1", "granitemoehybrid", "mamba2", "nemotron_h"),
    *("llama4_text", "phi3"),
]


@pytest.mark.parametrize(("family", "target"), matrix(FAMILIES, model_table.TARGETS, always=IN_CI))
@pytest.mark.slow
def test_a_named_family_validates(family, target, build):
    built = build(f"model={family}", f"hw={target}", "image_sizes=[[64,96]]", *model_table.SHAPES)
    assert built.validation["ok"]
    assert any("random weights" in note for note in built.notes)


@pytest.mark.parametrize("target", model_table.TARGETS)
@pytest.mark.parametrize("model_type", OTHER_STATES)
@pytest.mark.exhaustive
def test_other_kinds_of_state_validate_in_reused_slots(model_type, target, build):
    shapes = "full_batch_size=2", "prefill_seq_len=16", "ctx_len=256", "image_sizes=[[64,96]]"
    report = build(f"model.miniature={model_type}", f"hw={target}", *shapes).validation
    assert set(report["covered"]) >= {
        "a prompt of more than two chunks",
        "a last chunk that is not full",
        "a second prompt after the first",
        "unequal rows in a batch",
    }


@pytest.mark.parametrize("model_type", OTHERS)
@pytest.mark.slow
def test_a_type_without_a_preset_validates(model_type):
    row = model_table.try_type(model_type)
    assert [outcome.verdict for outcome in row.values()] == ["validated"] * 2, row


def test_a_miniature_names_a_real_model():
    named = {preset["real_preset"] for preset in PRESETS.values() if "real_preset" in preset}
    assert all("/" in name or "source" in PRESETS[name] for name in named)


def test_the_table_groups_refusals_by_cause():
    page = model_table.render({name: model_table.try_type(name) for name in ("bart", "marian")})
    assert "0 on `cpu` and 0 on `ai100`" in page
    assert "| It is an encoder-decoder model. Only decoder-only models generate. | `bart`, `marian` |" in page


def test_one_column_of_the_table_is_refreshed_and_the_others_are_kept(tmp_path):
    page = Path(shutil.copy(model_table.PAGE, tmp_path))
    before = model_table.parse(page.read_text("utf-8"))
    assert before["llama"]["cpu"].verdict == "validated" and before["bart"]["ai100"].verdict == "refused"
    new = {
        "cpu": model_table.Outcome("failed", "Shapes: a | b."),
        "npu": model_table.Outcome("validated", "1e-03"),
    }
    model_table.record("llama", new, page)
    results = page.read_text("utf-8")
    after = model_table.parse(results)
    assert after.keys() == before.keys() and "and 1 on `npu`" in results
    assert after["llama"] == before["llama"] | new and after["qwen3"] == before["qwen3"]
    assert after["bart"]["ai100"] == before["bart"]["ai100"]


def test_the_page_is_as_its_results_would_be_written_today():
    page = model_table.PAGE.read_text("utf-8")
    assert page.startswith(model_table.INTRODUCTION)
    assert model_table.render(model_table.parse(page)).partition("| Model type |")[2] in page


def test_no_type_fails_but_the_one_that_the_page_explains():
    page = model_table.PAGE.read_text("utf-8")
    failures = {
        (name, target): outcome.detail
        for name, row in model_table.parse(page).items()
        for target, outcome in row.items()
        if outcome.verdict == "failed"
    }
    assert list(failures) == [("phimoe", "gpu")]
    assert failures["phimoe", "gpu"].startswith("The program's graph is right, but running in fp16")
    assert "`phimoe` fails on `gpu` in `fp16`" in page


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return miniature("qwen3_5_moe", tmp_path_factory.mktemp("published"))


@pytest.fixture(scope="module")
def logits_of(build):
    def run(folder):
        built = build(f"model={folder}", "model.vision=false", "until=compile", *model_table.SHAPES)
        with pipeline.load_program(built.programs["lang_qpc_path"]) as program:
            return program.logits([list(range(100, 137)), [5, 7]])

    return run


@pytest.fixture(scope="module")
def expected(published, logits_of):
    return logits_of(published)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_every_layout_gives_the_same_logits(layout, published, expected, logits_of, tmp_path):
    folder = shutil.copytree(published, tmp_path / "model")
    LAYOUTS[layout](folder)
    np.testing.assert_array_equal(logits_of(folder), expected)


def test_fp8_gives_the_logits_of_its_dequantised_weights(published, expected, logits_of, build, tmp_path):
    folder, twin = (shutil.copytree(published, tmp_path / name) for name in ("fp8", "dequantised"))
    experts_one_by_one(folder)
    quantise(folder, twin)
    logits = logits_of(folder)
    np.testing.assert_array_equal(logits, logits_of(twin))
    assert not np.array_equal(logits, expected)
    assert build(f"model={folder}", "model.vision=false", *model_table.SHAPES).validation["ok"]
