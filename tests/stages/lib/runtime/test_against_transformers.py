"""However a sequence is split, kept and restored, it gets the logits of one uncached pass of transformers."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import pipeline
from stages.lib.probes.statistics import TOLERANCE, relative_error
from stages.lib.runtime.spans import Span
from stages.lib.runtime.state.kinds import Window
from tests.stages.lib.runtime.histories import play
from tests.support.checkpoints import miniature, one_pass, pretrained, resized, short_hybrid

CHUNK, CTX_LEN = 8, 72
MODELS = {
    "dense": "llama",
    "windowed": "gemma2",
    "hybrid": "qwen3_5_moe",
    "hybrid without experts": "qwen3_5",
}
SINGLE, BATCH, SLOTS = "batch_size=1", "batch_size=3", "full_batch_size=2"
SPLIT = f"{SLOTS} mode=disaggregated"
CASES = [("dense", SLOTS), ("windowed", BATCH), ("hybrid", SINGLE), ("hybrid", BATCH), ("hybrid", SPLIT)]
BLOCKS = f"hw=ai100 {SLOTS} comp_ctx_lengths=[21,40] hw.attention_block_size=27"
LONG_ROPE = {"num_hidden_layers": 2, "original_max_position_embeddings": 20}
OTHER_STATES = {
    "n-grams and an indexer": ("qwen4_moe_text", {}, BLOCKS),
    "Mamba-2": ("mamba2", {"num_hidden_layers": 1}, f"hw=ai100 {SLOTS}"),
    "LongRoPE on cpu": ("phi3", LONG_ROPE, BATCH),
    "LongRoPE on ai100": ("phi3", LONG_ROPE, f"hw=ai100 {SLOTS}"),
}
CARD_TOLERANCE = 2e-2
"""The stand-in card rounds every state to fp16 after each run."""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def write(kind):
        parent = tmp_path_factory.mktemp("checkpoint")
        folder = short_hybrid(parent, MODELS[kind]) if "hybrid" in kind else miniature(MODELS[kind], parent)
        model = pretrained(folder)
        assert kind != "windowed" or CHUNK < model.config.sliding_window < CTX_LEN / 2
        return folder, model

    return write


def compiled(build, folder, *overrides, chunk=CHUNK):
    shapes = (f"prefill_seq_len={chunk}", f"ctx_len={CTX_LEN}")
    built = build(f"model={folder}", "model.vision=false", *shapes, "until=compile", *overrides)
    return built.step("compile").path


def assert_histories_match(program, model, tolerance, examples):
    def check(pieces, logits):
        ids = np.concatenate([piece.token_ids for piece in pieces])
        expected = one_pass(model, ids)[-len(logits) :]
        np.testing.assert_array_less(relative_error(logits, expected), tolerance)

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(st.data())
    def history(data):
        random = np.random.default_rng(data.draw(st.integers(0, 2**16), "seed"))

        def draw_span(pieces, room):
            length = data.draw(st.just(1) | st.integers(2, 3 * CHUNK + 1), "tokens")
            return Span(random.integers(20, 400, min(length, room)))

        play(data, program._sequences, draw_span, check)

    history()


@pytest.mark.parametrize("hw", ["cpu", "ai100"])
@pytest.mark.parametrize(("kind", "layout"), CASES)
@pytest.mark.slow
def test_any_history_gives_the_logits_of_one_pass(build, checkpoint, kind, hw, layout):
    folder, model = checkpoint(kind)
    path = compiled(build, folder, f"hw={hw}", *layout.split())
    with pipeline.load_program(path, threads=1) as program:
        assert_histories_match(program, model, TOLERANCE, examples=4)


def test_any_history_gives_them_with_every_form_of_a_long_context(build, checkpoint):
    """The chunk is longer than the window, so that one run can go all the way around it."""
    folder, model = checkpoint("windowed")
    forms = ("comp_ctx_lengths=[20,40]", "hw.attention_block_size=16", "hw.num_devices=4")
    path = compiled(build, folder, "hw=ai100", SLOTS, *forms, chunk=28)
    with pipeline.load_program(path, threads=1) as program:
        assert Window(model.config.sliding_window) in program.sequences.allocator.kinds
        assert_histories_match(program, model, TOLERANCE, examples=4)


@pytest.mark.parametrize("case", OTHER_STATES)
@pytest.mark.slow
def test_any_history_gives_them_with_the_other_kinds_of_state(build, tmp_path, case):
    model_type, fields, overrides = OTHER_STATES[case]
    folder = resized(model_type, tmp_path, **fields)
    model = pretrained(folder)
    with pipeline.load_program(compiled(build, folder, *overrides.split()), threads=1) as program:
        assert_histories_match(program, model, TOLERANCE, examples=3)


@pytest.mark.parametrize("layout", [BATCH, SPLIT])
@pytest.mark.slow
def test_any_history_gives_them_on_the_stand_in_card(build, checkpoint, sdk, layout):
    """The model has no experts, whose choice a rounded state could flip."""
    folder, model = checkpoint("hybrid without experts")
    path = compiled(build, folder, "hw=ai100", f"hw.sdk_root={sdk.root}", *layout.split())
    sdk.plug_in()
    with pipeline.load_program(path, sdk_root=str(sdk.root)) as program:
        assert program.runner == "Cloud AI 100 (device 0)"
        assert_histories_match(program, model, CARD_TOLERANCE, examples=3)


def test_generation_crosses_longrope_s_original_context_as_transformers_does(build, tmp_path):
    """The prompts share a beginning, which is cached with one set of factors and wanted with the other."""
    folder = resized("phi3", tmp_path, **LONG_ROPE)
    model = pretrained(folder)
    with pipeline.load_program(compiled(build, folder, BATCH), threads=1) as program:
        for prompt in (list(range(100, 130)), list(range(100, 116))):
            (output,) = program.generate([prompt], max_new_tokens=10, ignore_stop=True).outputs
            expected = model.generate(torch.tensor([prompt]), max_new_tokens=10, eos_token_id=None)
            assert list(output.token_ids) == expected[0, len(prompt) :].tolist()
