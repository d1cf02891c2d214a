import re

import numpy as np
import pytest

from stages.lib.probes import memory
from stages.lib.probes.statistics import TOLERANCE, choice_error
from stages.lib.targets import find_target
from stages.lib.targets.shared import host
from stages.lib.targets.shared.host import HostSession
from stages.reference import tasks as reference_tasks
from tests.support.checkpoints import (
    edit_config,
    miniature,
    read_config,
    read_tensors,
    resized,
    write_tensors,
)

HYBRID = ("model=qwen3_5_moe", "model.layers=3", "model.vision=false", "ctx_len=128")
SMALL_IMAGES = ("image_sizes=[[96,160]]", "prefill_seq_len=16", "ctx_len=512", "model.layers=3")
"""An image has 15 tokens, so it spans two chunks, as the default one does two of the default length."""
IMAGES = {
    "an image that is not square",
    "an image that spans chunks",
    "two images with a whole chunk of text between",
    "an image of every compiled size",
}


@pytest.mark.parametrize(
    "shapes",
    [pytest.param(SMALL_IMAGES, id="small"), pytest.param((), id="default", marks=pytest.mark.exhaustive)],
)
@pytest.mark.parametrize("hw", ["cpu", "ai100"])
@pytest.mark.parametrize("model", ["qwen3_5_moe", "qwen3_vl_moe"])
@pytest.mark.slow
def test_images_are_validated_across_every_boundary(build, model, hw, shapes):
    report = build(f"model={model}", f"hw={hw}", *shapes).validation
    assert set(report["covered"]) >= IMAGES | {"a prompt of more than two chunks", "decode steps"}
    assert report["max_error"] <= TOLERANCE
    assert report["kl_after_images"] <= report["max_kl"]
    assert report["experts"]["reached"] == report["experts"]["total"] > 0


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.slow
def test_rounding_alone_passes_and_both_figures_are_reported(build, precision):
    report = build(*HYBRID, f"precision={precision}").validation
    assert report["max_error"] <= TOLERANCE < report["kl"] < report["max_kl"]
    assert (report["tolerance"], report["noise"]) == (TOLERANCE, None)


def test_square_transposed_experts_validate_although_transformers_misreads_them(build, tmp_path_factory):
    text = read_config(miniature("qwen3_vl_moe", tmp_path_factory.mktemp("usual")))["text_config"]
    text["moe_intermediate_size"] = text["hidden_size"]
    folder = resized("qwen3_vl_moe", tmp_path_factory.mktemp("square"), text_config=text)
    report = build(f"model={folder}", "model.layers=1", "model.vision=false", "ctx_len=32").validation
    assert report["ok"] and "transformers' own reading of the checkpoint's tensors" in report["not_covered"]


def test_mxfp6_is_estimated_and_says_so(build):
    report = build("model=gemma2", "hw=ai100", "precision=mxfp6", "ctx_len=128").validation
    assert report["kl_is_estimate"] and "estimated" in report["summary"]
    assert report["kl"] > 1e-4
    assert "the card's own fp16 arithmetic and compiler" in report["not_covered"]


def test_the_cost_rests_on_2000_tokens_of_several_kinds_and_shows_its_count_and_error(build, monkeypatch):
    monkeypatch.setattr(reference_tasks, "_MINIATURE", 0)
    report = build("model=llama", "precision=int4", "ctx_len=128").validation
    assert report["kl_tokens"] >= 2000 and report["warnings"] == []
    assert set(report["kl_by_kind"]) == {"prose", "code", "chat", "other languages"}
    assert 0 < report["kl_error"] < report["kl"] / 5
    assert f"± {report['kl_error']:.1g} over {report['kl_tokens']} tokens" in report["summary"]


def test_a_cost_over_the_users_budget_fails_although_the_program_is_right(cli):
    ran = cli(*HYBRID, "precision=int4", "validate.max_kl=0.001")
    assert ran.status == 1
    assert "The program is right, but int4 costs KL" in ran.stderr


def test_a_cost_over_the_default_budget_warns_and_names_calibration(cli, tmp_path):
    folder = resized("llama", tmp_path, num_hidden_layers=2, tie_word_embeddings=False)
    tensors = read_tensors(folder)
    tensors["lm_head.weight"] *= 30
    write_tensors(folder, tensors)
    ran = cli(f"model={folder}", "precision=int4", "ctx_len=32")
    assert ran.status == 0
    assert re.search(r"Warning: .* default budget of 0.5. .*quantize.calibration", ran.stdout)


@pytest.mark.parametrize("model", ["llama", "qwen3_moe"])
def test_a_shipped_program_that_strays_from_its_own_weights_fails_by_default(cli, monkeypatch, model):
    run = HostSession.run

    def open_faulty(self, part, options):
        session = HostSession(part.folder, options)
        session.run = lambda *args, **kwargs: {"logits": -run(session, *args, **kwargs)["logits"]}
        return session

    monkeypatch.setattr(type(find_target("cpu")), "open_session", open_faulty)
    ran = cli(f"model={model}", "precision=int8", "ctx_len=17")
    assert ran.status == 1
    assert "from transformers with the same weights" in ran.stderr


def test_a_graph_of_fixed_shapes_gives_a_chunks_logits_in_one_run(build, monkeypatch):
    run, asked = HostSession.run, []

    def watched(self, feeds, **options):
        asked.append(int(feeds.get("num_logits", 1)))
        return run(self, feeds, **options)

    monkeypatch.setattr(HostSession, "run", watched)
    report = build("model=llama", "hw=ai100", "ctx_len=41", "prefill_seq_len=24", "batch_size=3").validation
    assert set(asked) == {1, 8, 24}
    assert report["kl"] < 1e-4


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
@pytest.mark.slow
def test_batches_with_images_are_validated_with_unequal_rows(build, overrides):
    report = build("model=qwen3_vl_moe", *SMALL_IMAGES, *overrides).validation
    assert set(report["covered"]) >= IMAGES | {"unequal rows in a batch", "a second prompt after the first"}


@pytest.mark.parametrize(("ctx_len", "chunk", "gaps"), [(2, 1, 0), (20, 8, 1), (256, 128, 0)])
def test_a_short_context_takes_a_prefix_and_lists_only_gaps_that_it_allows(build, ctx_len, chunk, gaps):
    report = build("model=mistral", f"ctx_len={ctx_len}", f"prefill_seq_len={chunk}").validation
    assert report["not_covered"].count("a prompt of more than two chunks") == gaps
    assert "a prompt of more than two chunks" not in report["covered"]
    assert ("positions past the sliding window of 24" in report["covered"]) == (ctx_len == 256)
    assert 0 < report["kl_tokens"] < 60


def test_a_boundary_that_is_not_crossed_is_shown_with_the_remedy(cli):
    overrides = ("model=llama", "hw=ai100", "ctx_len=512", "comp_ctx_lengths=[400]")
    ran = cli(*overrides, "validate.max_boundary=300")
    assert re.search("Warning: .* past the comp_ctx_lengths entry of 400. .*max_boundary=400", ran.stdout)
    report = cli(*overrides, "--json").json["builds"][0]["validation"]
    assert "positions past the comp_ctx_lengths entry of 400" in report["covered"] and not report["warnings"]


def test_a_vision_model_too_short_for_two_images_validates(build, tmp_path):
    folder = miniature("qwen3_vl_moe", tmp_path)
    edit_config(folder, text_config=read_config(folder)["text_config"] | {"max_position_embeddings": 256})
    report = build(f"model={folder}", "image_sizes=[[64,96]]").validation
    assert "an image of every compiled size" in report["covered"]
    assert "two images with a whole chunk of text between" not in report["not_covered"]


@pytest.mark.parametrize(("model", "is_cut"), [("llama", True), ("gemma4_text", False)])
def test_a_large_model_goes_layer_by_layer_unless_its_layers_share_state(
    build, monkeypatch, tmp_path, model, is_cut
):
    monkeypatch.setattr(memory, "_LARGEST_WHOLE", 0)
    folder = resized(model, tmp_path, num_kv_shared_layers=2)
    assert build(f"model={folder}", "ctx_len=32").validation["layerwise"] == is_cut


def test_the_plan_counts_the_scores_of_attention_over_a_long_context(cli, build):
    build("model=llama", "until=load")

    def planned(*more):
        ran = cli("plan", "model=llama", "hw=ai100", "batch_size=8", "ctx_len=16384", *more, "--json")
        return ran.json["builds"][0]["memory_bytes"]

    scores = 8 * 4 * 128 * 16384 * 4
    assert planned("comp_ctx_lengths=[]", "hw.attention_block_size=0") > 8 * scores > planned() > 2**30


def test_running_out_of_memory_gives_advice_and_not_the_allocators_words(cli, monkeypatch):
    def exhausted(*_):
        raise RuntimeError("BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer")

    monkeypatch.setattr(host.ort.InferenceSession, "run_with_iobinding", exhausted)
    ran = cli("model=llama", "ctx_len=19")
    assert ran.status == 1
    assert "out of memory. A smaller ctx_len" in ran.stderr and "BFCArena" not in ran.stderr


def test_only_a_near_tie_excuses_another_expert():
    scores = np.float32([[0.5, 0.2, 0.199999, 0.1]] * 2)
    errors = choice_error(np.array([[0, 2], [0, 3]]), np.array([[0, 1]] * 2), scores)
    assert errors[0] < TOLERANCE < errors[1] == pytest.approx(0.2)


def test_a_program_for_a_larger_machine_is_validated_on_this_one(cli, tmp_path, monkeypatch):
    folder = resized("llama", tmp_path, num_hidden_layers=1, max_position_embeddings=2**20)
    monkeypatch.setattr("stages.lib.runtime.state.budget.usable_memory", lambda: 2**24)
    model = f"model={folder}", f"ctx_len={2**20}"
    assert cli(*model).status == 0
    assert "one request of 1048576 tokens" in cli("generate", *model, "--token-ids=5").stderr
