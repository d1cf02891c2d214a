"""Bad requests, limits, clients that leave, and failures."""

import base64
import io
import json
import socket
import threading

import openai
import pytest
from openai.types import ErrorObject
from PIL import Image

from pipeline.server.access import Access
from pipeline.server.limits import Limits
from stages.errors import StageError
from tests.pipeline.server.qwen import TOOLS
from tests.pipeline.server.running import PATIENCE_S, in_thread, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
LONG = {"prompt": "a", "max_tokens": 250, "ignore_eos": True}
CHAIN = {str(link): {"properties": {"a": {"$ref": f"#/$defs/{link + 1}"}}} for link in range(200)}


def with_images(*urls):
    return {
        "messages": [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}
        ]
    }


def png(side, **metadata):
    Image.new("1", (side, side)).save(file := io.BytesIO(), "PNG", **metadata)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def under(schema):
    return HELLO | {
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    }


def refusal(server, path, body=None, **headers):
    status, document = server.fetch(path, body, **headers)
    return status, ErrorObject.model_validate(document["error"], strict=True)


BAD = {
    "not JSON": (CHAT, b"{", 400, "not JSON"),
    "not UTF-8": (CHAT, b'{"model": "\xff"}', 400, "not JSON"),
    "half a character": (COMPLETIONS, b'{"prompt": "\\ud800"}', 400, "not JSON"),
    "too deep": (CHAT, b"[" * 5000, 400, "nested more than 100 deep"),
    "NaN": (COMPLETIONS, b'{"prompt": "a", "temperature": NaN}', 400, "not JSON"),
    "a list": (CHAT, b"[]", 400, "must be a JSON object"),
    "no messages": (CHAT, {"messages": []}, 400, "messages"),
    "no content": (CHAT, {"messages": [{"role": "user"}]}, 400, "no content"),
    "a role": (CHAT, {"messages": [{"role": "cat", "content": "a"}]}, 400, "messages.0.role"),
    "a fraction": (CHAT, HELLO | {"max_tokens": 2.5}, 400, "max_tokens"),
    "another model": (CHAT, HELLO | {"model": "gpt"}, 404, "'tiny'"),
    "a sampler that we lack": (CHAT, HELLO | {"typical_p": 0.5}, 400, "support `typical_p`"),
    "audio": (CHAT, HELLO | {"modalities": ["audio"]}, 400, "modalities"),
    "top_logprobs alone": (CHAT, HELLO | {"top_logprobs": 2}, 400, "needs `logprobs`"),
    "a suffix": (COMPLETIONS, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
    "best_of": (COMPLETIONS, {"prompt": "a", "best_of": 2}, 400, "best_of"),
    "an empty prompt": (COMPLETIONS, {"prompt": []}, 400, "empty"),
    "a token": (COMPLETIONS, {"prompt": [10**30]}, 400, "token id"),
    "a biased token": (CHAT, HELLO | {"logit_bias": {"9999": 1}}, 400, "9999"),
    "no answer": (CHAT, HELLO | {"max_tokens": 0}, 400, "Give 1 or more"),
    "no room": (COMPLETIONS, {"prompt": [5] * 256}, 400, "context length is 256"),
    "a long prompt": (COMPLETIONS, {"prompt": "a" * 20_000}, 400, "20000 characters"),
    "many answers": (CHAT, HELLO | {"n": 10**9}, 400, "Lower `n`"),
    "no such tool": (CHAT, HELLO | {"tool_choice": "required"}, 400, "`tools` lacks"),
    "a keyword": (CHAT, under({"type": "array", "uniqueItems": True}), 400, "uniqueItems"),
    "a long chain of references": (CHAT, under({"$ref": "#/$defs/0", "$defs": CHAIN}), 400, "500 objects"),
    "many properties": (CHAT, under({"required": list(map(str, range(5000)))}), 400, "4000 values"),
    "many patterns": (CHAT, under({"allOf": [{"pattern": "a"}] * 65}), 400, "64 patterns"),
    "a grammar for each answer": (CHAT, under({"const": "a" * 20_000}) | {"n": 101}, 400, "lower `n`"),
    "many values": (CHAT, HELLO | {"metadata": [0] * 100_000}, 400, "100000 JSON values"),
    "many objects": (COMPLETIONS, {"prompt": [[]] * 100_000}, 400, "100000 JSON values"),
    "many messages": (CHAT, {"messages": HELLO["messages"] * 256}, 400, "context length is 256"),
    "a template's token": (CHAT, HELLO | {"chat_template_kwargs": {"eos_token": "a"}}, 400, "`eos_token`"),
    "a broken schema": (CHAT, under({"type": 5}), 400, "cannot be enforced"),
    "a template argument": (CHAT, HELLO | {"chat_template_kwargs": {"messages": []}}, 400, "messages"),
    "no image": (CHAT, with_images("data:image/png;base64,AAAA"), 400, "not the base64 of an image"),
    "a large image": (CHAT, with_images(png(5001)), 400, "25 megapixels"),
    "many images": (CHAT, with_images(*[png(1)] * 9), 400, "9 images"),
    "a text model": (CHAT, with_images(png(1)), 400, "text only"),
    "a long profile is no damage": (CHAT, with_images(png(1, icc_profile=bytes(2 << 20))), 400, "text only"),
    "a path": ("/v1/audio/speech", {}, 404, "/v1/completions"),
    "a method": (CHAT, None, 405, "POST"),
}


@pytest.mark.parametrize(("path", "body", "status", "words"), BAD.values(), ids=BAD)
def test_a_bad_request_is_refused_in_openai_form(server, path, body, status, words):
    given, error = refusal(server, path, body)
    assert (given, words in error.message) == (status, True), error.message


def test_an_image_past_any_limit_is_called_too_large(server, monkeypatch):
    monkeypatch.setattr("stages.lib.runtime.vision.images.MAX_PIXELS", 10**6)
    assert refusal(server, CHAT, with_images(png(5001)))[1].code == "image_too_large"


def test_fields_that_change_nothing_are_accepted(server):
    harmless = {"user": "u", "store": False, "audio": None, "tools": TOOLS, "tool_choice": "none", "seed": 0}
    plain, other = (server.fetch(CHAT, HELLO | fields)[1] for fields in ({"seed": 0}, harmless))
    assert plain["choices"] == other["choices"]


def test_punctuation_in_strings_is_not_counted_as_values(server):
    assert server.fetch(CHAT, HELLO | {"metadata": {"a": "\\", "b": '[{",\\"' * 100_000}})[0] == 200


def test_a_body_may_start_with_a_byte_order_mark(server):
    assert server.fetch(CHAT, json.dumps(HELLO).encode("utf-8-sig"))[0] == 200


def test_no_url_is_fetched_and_no_file_is_opened(server, tmp_path):
    Image.new("RGB", (8, 8)).save(photo := tmp_path / "photo.png")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/photo.png"
        for named in (url, photo.as_uri(), str(photo)):
            assert refusal(server, CHAT, with_images(named))[1].code == "invalid_image_url"
        part = {"type": "image", "image": str(photo)}
        assert (
            "image_url"
            in refusal(server, CHAT, {"messages": [{"role": "user", "content": [part]}]})[1].message
        )
        assert refusal(server, CHAT, under({"$ref": url}))[0] == 400
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()


@pytest.fixture(scope="module")
def guarded(served):
    with in_thread(
        served("json")[0], Access(["sesame", "barley"]), limits=Limits(max_body_mb=1, max_queue=1)
    ) as server:
        yield server


def test_every_path_but_health_demands_the_key(guarded):
    for path, body in ((CHAT, HELLO), ("/v1/models", None), ("/metrics", None)):
        for header in ("", "Bearer sesam", "Bearer sésame", "Basic sesame"):
            status, error = refusal(guarded, path, body, Authorization=header)
            assert (status, error.code) == (401, "invalid_api_key")
        for key in ("sesame", "barley"):
            assert guarded.fetch(path, body, Authorization=f"Bearer {key}")[0] == 200
    assert guarded.fetch("/health", Authorization="")[0] == 200


def test_a_large_body_is_refused_before_it_has_arrived(guarded):
    assert refusal(guarded, CHAT, b"{", **{"Content-Length": "1000001"})[0] == 413
    assert refusal(guarded, CHAT, b" " * 20_000_000)[0] == 413  # A client that sends it all still hears why.
    unended = b"f4241\r\n" + b" " * 1_000_001
    assert refusal(guarded, CHAT, unended, **{"Transfer-Encoding": "chunked"})[0] == 413


@pytest.fixture
def gate(program, steer):
    """Answers stop before their second token until this event is set. It lists the `steps` that began."""

    def hold(step, logits):
        gate.steps.append(step)
        assert not step or gate.wait(PATIENCE_S)

    gate = threading.Event()
    gate.steps = []
    steer(program, hold)
    yield gate
    gate.set()


def test_a_full_queue_refuses_and_then_recovers(guarded, gate):
    running = [guarded.send(CHAT, HELLO | {"n": n}) for n in (3, 1, 1)]  # None counts for more than half.
    wait_until(lambda: guarded.metric("answers_admitted") == 3)
    with pytest.raises(openai.RateLimitError, match="queue is full") as refused:
        guarded.client.completions.create(model="tiny", prompt="a")
    assert refused.value.response.headers["retry-after"] == "1"
    gate.set()
    assert [len(json.load(each.getresponse())["choices"]) for each in running] == [3, 1, 1]
    assert guarded.fetch(CHAT, HELLO)[0] == 200


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_cancels_its_answers(server, gate, stream):
    left = server.metric("requests_total", status="499")
    connection = server.send(COMPLETIONS, LONG | {"n": 3, "stream": stream})
    wait_until(lambda: server.metric("answers_running"))
    connection.close()
    wait_until(lambda: server.metric("requests_total", status="499") == left + 1)
    gate.set()
    wait_until(server.is_idle)
    assert max(gate.steps) <= 1


@pytest.mark.parametrize("step", [0, 3])
def test_a_failure_reaches_the_client_and_the_log_has_no_prompt(server, program, steer, caplog, step):
    def fail(at, logits):
        if at == step:
            wait_until(lambda: not step or begun.is_set())
            raise KeyError(secret)

    secret, begun = "my " + "secret", threading.Event()
    steer(program, fail)
    with pytest.raises(openai.APIError, match="server failed") as failed:
        for _ in server.client.completions.create(
            model="tiny", prompt=secret, stream=True, logprobs=0, seed=0
        ):
            begun.set()
    assert isinstance(failed.value, openai.InternalServerError) == (step == 0)
    assert "KeyError" in caplog.text and secret not in caplog.text
    wait_until(server.is_idle)


def test_a_failure_of_the_program_is_named(server, program, steer):
    def overflow(step, logits):
        raise StageError("The logits are not finite.")

    steer(program, overflow)
    status, error = refusal(server, CHAT, HELLO)
    assert (status, error.type, "not finite" in error.message) == (500, "server_error", True)
