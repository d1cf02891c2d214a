"""Programs against one uncached pass of transformers, at the lengths where exports break."""

from functools import cache

import numpy as np
import pytest

import pipeline
from stages.lib.probes.statistics import TOLERANCE, relative_error
from tests.support.checkpoints import edit_config, miniature, one_pass, pretrained, short_hybrid
from tests.support.matrices import matrix

pytestmark = pytest.mark.parametrize("hw", ["cpu", "ai100"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda model_type: miniature(model_type, tmp_path_factory.mktemp("checkpoint")))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return short_hybrid(tmp_path_factory.mktemp("hybrid"))


transformers_model = cache(pretrained)


def expected_logits(folder, ids):
    return one_pass(transformers_model(folder), ids)


def prompt(length):
    return np.random.RandomState(length).randint(20, 400, length).tolist()


def open_program(build, folder, hw, *overrides):
    built = build(
        f"model={folder}", f"hw={hw}", "model.vision=false", "ctx_len=512", "until=compile", *overrides
    )
    return pipeline.load_program(built.step("compile", "lang").path, threads=1)


def assert_prompts_match(program, folder, lengths):
    rows = [prompt(length) for length in lengths]
    expected = np.stack([expected_logits(folder, row)[-1] for row in rows])
    np.testing.assert_array_less(relative_error(program.logits(rows), expected), TOLERANCE)


def assert_decoding_matches(program, folder, length, steps):
    row = prompt(length)
    new = program.generate([row], max_new_tokens=steps, ignore_stop=True).outputs[0].token_ids
    assert list(new) == expected_logits(folder, [*row, *new])[length - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("chunk", "batch_size"), matrix([8, 64, 128], [1, 5], always=[(8, 1), (64, 5), (128, 1)])
)
@pytest.mark.slow
def test_hybrid_state_carries_over_chunks_and_ignores_padding(build, hybrid, hw, chunk, batch_size):
    with open_program(build, hybrid, hw, f"prefill_seq_len={chunk}", f"batch_size={batch_size}") as program:
        assert_prompts_match(program, hybrid, [3 * chunk + 5, 1, chunk - 1, chunk, chunk + 1])


def test_a_chunk_that_is_no_multiple_of_the_delta_rules_block(build, hybrid, hw):
    with open_program(build, hybrid, hw, "prefill_seq_len=150") as program:
        assert_prompts_match(program, hybrid, [149, 310])
        assert_decoding_matches(program, hybrid, 151, 12)


@pytest.mark.parametrize(
    ("model_type", "chunk"), matrix(["mistral", "gemma2"], [8, 64], always=[("mistral", 64), ("gemma2", 8)])
)
def test_prompts_chunks_and_steps_past_the_sliding_window(build, checkpoint, hw, model_type, chunk):
    folder = checkpoint(model_type)
    window = transformers_model(folder).config.sliding_window
    assert 8 < window < 64
    with open_program(build, folder, hw, f"prefill_seq_len={chunk}") as program:
        assert_prompts_match(program, folder, [window - 1, window, window + 1, 64, 65, 128, 150])
        assert_decoding_matches(program, folder, window - 5, 2 * window)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "yarn", "factor": 16.0},
        {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
    ids=["yarn", "llama3"],
)
def test_scaled_rope_on_both_sides_of_the_original_context(build, tmp_path, hw, scaling):
    rope = scaling | {"original_max_position_embeddings": 32}
    folder = edit_config(miniature("llama", tmp_path), rope_scaling=rope, max_position_embeddings=512)
    assert transformers_model(folder).config.rope_parameters["rope_type"] == scaling["rope_type"]
    with open_program(build, folder, hw) as program:
        assert_prompts_match(program, folder, [31, 33, 500])
        assert_decoding_matches(program, folder, 25, 20)


def test_the_context_can_be_filled_to_its_end(build, checkpoint, hw):
    folder = checkpoint("llama")
    with open_program(build, folder, hw, "prefill_seq_len=100") as program:
        assert_prompts_match(program, folder, [511, 3])
