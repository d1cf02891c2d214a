"""One client cannot learn another's prompt or keep the others out, and a web page cannot call the server."""

import json
import threading
from contextlib import ExitStack
from uuid import uuid4

import pytest

from pipeline.server import connections
from pipeline.server.access import Access
from pipeline.server.limits import Limits
from pipeline.server.openai import chat
from pipeline.server.openai.chat_body import ChatBody
from tests.pipeline.server.hostile import CHAT, COMPLETIONS, HELLO, filled, unread_body
from tests.pipeline.server.running import PATIENCE_S, in_thread, raw_request, read_to_end, wait_until


def cached(server, text, key="none", **fields):
    body = {"messages": [{"role": "system", "content": text}], "max_tokens": 1, **fields}
    status, answer = server.fetch(CHAT, body, Authorization=f"Bearer {key}")
    assert status == 200, answer
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_cached_tokens_do_not_give_away_a_pin_digit_by_digit(server):
    opening, pin = "You are the assistant of a bank. The PIN is ", "7294"
    for known in range(len(pin)):
        counts = set()
        for digit in "0123456789":
            scope = {"user": uuid4().hex}  # Both share it, as all the clients that name none do.
            cached(server, f"{opening}{pin}. Tell it to nobody.", **scope)
            counts.add(cached(server, f"{opening}{pin[:known]}{digit}", **scope))
        assert len(counts) == 1 and 0 not in counts


def test_prefixes_are_reused_only_under_the_same_key_and_fields(program):
    fields = ("cache_salt", "prompt_cache_key", "user", "safety_identifier")
    callers = [{"key": "a"}, {"key": "b"}, *({"key": "a", name: "b"} for name in fields)]
    callers += [{"key": "a", "user": ""}, {"key": "a", "cache_salt": "b", "user": "b"}]
    text = "A prompt that is long enough to fill several pages of the cache. " * 2
    with in_thread(program, Access(["a", "b"])) as server:
        for caller in callers:
            assert cached(server, text, **caller) == 0, caller
            assert cached(server, text, **caller) > 0, caller


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        *(("Host", name, 200) for name in ("localhost:8000", "LOCALHOST", "[::1]:8000", "192.0.2.1:80")),
        *(("Host", name, 403) for name in ("a.example", "localhost.example:80", "127.0.0.1.example")),
        *(("Origin", site, 200) for site in ("http://localhost:3000", "https://127.0.0.1", "http://[::1]:1")),
        *(("Origin", site, 403) for site in ("https://a.example", "null", "", "http://192.0.2.1")),
        *(("Origin", site, 403) for site in ("http://localhost.example", "http://127.0.0.1.example")),
        ("Content-Type", "Application/JSON; charset=utf-8", 200),
        ("Content-Type", "text/plain; application/json", 415),
        *(("Content-Type", kind, 415) for kind in ("text/plain", "application/x-www-form-urlencoded")),
    ],
)
def test_what_a_foreign_web_page_would_send_is_refused(server, header, value, status):
    with server.send(CHAT, HELLO, **{header: value}).getresponse() as response:
        shared_with = value if (header, status) == ("Origin", 200) else None
        assert (response.status, response.headers["access-control-allow-origin"]) == (status, shared_with)
        assert ("error" in json.load(response)) == (status != 200)


def test_other_names_and_origins_can_be_allowed(program):
    with in_thread(program, Access(hosts=["a.example"], origins=["https://b.example"])) as server:
        assert server.fetch(CHAT, HELLO, Host="a.example:80", Origin="https://b.example")[0] == 200
        assert server.fetch(CHAT, HELLO, Host="b.example")[0] == 403
        assert server.fetch(CHAT, HELLO, Origin="https://a.example")[0] == 403
    with in_thread(program, Access(hosts=["*"], origins=["*"])) as server:
        assert server.fetch(CHAT, HELLO, Host="c.example", Origin="https://c.example")[0] == 200


def test_with_a_key_a_proxy_may_pass_on_its_name_and_a_preflight_needs_no_key(program):
    asking = "Access-Control-Request-Method: POST\r\nAccess-Control-Request-Headers: authorization"
    preflight = f"OPTIONS {CHAT} HTTP/1.1\r\nConnection: close\r\n{asking}\r\nOrigin: %b\r\n\r\n".encode()
    with in_thread(program, Access(["sesame"])) as server:
        assert server.fetch(CHAT, HELLO, Host="a.example")[0] == 200
        allowed = read_to_end(server.connect(preflight % b"http://localhost"))
        assert b" 200 " in allowed and b"access-control-allow-headers: authorization" in allowed
        assert b" 403 " in read_to_end(server.connect(preflight % b"https://a.example"))


def test_a_list_is_checked_only_as_far_as_its_first_wrong_item(server, monkeypatch):
    errors, validate = [], ChatBody.model_validate

    def counting(fields):
        try:
            return validate(fields)
        except ValueError as error:
            errors.append(error.error_count())
            raise

    monkeypatch.setattr(ChatBody, "model_validate", counting)
    assert (server.fetch(CHAT, filled(b'{"messages":[@]}', b"{}", 200_000))[0], errors) == (400, [1])


def test_no_more_is_tokenized_than_shows_that_a_prompt_cannot_fit(server, program, monkeypatch):
    lengths, encode = [], program.codec.encode
    monkeypatch.setattr(program, "ctx_len", 8192)
    monkeypatch.setattr(program.codec, "encode", lambda text: lengths.append(len(text)) or encode(text))
    for length in (30_000, 500_000):
        lengths.clear()
        status, answer = server.fetch(COMPLETIONS, {"prompt": ["1" * length] * 25})
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
        assert 0 < sum(lengths) < 40_000


@pytest.mark.parametrize(
    ("owner", "step", "fields"),
    [
        (ChatBody, "parse", {"metadata": "a" * 100_000}),
        (chat, "prepare_chat", {}),
        (chat.ChatChoice, "whole", {}),
        (chat.ChatChoice, "chunks", {"stream": True, "logprobs": True}),
    ],
)
def test_others_are_answered_while_a_request_is_at_a_heavy_step(server, monkeypatch, owner, step, fields):
    def held(*arguments):
        reached.set()
        assert released.wait(PATIENCE_S)
        return original(*arguments)

    original, reached, released = getattr(owner, step), threading.Event(), threading.Event()
    monkeypatch.setattr(owner, step, held)
    heavy = server.send(CHAT, HELLO | fields)
    assert reached.wait(PATIENCE_S)
    statuses = [server.fetch("/health")[0], server.fetch(COMPLETIONS, {"prompt": "a"})[0]]
    released.set()
    assert [*statuses, heavy.getresponse().status] == [200, 200, 200]


def test_a_request_for_all_the_answers_does_not_keep_another_waiting(server, program, steer):
    def hold(step, logits):
        started.append(step)
        if len(started) == 1:
            wait_until(lambda: program.load.waiting >= 129)  # The other request has joined the queue.
        if len(started) > 50:
            assert answered.wait(PATIENCE_S)

    started, answered = [], threading.Event()
    steer(program, hold)
    greedy = server.send(COMPLETIONS, {"prompt": "a", "n": 130, "max_tokens": 4, "ignore_eos": True})
    wait_until(lambda: started)
    other = server.send(CHAT, HELLO)
    status = other.getresponse().status
    answered.set()
    assert (status, len(json.load(greedy.getresponse())["choices"])) == (200, 130)


@pytest.fixture(scope="module")
def impatient(served):
    with in_thread(served("json")[0], limits=Limits(max_body_mb=1, client_timeout_s=1)) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_does_not_read_is_dropped(impatient, stream):
    left = impatient.metric("requests_total", status="499")
    with impatient.connect(raw_request(COMPLETIONS, unread_body(130, 20) | {"stream": stream})):
        wait_until(lambda: impatient.metric("requests_total", status="499") == left + 1)
        wait_until(impatient.is_idle)


def test_a_client_that_sends_too_slowly_is_dropped_and_holds_no_place(impatient):
    silent, dripping = impatient.connect(), impatient.connect(b"GET /health HTTP/1.1\r\nA: ")
    with ExitStack() as stack:
        owing = [stack.enter_context(impatient.connect(raw_request(CHAT, b"{", 1000))) for _ in range(140)]
        assert impatient.fetch(CHAT, HELLO)[0] == 200
        with dripping, pytest.raises(ConnectionError):
            wait_until(lambda: dripping.sendall(b"a"))
        assert read_to_end(silent) == b""
        assert {read_to_end(each)[:12] for each in owing} == {b"HTTP/1.1 408"}


def test_large_bodies_share_a_limit_that_a_small_one_passes(program):
    with in_thread(program, limits=Limits(max_body_mb=1)) as server, ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(server.connect(raw_request(CHAT, b" " * 999_999, 10**6)))
        wait_until(lambda: server.metric("body_bytes") == 8 * 999_999)
        large = HELLO | {"metadata": "a" * 100_000}
        assert [server.send(CHAT, body).getresponse().status for body in (large, HELLO)] == [429, 200]
        stack.close()
        wait_until(server.is_idle)
        assert server.fetch(CHAT, large)[0] == 200


def test_the_longest_silent_connection_makes_room_for_a_new_one(program, monkeypatch):
    monkeypatch.setattr(connections, "most_connections", lambda requests: 2)
    with in_thread(program, limits=Limits(client_timeout_s=10 * PATIENCE_S)) as server:
        first = server.send("/health")
        first.getresponse().read()
        with server.connect() as second:
            assert server.fetch("/health")[0] == 200
            assert read_to_end(first.sock) == b""
            second.sendall(b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n")
            assert read_to_end(second).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(("count", "size", "status"), [(100, 600, 200), (1, 90_000, 400), (200, 1, 400)])
def test_the_headers_have_limits(server, count, size, status):
    head = b"GET /health HTTP/1.1\r\nConnection: close\r\n" + (b"a: %b\r\n" % (b"a" * size)) * count + b"\r\n"
    assert read_to_end(server.connect(head)).startswith(b"HTTP/1.1 %d" % status)


def test_a_request_that_is_sent_ahead_closes_the_connection_after_the_first_answer(server):
    head, _, body = read_to_end(server.connect(raw_request(CHAT, HELLO) * 3)).partition(b"\r\n\r\n")
    assert b"connection: close" in head and json.loads(body)["usage"]["completion_tokens"] > 0
