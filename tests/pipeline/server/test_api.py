"""The endpoints, through the `openai` package, on a miniature."""

import base64
import io
import json
import math

import jsonschema
import pytest
import torch
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline
from tests.pipeline.server.qwen import TOOLS, tool, write_checkpoint
from tests.pipeline.server.running import in_thread

HELLO = [{"role": "user", "content": "Hello there"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["a", "é"]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


def chat(server, messages=HELLO, **fields):
    return server.client.chat.completions.create(
        model="tiny", messages=messages, **{"max_tokens": 12} | fields
    )


def streamed_chat(server, messages=HELLO, **fields):
    """The answer as the package's own helper puts it together."""
    options = {"max_tokens": 12, "stream_options": {"include_usage": True}} | fields
    with server.client.chat.completions.stream(model="tiny", messages=messages, **options) as stream:
        return stream.until_done().current_completion_snapshot


def complete(server, prompt="Hello there", **fields):
    return server.client.completions.create(model="tiny", prompt=prompt, **fields)


def script(steer, program, text):
    ids = [*program.codec.encode(text), program.stop_token_ids[0]]
    steer(program, lambda step, logits: logits.__setitem__(ids[step], 1e4))
    return len(ids)


@pytest.fixture(scope="module")
def original(checkpoint):
    folder = checkpoint("json")
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(
        folder
    )


def test_responses_have_the_types_of_the_openai_package(server):
    fields = {"max_tokens": 5, "n": 2, "seed": 1, "stream_options": {"include_usage": True}}
    asked = {"messages": HELLO, "logprobs": True, "top_logprobs": 2, **fields}
    ChatCompletion.model_validate(server.fetch("/v1/chat/completions", asked)[1], strict=True)
    *events, done, end = server.fetch("/v1/chat/completions", asked | {"stream": True})[1].split("\n\n")
    chunks = [
        ChatCompletionChunk.model_validate_json(each.removeprefix("data: "), strict=True) for each in events
    ]
    assert (done, end, len({chunk.id for chunk in chunks})) == ("data: [DONE]", "", 1)
    assert [bool(chunk.usage) for chunk in chunks] == [not chunk.choices for chunk in chunks]
    assert chunks[-1].usage.completion_tokens == 10
    Completion.model_validate(
        server.fetch("/v1/completions", {"prompt": "a", "logprobs": 2, **fields})[1], strict=True
    )
    assert [Model.model_validate(each).id for each in server.fetch("/v1/models")[1]["data"]] == ["tiny"]
    assert server.client.models.retrieve("tiny").max_model_len == 256


@pytest.mark.parametrize("ask", [chat, streamed_chat])
def test_a_chat_gets_transformers_tokens_and_log_probabilities(server, original, ask):
    model, tokenizer = original
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")
    expected = model.generate(
        **prompt, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    best = torch.cat(expected.logits).log_softmax(-1).topk(3)

    answer = ask(server, temperature=0, logprobs=True, top_logprobs=3)
    (choice,), entries = answer.choices, answer.choices[0].logprobs.content
    assert (choice.message.content, choice.finish_reason) == (
        tokenizer.decode(best.indices[:, 0], True),
        "length",
    )
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (prompt["input_ids"].shape[1], 12)
    assert (
        bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace")
        == choice.message.content
    )
    tops = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in entries])
    torch.testing.assert_close(tops, best.values, atol=1e-4, rtol=0)


def test_a_seed_repeats_its_answers_streamed_or_not_and_none_does_not(server):
    def texts(ask, **fields):
        return [choice.message.content for choice in ask(server, n=3, **fields).choices]

    first = texts(chat, seed=-7)
    assert len(set(first)) == 3
    assert first == texts(streamed_chat, seed=-7) != texts(chat, seed=8)
    assert texts(chat) != texts(chat)


@pytest.mark.parametrize(
    "fields", [{"top_p": 0}, {"extra_body": {"top_k": 1}}, {"extra_body": {"min_p": 1, "top_k": -1}}], ids=str
)
def test_a_narrow_filter_is_greedy(server, fields):
    assert complete(server, **fields).choices[0].text == complete(server, temperature=0).choices[0].text


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties_and_biases_are_those_of_the_python_api(server, program, penalty):
    expected = program.generate(
        "Hello there", chat=False, max_new_tokens=80, **{penalty: -2 + 2.1 * ("rep" in penalty)}
    )
    fields = {"temperature": 0, "max_tokens": 80}
    penalised = (
        complete(server, **fields, extra_body={penalty: -2 + 2.1 * ("rep" in penalty)}).choices[0].text
    )
    assert expected.outputs[0].text == penalised != complete(server, **fields).choices[0].text
    assert (
        complete(server, max_tokens=3, logit_bias={str(program.codec.encode("x")[0]): 100}).choices[0].text
        == "xxx"
    )


def test_the_checkpoint_says_how_to_sample_under_the_fields_of_a_request(build, original, tmp_path):
    model, tokenizer = original
    ids = torch.tensor([tokenizer.encode("Hello there")])

    def greedy(**settings):
        return model.generate(ids, max_new_tokens=60, do_sample=False, **settings)[0, ids.shape[1] :].tolist()

    def answer(server, **fields):
        return complete(server, max_tokens=60, extra_body=fields).choices[0].text

    rules = {"repetition_penalty": 1.8, "suppress_tokens": greedy()[:1]}
    plain, ruled, suppressed = (
        tokenizer.decode(greedy(**each), True) for each in ({}, rules, rules | {"repetition_penalty": 1.0})
    )
    assert len({plain, ruled, suppressed}) == 3
    file = (folder := write_checkpoint("json", tmp_path)) / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | rules | {"do_sample": True, "top_k": 1}))
    built = build(f"model={folder}", "ctx_len=256", "until=compile")
    with pipeline.load_program(built.step("compile", "lang").path, threads=1) as program:
        with in_thread(program) as server:
            assert answer(server) == answer(server, temperature=0) == ruled != answer(server, top_k=0, seed=0)
            assert answer(server, repetition_penalty=1) == suppressed
        with in_thread(program, checkpoint_settings=False) as server:
            assert answer(server, temperature=0) == plain != answer(server, seed=0)


def test_an_answer_ends_at_a_stop_string_a_stop_token_or_the_end_of_the_context(server, program, steer):
    answer = complete(server, [1] * 250, extra_body={"ignore_eos": True})
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", 256)
    tokens = script(steer, program, "one, two. three")
    pieces = [chunk.choices[0] for chunk in complete(server, stop=["o. t"], stream=True)]
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == ("one, tw", "stop")
    answer = chat(server, max_tokens=None, logprobs=True)
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("stop", tokens)
    assert "".join(entry.token for entry in answer.choices[0].logprobs.content) == "one, two. three"


def test_an_echo_scores_each_prompt_as_transformers_does(server, original):
    model, tokenizer = original
    prompts = ["Il était une fois", "the end"]
    answer = complete(server, prompts, n=2, echo=True, logprobs=1, max_tokens=0)
    assert [choice.text for choice in answer.choices] == [prompts[0], prompts[0], prompts[1], prompts[1]]
    assert answer.usage.total_tokens == sum(len(tokenizer.encode(prompt)) for prompt in prompts)
    for choice in answer.choices:
        encoded = tokenizer(choice.text, return_tensors="pt", return_offsets_mapping=True)
        ids, scores = encoded["input_ids"], choice.logprobs
        expected = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
        assert scores.token_logprobs == [None, *(pytest.approx(each, abs=1e-4) for each in expected)]
        assert [
            top[token] for top, token in zip(scores.top_logprobs[1:], scores.tokens[1:], strict=True)
        ] == scores.token_logprobs[1:]
        assert all(
            choice.text.startswith(token, at) or token.startswith("bytes:")
            for token, at in zip(scores.tokens, scores.text_offset, strict=True)
        )


def test_a_streamed_completion_adds_up_to_the_whole_one(server):
    fields = {"prompt": [5, 6, 7], "echo": True, "logprobs": 2, "seed": 3}
    (whole,), pieces = (
        complete(server, **fields).choices,
        [c.choices[0] for c in complete(server, stream=True, **fields)],
    )
    assert "".join(piece.text for piece in pieces) == whole.text
    for name in ("tokens", "text_offset"):
        assert [each for piece in pieces for each in getattr(piece.logprobs, name)] == getattr(
            whole.logprobs, name
        )
    assert len(whole.logprobs.tokens) == 3 + 16


@pytest.mark.slow
def test_the_harness_client_gets_the_scores_of_transformers(server, checkpoint, original, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    model, tokenizer = original
    where = {"base_url": f"{server.url}/v1/completions", "tokenizer": str(checkpoint("json"))}
    client = LocalCompletionsAPI(
        model="tiny", tokenizer_backend="huggingface", batch_size=2, max_length=256, **where
    )
    pairs = [("The sky is", " blue"), ("One and one make", " two, not three")]
    scores = client.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    for (context, ending), (score, _) in zip(pairs, scores, strict=True):
        ids, start = torch.tensor([tokenizer.encode(context + ending)]), len(tokenizer.encode(context))
        expected = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[start - 1 :].sum()
        assert math.isclose(score, expected.item(), abs_tol=1e-3)
    asked = Instance("generate_until", {}, ("The sky is", {"until": ["\n\n"], "max_gen_toks": 8}), 0)
    ids = torch.tensor([tokenizer.encode("The sky is")])
    expected = model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
    assert client.generate_until([asked]) == [tokenizer.decode(expected, True)]


@pytest.mark.slow
def test_100_sampled_answers_follow_their_schema_or_end_for_length(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
    fields = {"n": 100, "seed": 0, "max_tokens": 42, "reasoning_effort": "none"}
    choices = chat(server, response_format=wanted, **fields).choices
    finished = [choice.message.content for choice in choices if choice.finish_reason != "length"]
    for text in finished:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert 30 < len(set(finished)) < len(choices) == 100


CALLS = {
    "json": "<think>\nHm.\n</think>\n\nOne moment.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "1", "days": 1}}\n</tool_call>\n'
    '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    "xml": "Hm.\n</think>\n\nOne moment.\n\n<tool_call>\n<function=weather>\n"
    "<parameter=city>\n1\n</parameter>\n<parameter=days>\n1\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=now>\n</function>\n</tool_call>",
}


@pytest.mark.parametrize("ask", [chat, streamed_chat])
@pytest.mark.parametrize("format", CALLS)
def test_reasoning_and_calls_are_parsed_out_and_can_be_sent_back(served, steer, format, ask):
    program, server = served(format)
    script(steer, program, CALLS[format])
    answer = ask(server, tools=TOOLS, max_tokens=200)
    message, calls = answer.choices[0].message, answer.choices[0].message.tool_calls
    assert (message.reasoning_content, message.content) == ("Hm.", "One moment.")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        ("weather", {"city": "1", "days": 1}),
        ("now", {}),
    ]
    assert (answer.choices[0].finish_reason, len({call.id for call in calls})) == ("tool_calls", 2)
    thought = CALLS[format].partition("\n\n")[0]
    assert answer.usage.completion_tokens_details.reasoning_tokens == len(program.codec.encode(thought))

    history = [*HELLO, message.model_dump(), {"role": "tool", "tool_call_id": calls[0].id, "content": "Rain"}]
    rendered = program.codec.render(pipeline.Conversation(history, TOOLS))
    assert "<think>Hm.</think>" in rendered and "<tool_call>" in rendered
    assert ask(server, history, tools=TOOLS, max_tokens=1).usage.prompt_tokens == len(
        program.codec.encode(rendered)
    )


@pytest.mark.parametrize("format", CALLS)
def test_a_named_function_is_called_even_by_random_weights(served, format):
    function = tool(
        strict=True, parameters=SCHEMA | {"properties": SCHEMA["properties"] | {"name": {"enum": ["7", "b"]}}}
    )
    fields = {
        "max_tokens": 200,
        "n": 4,
        "seed": 0,
        "extra_body": {"chat_template_kwargs": {"enable_thinking": False}},
    }
    named = {"type": "function", "function": {"name": "weather"}}
    for choice in chat(served(format)[1], tools=[function, TOOLS[1]], tool_choice=named, **fields).choices:
        (call,) = choice.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), function["function"]["parameters"])
        assert (call.function.name, choice.message.content) == ("weather", None)


def second_turn(server):
    """Return the usage of two turns. The first answer is all X, so that its text gives its tokens again."""
    question = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Why is the sky blue? " * 3},
    ]
    first = chat(server, question, logit_bias={"55": 100})
    history = [*question, first.choices[0].message, {"role": "user", "content": "And at night?"}]
    return first.usage, streamed_chat(server, history).usage


def assert_only_the_new_turn_was_computed(first, second):
    assert first.total_tokens - 16 <= second.prompt_tokens_details.cached_tokens < second.prompt_tokens


def test_a_second_turn_shows_its_cached_tokens(server):
    before = server.metric("cached_tokens_total")
    usages = second_turn(server)
    assert_only_the_new_turn_was_computed(*usages)
    cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert server.metric("cached_tokens_total") - before == cached


def test_guesses_are_counted_in_the_usage_and_the_metrics(server, program):
    names = "draft_tokens", "accepted_tokens"
    before = [server.metric(f"{name}_total") for name in names]
    details = complete(server, [70] * 20, max_tokens=30, logit_bias={70: 100}).usage.completion_tokens_details
    counts = [getattr(details, name) for name in names]
    assert all(counts) == bool(program.speculation)
    assert [server.metric(f"{name}_total") - was for name, was in zip(names, before, strict=True)] == counts


@pytest.mark.slow
def test_a_hybrid_model_caches_its_turns_and_sees_images(build):
    built = build("model=qwen3_5", "ctx_len=256", "image_sizes=[[64,96]]", "until=compile")
    with (
        pipeline.load_program(built.step("compile", "lang").path, threads=1) as program,
        in_thread(program) as server,
    ):
        assert_only_the_new_turn_was_computed(*second_turn(server))
        texts = []
        for colour in ("teal", "red"):
            Image.new("RGB", (96, 64), colour).save(file := io.BytesIO(), "PNG")
            url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
            text = {"type": "text", "text": "What is it?"}
            asked = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}]
            texts.append(chat(server, asked, temperature=0).choices[0].message.content)
            same = [{"role": "user", "content": [{"type": "image", "image": file.getvalue()}, text]}]
            assert texts[-1] == program.generate(same, max_new_tokens=12, reuse_prefix=False).outputs[0].text
        assert texts[0] != texts[1]
