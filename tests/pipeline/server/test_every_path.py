"""Each guard of the server holds on each path that takes a conversation, and refuses in that API's form."""

import json
import logging
import threading
from uuid import uuid4

import pytest
from anthropic.types import ErrorResponse
from openai.types import ErrorObject

from pipeline.server.access import Access
from pipeline.server.limits import Limits
from tests.pipeline.server.running import PATIENCE_S, in_thread, wait_until
from tests.pipeline.server.spellings import (
    CHAT,
    GENERATING,
    MESSAGES,
    PATHS,
    RESPONSES,
    cached_tokens,
    request,
)
from tests.pipeline.server.test_refusals import png


@pytest.fixture(scope="module")
def guarded(served):
    with in_thread(
        served("json")[0], Access(["a", "b"]), limits=Limits(max_body_mb=1, max_queue=0)
    ) as server:
        yield server


def refusal(server, path, body=None, **headers):
    status, document = server.fetch(path, body, **headers)
    if path.startswith(MESSAGES):
        return status, ErrorResponse.model_validate(document, strict=True).error.message
    return status, ErrorObject.model_validate(document["error"], strict=True).message


@pytest.mark.parametrize("path", PATHS)
def test_callers_are_checked(server, guarded, path):
    body = request(path)
    for headers in ({"Authorization": ""}, {"Authorization": "", "x-api-key": "c"}):
        assert refusal(guarded, path, body, **headers)[0] == 401
    assert guarded.fetch(path, body, Authorization="", **{"x-api-key": "b"})[0] == 200
    assert refusal(server, path, body, Host="a.example")[0] == 403
    assert refusal(server, path, body, Origin="https://a.example")[0] == 403
    assert refusal(server, path, body, **{"Content-Type": "text/plain"})[0] == 415
    assert refusal(guarded, path, b"{", **{"Content-Length": "1000001"})[0] == 413
    assert refusal(server, path)[0] == 405


LIMITS = {
    "values": ({"padding": [0] * 100_000}, "100000 JSON values"),
    "depth": ({"padding": json.loads("[" * 101 + "]" * 101)}, "100 deep"),
    "a long text": ({"text": "a" * 20_000}, "context length is 256"),
    "tools": ({"tools": 129}, "128 tools"),
    "a template's token": ({"chat_template_kwargs": {"eos_token": "a"}}, "`eos_token`"),
    "many images": ({"images": [png(1)] * 9}, "9 images"),
    "a large image": ({"images": [png(5001)]}, "25 megapixels"),
    "a file": ({"images": [__file__]}, "opens no file"),
}


@pytest.mark.parametrize("path", PATHS)
def test_limits_hold(server, path):
    for name, (fields, words) in LIMITS.items():
        status, message = refusal(server, path, request(path, **fields))
        assert (status, words in message) == (400, True), (name, message)


def test_limits_hold_for_what_only_one_api_has(server):
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": json.dumps([{}] * 100_001)}
    assert "arguments has more than" in refusal(server, RESPONSES, {"input": [call]})[1]
    functions = [{"type": "function", "name": f"f{number}"} for number in range(65)]
    tools = [{"type": "namespace", "name": name, "tools": functions} for name in "ab"]
    assert "128 tools" in refusal(server, RESPONSES, {"input": "a", "tools": tools})[1]
    assert refusal(server, MESSAGES, request(MESSAGES, stop_sequences=["a"] * 33))[0] == 400
    assert refusal(server, MESSAGES, request(MESSAGES, n=2))[0] == 400
    assert "context length" in refusal(server, "/tokenize", {"prompt": "a" * 20_000})[1]


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_prefixes_are_reused_only_under_the_same_key_and_user(guarded, path):
    text = f"{uuid4().hex} is long enough to fill several pages of the cache."
    user = {"user": "u"} if path == RESPONSES else {"metadata": {"user_id": "u"}}
    for key, fields in (("a", {}), ("b", {}), ("a", user), ("a", {"cache_salt": "u"})):
        headers, body = {"Authorization": "", "x-api-key": key}, request(path, text, **fields)
        first, second = (cached_tokens(guarded.fetch(path, body, **headers)[1]) for _ in "12")
        assert first == 0 < second, (key, fields)


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(guarded, program, steer, path):
    steer(program, lambda step, logits: step and gate.wait(PATIENCE_S))
    gate, left = threading.Event(), guarded.metric("requests_total", path=path, status="499")
    bodies = (request(path, most_tokens=200, ignore_eos=True, stream=stream) for stream in (True, False))
    connections = [guarded.send(path, body) for body in bodies]
    wait_until(lambda: guarded.metric("answers_admitted", model="tiny") == 2)
    status, _ = refusal(guarded, path, request(path))
    for connection in connections:
        connection.close()
    wait_until(lambda: guarded.metric("requests_total", path=path, status="499") == left + 2)
    gate.set()
    wait_until(guarded.is_idle)
    assert status == 429


@pytest.mark.parametrize(("path", "last"), [(RESPONSES, ["error", "response.failed"]), (MESSAGES, ["error"])])
def test_a_failure_in_a_stream_is_the_api_s_own_event(server, program, steer, path, last):
    begun = threading.Event()
    steer(program, lambda step, logits: step and begun.wait(PATIENCE_S) and 1 / 0)
    with server.send(path, request(path, stream=True, ignore_eos=True)).getresponse() as response:
        begun.set()
        events = response.read().decode().split("\n\n")[-1 - len(last) : -1]
    assert [event.split()[1] for event in events] == last and all("server failed" in each for each in events)


def logged(caplog, id):
    """Return the fields of a request's line, which is written just after its response."""

    def found():
        return [each.fields for each in caplog.records if vars(each).get("fields", {}).get("id") == id]

    wait_until(found)
    (fields,) = found()
    return fields


@pytest.mark.parametrize("path", GENERATING)
def test_a_request_gets_one_line_with_its_counts_and_times_which_join_the_metrics(server, caplog, path):
    caplog.set_level(logging.INFO, "pipeline.server")
    phases = ("queue", "prefill", "decode")
    before = [server.metric(f"{phase}_seconds_sum", model="tiny") for phase in phases]
    with server.send(path, request(path, "my secret", ignore_eos=True)).getresponse() as response:
        fields, cached = logged(caplog, response.headers["x-request-id"]), cached_tokens(json.load(response))
    prompt = server.fetch("/tokenize", request(CHAT, "my secret"))[1]["count"]
    expected = {"path": path, "model": "tiny", "status": 200, "cached_tokens": cached, "generated_tokens": 2}
    assert (expected | {"prompt_tokens": prompt}).items() <= fields.items() and "secret" not in str(fields)
    seconds = [fields[f"{phase}_s"] for phase in phases]
    assert min(seconds) >= 0 and 0 < sum(seconds) <= fields["total_s"]
    after = [server.metric(f"{phase}_seconds_sum", model="tiny") for phase in phases]
    assert [now - was for now, was in zip(after, before, strict=True)] == pytest.approx(seconds, abs=1e-4)


def test_a_wrong_key_and_a_wrong_method_are_counted_and_logged(guarded, caplog):
    cases = {
        "wrong-key": (CHAT, {}, {"Authorization": "Bearer sesame"}, 401, CHAT),
        "wrong-method": (CHAT, None, {}, 405, CHAT),
        "wrong-path": ("/sesame", None, {}, 404, "other"),
        "wrong-model": (CHAT, request(CHAT, model="sesame"), {}, 404, CHAT),
    }
    for id, (path, body, headers, status, route) in cases.items():
        before = guarded.metric("requests_total", path=route, status=str(status))
        with guarded.send(path, body, **headers, **{"X-Request-Id": id}).getresponse() as response:
            assert (response.status, response.headers["x-request-id"]) == (status, id)
            assert response.headers["allow"] == ("POST" if status == 405 else None)
        fields = logged(caplog, id)
        assert (fields["status"], fields["path"], "sesame" in str(fields)) == (status, route, False)
        assert guarded.metric("requests_total", path=route, status=str(status)) == before + 1
    assert "sesame" not in guarded.fetch("/metrics")[1]


def test_an_id_that_is_no_plain_word_is_replaced(server):
    with server.send("/health", **{"X-Request-Id": "a status=200"}).getresponse() as response:
        assert response.headers["x-request-id"].startswith("req_")
