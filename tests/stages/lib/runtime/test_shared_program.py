"""Built programs under several requests at once and over several turns."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Event

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline
from tests.support.checkpoints import miniature

CTX_LEN = 160
MODELS = {"dense": ("llama", 1), "hybrid": ("qwen3_5", 3)}
"""The model type, and the fewest layers that have each kind of its state."""
PROMPTS = [np.random.default_rng(length).integers(0, 500, length).tolist() for length in (21, 1, 8, 30, 5)]
SETTINGS = {"eos_token_id": 507}
REWRITING_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n{{ '<think>' }}"
)
"""Like Qwen's, it opens an answer with words that it leaves out of the history."""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def write(kind):
        folder = miniature(MODELS[kind][0], tmp_path_factory.mktemp(kind))
        (folder / "generation_config.json").write_text(json.dumps(SETTINGS))
        (folder / "chat_template.jinja").write_text(REWRITING_TEMPLATE)
        return folder

    return write


@pytest.fixture(scope="module")
def compiled(build, checkpoint):
    @cache
    def compile(kind, *overrides):
        model = (f"model={checkpoint(kind)}", f"model.layers={MODELS[kind][1]}", "model.vision=false")
        shapes = ("full_batch_size=3", "prefill_seq_len=8", f"ctx_len={CTX_LEN}")
        return build(*model, *shapes, "until=compile", *overrides).step("compile").path

    return compile


@pytest.fixture
def dense(compiled):
    with pipeline.load_program(compiled("dense"), threads=1) as program:
        yield program


@pytest.fixture(scope="module")
def original(checkpoint):
    return AutoModelForCausalLM.from_pretrained(checkpoint("dense"), dtype=torch.float32, num_hidden_layers=1)


def tokens(program, prompts, count=10, **options):
    generation = program.generate(prompts, max_new_tokens=count, ignore_stop=True, **options)
    return [output.token_ids for output in generation.outputs]


@pytest.mark.parametrize("kind", MODELS)
def test_a_second_turn_prefills_only_what_follows_the_first_question(compiled, checkpoint, kind):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint(kind))
    asked = "<|im_start|>user\nWhat is a build system?<|im_end|>"
    messages = [{"role": "user", "content": "What is a build system?"}]
    with pipeline.load_program(compiled(kind), threads=1) as program:
        (first,) = program.generate(messages, max_new_tokens=6).outputs
        tokens(program, PROMPTS)  # These take every slot.
        messages += [{"role": "assistant", "content": "A tool."}, {"role": "user", "content": "Why?"}]
        second, anew = (
            program.generate(messages, max_new_tokens=6, reuse_prefix=reuse).outputs[0]
            for reuse in (True, False)
        )
        assert 0 < program.load.snapshot_bytes <= program.snapshot_limit
        program.snapshot_limit = 0
        assert program.load.snapshot_bytes == 0
    cached = len(tokenizer.encode(asked))
    assert [output.cached_tokens for output in (first, second, anew)] == [0, cached, 0]
    assert second == anew
    assert second.prompt_tokens == len(tokenizer.apply_chat_template(messages)["input_ids"])


def test_threads_that_share_a_program_each_get_their_own_answer(dense):
    def work(prompt):
        return tokens(dense, [prompt], 20, temperature=1.0), dense.logits([prompt]).argmax()

    expected = [work(prompt) for prompt in PROMPTS]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, PROMPTS * 4)) == expected * 4
    assert (dense.load.running, dense.load.waiting) == (0, 0)


def test_closing_a_program_under_its_callers_gives_each_a_clean_error(dense):
    started = Event()

    def work(_):
        while True:
            tokens(dense, PROMPTS, 100, on_text=lambda *_: started.set())

    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(work, number) for number in range(3)]
        assert started.wait(60)
        dense.close()
        for call in calls:
            with pytest.raises(pipeline.InputError, match="closed"):
                call.result(60)


def test_an_interrupted_call_leaves_nothing_running(dense, monkeypatch):
    def interrupt(index, text):
        raise KeyboardInterrupt

    submit, submitted = dense.submit, []
    monkeypatch.setattr(dense, "submit", lambda *a, **k: submitted.extend(submit(*a, **k)) or submitted)
    with pytest.raises(KeyboardInterrupt):
        tokens(dense, PROMPTS * 20, 100, on_text=interrupt)
    assert submitted[-1].wait().finish_reason == "cancelled"
    assert (dense.load.running, dense.load.waiting) == (0, 0)


@pytest.mark.parametrize(
    ("prompts", "options"),
    [
        *((None, {}), (b"Hi", {}), ([None], {}), ([b"Hi"], {})),
        *(("Hi", {"max_new_tokens": count}) for count in (2.5, 0, -1, "3", CTX_LEN)),
        *(("Hi", {"stop": stop}) for stop in ("", [""], 3, [b"x"])),
        *(("Hi", {"logprobs": -1}), ("Hi", {"temperature": "hot"}), ("Hi", {"logit_bias": {512: 1}})),
    ],
    ids=str,
)
def test_input_that_cannot_be_served_is_an_input_error(dense, prompts, options):
    with pytest.raises(pipeline.InputError):
        dense.generate(prompts, **options)


def test_a_sample_depends_on_the_seed_and_the_prompt_s_place_and_on_nothing_else(dense):
    first, second = tokens(dense, PROMPTS[:2], temperature=1.0, seed=5)
    assert tokens(dense, PROMPTS[:1], temperature=1.0, seed=5) == [first]
    assert tokens(dense, [PROMPTS[3], PROMPTS[1], PROMPTS[2]], temperature=1.0, seed=5)[1] == second
    assert tokens(dense, PROMPTS[1:2], temperature=1.0, seed=5) != [second]
    assert len({str(tokens(dense, PROMPTS[:1], temperature=2.0, seed=None)) for _ in range(3)}) == 3


def test_log_probabilities_are_those_of_transformers(dense, original):
    (output,) = dense.generate(PROMPTS[:1], max_new_tokens=4, logprobs=0, prompt_logprobs=1).outputs
    ids = torch.tensor(PROMPTS[0] + output.token_ids)
    with torch.no_grad():
        expected = original(ids[None]).logits[0, :-1].log_softmax(-1)
    found = [each.logprob for each in output.prompt_logprobs + output.logprobs]
    np.testing.assert_allclose(found, expected.gather(1, ids[1:, None])[:, 0], atol=1e-4)
    assert [each.top[0][0] for each in output.prompt_logprobs] == expected.argmax(-1)[:20].tolist()
