import numpy as np
import pytest

from stages.lib.probes.statistics import divergence
from stages.validate.measures import TOLERANCE, is_near_tie

HYBRID = ("model=qwen3_5_moe", "model.vision=false", "ctx_len=512")
IMAGES = {
    "an image that is not square",
    "an image that spans chunks",
    "two images with a whole chunk of text between",
    "an image of every compiled size",
}


@pytest.mark.parametrize("hw", ["cpu", "ai100"])
@pytest.mark.parametrize("model", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_images_are_validated_across_every_boundary(build, model, hw):
    report = build(f"model={model}", f"hw={hw}").validation
    assert set(report["covered"]) >= IMAGES | {"a prompt of more than two chunks", "decode steps"}
    assert report["max_error"] <= TOLERANCE
    assert report["kl_after_images"] <= report["max_kl"]
    assert report["experts"]["reached"] == report["experts"]["total"] > 0


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_rounding_alone_passes_and_both_figures_are_reported(build, precision):
    report = build(*HYBRID, f"precision={precision}").validation
    assert report["max_error"] <= TOLERANCE < report["kl"] < report["max_kl"]


def test_mxfp6_is_estimated_and_says_so(build):
    report = build("model=gemma2", "hw=ai100", "precision=mxfp6", "ctx_len=128").validation
    assert report["kl_is_estimate"] and "estimated" in report["summary"]
    assert report["kl"] > 1e-4
    assert "the card's own fp16 arithmetic and compiler" in report["not_covered"]


def test_a_cost_over_the_budget_fails_although_the_program_is_right(cli):
    ran = cli(*HYBRID, "precision=int4", "validate.max_kl=0.001")
    assert ran.status == 1
    assert "The program is right, but int4 costs KL" in ran.stderr


def test_layer_by_layer_measures_the_same_cost_as_the_whole(build):
    whole = build(*HYBRID, "precision=int4").validation
    layers = build(*HYBRID, "precision=int4", "validate.layerwise=true").validation
    assert (whole["layerwise"], layers["layerwise"]) == (False, True)
    assert "one layer at a time" in layers["summary"]
    assert layers["kl"] == pytest.approx(whole["kl"], rel=0.05)
    assert layers["experts"] == whole["experts"]


@pytest.mark.parametrize(
    "overrides",
    [
        ("hw=cpu", "full_batch_size=3", "mode=disaggregated"),
        ("hw=ai100", "batch_size=2", "mode=disaggregated", "validate.layerwise=true"),
    ],
    ids=" ".join,
)
def test_batches_with_images_are_validated_with_unequal_rows(build, overrides):
    report = build("model=qwen3_vl_moe", "ctx_len=1024", *overrides).validation
    assert set(report["covered"]) >= IMAGES | {"unequal rows in a batch", "a second prompt after the first"}


@pytest.mark.parametrize(("ctx_len", "chunk"), [(2, 1), (20, 8)])
def test_a_short_context_takes_a_prefix_and_says_what_it_missed(build, ctx_len, chunk):
    report = build("model=mistral", f"ctx_len={ctx_len}", f"prefill_seq_len={chunk}").validation
    assert "a prompt of more than two chunks" in report["not_covered"]
    assert 0 < report["kl_tokens"] < 60


def test_only_a_near_tie_excuses_another_expert():
    scores = np.float32([[0.5, 0.2, 0.199999, 0.1]] * 2)
    assert is_near_tie(np.array([[0, 2], [0, 3]]), np.array([[0, 1]] * 2), scores).tolist() == [True, False]


def test_divergence_is_measured_from_the_original():
    original, actual = np.log([[0.9, 0.1]]), np.log([[0.5, 0.5]])
    assert divergence(actual, original) == pytest.approx(0.9 * np.log(1.8) + 0.1 * np.log(0.2))
