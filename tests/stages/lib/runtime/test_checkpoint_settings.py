"""A checkpoint's generation_config.json gives the tokens that it gives in transformers, or is refused."""

import json
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline
from stages.errors import InputError, UnsupportedError
from stages.lib.runtime.sampling.checkpoint_settings import CheckpointSettings
from stages.lib.runtime.sampling.sampler import Sampling
from tests.support.checkpoints import resized

PROMPT = np.random.default_rng(0).integers(0, 500, 9).tolist()
FEW_TOKENS = {"suppress_tokens": list(range(24, 500))}
"""A random model seldom repeats itself unless it has few tokens to choose from."""
CASES = {
    "suppress_tokens": lambda plain: {"suppress_tokens": [plain[2], 10**6]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": plain[:2]},
    "repetition_penalty": lambda _: {"repetition_penalty": 1.8},
    "no_repeat_ngram_size=1": lambda _: {"no_repeat_ngram_size": 1},
    "no_repeat_ngram_size=2": lambda _: {"no_repeat_ngram_size": 2},
    "bad_words_ids": lambda plain: {"bad_words_ids": [plain[1:4], plain[8:9], [505]]},
    "a stop token as a bad word": lambda plain: {
        "eos_token_id": [plain[2]],
        "bad_words_ids": [[plain[2]], [plain[0], plain[1]]],
    },
    "a bad word that starts in the prompt": lambda plain: {"bad_words_ids": [[*PROMPT[-2:], plain[0]]]},
    "min_new_tokens": lambda plain: {"eos_token_id": plain[0], "min_new_tokens": 1, "min_length": 30},
    "min_length": lambda plain: {"eos_token_id": plain[0], "min_length": len(PROMPT) + 1},
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return resized("llama", tmp_path_factory.mktemp("checkpoint"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def pack(cli, checkpoint):
    out = checkpoint.parent / "settings-pack"
    assert cli("pack", f"model={checkpoint}", "ctx_len=64", "prefill_seq_len=16", "--out", out).status == 0
    return out


@pytest.fixture
def both(checkpoint, pack, monkeypatch):
    """Gives our program and transformers' greedy answer, for a checkpoint with these settings."""

    def load(settings, **more):
        (checkpoint / "generation_config.json").write_text(json.dumps(settings))
        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        theirs = model.generate(torch.tensor([PROMPT]), max_new_tokens=30, do_sample=False, **more)
        stops = np.ravel(settings.get("eos_token_id", 505)).tolist()
        monkeypatch.setattr(  # This spares a build for each case.
            "stages.lib.runtime.program.CheckpointSettings",
            lambda _, size, __: CheckpointSettings(settings, size, stops),
        )
        return programs.enter_context(pipeline.load_program(pack, threads=1)), theirs[0, 9:].tolist()

    with ExitStack() as programs:
        yield load


def answer(program, count=30, **keywords):
    return program.generate([PROMPT], max_new_tokens=count, ignore_stop=True, **keywords).outputs[0].token_ids


@pytest.mark.parametrize("case", CASES)
def test_the_default_answer_is_the_greedy_one_of_transformers(both, case):
    base = FEW_TOKENS if "repe" in case else {}
    _, plain = both(base)
    drawing = {"do_sample": True, "temperature": 5.0, "typical_p": 0.5, "presence_penalty": 2.0}
    program, theirs = both(base | CASES[case](plain) | drawing)
    assert theirs != plain[: len(theirs)]
    assert answer(program, len(theirs)) == theirs
    assert answer(program, len(theirs), checkpoint_settings=True, temperature=0) == theirs


def test_the_settings_give_way_to_the_caller_s_and_leave_the_model_s_own_figures_alone(both):
    raw, plain = both({})
    _, unpenalised = both(FEW_TOKENS)
    program, theirs = both(FEW_TOKENS | {"repetition_penalty": 1.8})
    assert answer(program, repetition_penalty=1) == unpenalised != theirs
    assert answer(program, len(plain), checkpoint_settings=False) == plain != unpenalised
    np.testing.assert_array_equal(program.logits([PROMPT]), raw.logits([PROMPT]))
    first = [each.generate([PROMPT], max_new_tokens=1, logprobs=3).outputs[0] for each in (program, raw)]
    assert first[0].logprobs[0].top == first[1].logprobs[0].top


def test_the_checkpoint_s_stop_strings_end_the_answer_where_transformers_ends_it(both, checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    _, plain = both({})
    stop = next(text for token in plain[3:] if (text := tokenizer.decode(token)).isalpha())
    program, theirs = both({"stop_strings": stop}, tokenizer=tokenizer)
    assert answer(program) == theirs != plain


def test_sampling_is_on_request_with_the_defaults_of_transformers_and_is_otherwise_noted():
    config = {"do_sample": True, "temperature": 0.6, "presence_penalty": 1.5, "suppress_tokens": [1, 99]}
    settings = CheckpointSettings(config, 9, [])
    assert settings.sampling(True) == Sampling(0.6, top_k=50, presence_penalty=1.5, suppress_tokens=(1,))
    assert settings.sampling(True, temperature=1.0, top_k=0).top_k == 0
    assert settings.sampling(None) == Sampling(suppress_tokens=(1,))
    assert "temperature=0.6, which --checkpoint-settings" in settings.notes(None, {})[0]
    assert settings.notes(True, {}) == settings.notes(None, {"temperature": 0}) == ()
    assert CheckpointSettings({"temperature": 0.6, "num_beams": 1}, 9, []).sampling(True) == Sampling()


@pytest.mark.parametrize(
    ("config", "applied"),
    [
        ({"num_beams": 4}, None),
        ({"forced_eos_token_id": 0}, None),
        ({"sequence_bias": [[[1], 2.0]]}, None),
        ({"typical_p": 0.9, "do_sample": True}, True),
    ],
    ids=str,
)
def test_a_setting_that_programs_lack_is_refused_by_name(config, applied):
    settings = CheckpointSettings(config, 9, [])
    with pytest.raises(UnsupportedError, match=f"sets {next(iter(config))}.*--no-checkpoint-settings"):
        settings.sampling(applied)
    assert settings.sampling(False) == Sampling()


@pytest.mark.parametrize(
    "config",
    [{"repetition_penalty": "high"}, {"suppress_tokens": 3}, {"bad_words_ids": [[]]}, {"stop_strings": 1}],
    ids=str,
)
def test_a_malformed_setting_is_blamed_on_the_file(config):
    with pytest.raises(InputError, match=r"generation_config\.json cannot be applied"):
        CheckpointSettings(config, 9, []).sampling(None)
