"""Clients that try to take all of a server's memory, time or connections. Each checks what it is answered.

Each takes a server and a scale, which multiplies its size up to the body's limit. The server has `SHAPES`,
the default limits, and a chat template of Qwen3.5's form.
"""

import json
import re
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Event

from pipeline.server.limits import Limits
from tests.pipeline.server.running import raw_request, read_to_end, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CTX_LEN, SLOTS = 8192, 4
SHAPES = [f"ctx_len={CTX_LEN}", f"full_batch_size={SLOTS}", "hw.state_memory=64MB"]
"""The cap counts all the memory that is set aside for state, which by default follows the machine's."""
ANSWERS = SLOTS + Limits.max_queue
LARGEST = Limits.max_body_mb * 10**6
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
UNTHINKING = HELLO | {"reasoning_effort": "none"}


def cap(server):
    """Give the server 1 GiB for all that it allocates, and the usual 1024 file descriptors."""
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (2**30, 2**30))
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))


def peak_mib(server):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) >> 10


@contextmanager
def bystander(server):
    """Keep asking for /health and a short answer, which must both come. Give the seconds that each took."""

    def seconds(path, body=None):
        started = time.monotonic()
        status, answer = server.fetch(path, body)
        assert status == 200, answer
        return time.monotonic() - started

    def ask():
        while not waits or not done.wait(0.05):
            waits.append((seconds("/health"), seconds(CHAT, HELLO)))

    waits, done = [], Event()
    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(ask)
        try:
            yield waits
        finally:
            done.set()
        asking.result()
    wait_until(server.is_idle)


def refused(server, path, body, words=""):
    status, answer = server.fetch(path, body)
    assert status == 400, answer
    assert words in answer["error"]["message"] and len(json.dumps(answer)) < 20_000, answer


def filled(template, item, size):
    """Return the template with so many items in place of its @ that it has nearly `size` bytes."""
    return template.replace(b"@", b",".join([item] * ((size - len(template)) // (len(item) + 1))))


def repeated(path, template, item, server, scale):
    """The smaller body has few enough values to be parsed, and the larger reaches the limit at scale 10."""
    for size in (LARGEST // 100, LARGEST // 10):
        refused(server, path, filled(template, item, size * scale))


def long_name(server, scale):
    name = "x" * (LARGEST // 11 * scale)
    assert server.fetch(CHAT, HELLO | {name: 1})[0] == 200
    refused(server, CHAT, HELLO | {"logit_bias": {name: 1}}, "logit_bias")


def deep_nesting(server, scale):
    for size in (10_000, LARGEST // 10):
        refused(server, CHAT, b"[" * size * scale)


def large_arguments(server, scale):
    arguments = filled(b'{"a":[@]}', b"{}", LARGEST // 11 * scale).decode()
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    refused(server, CHAT, {"messages": [call]}, "arguments has more than")


def long_prompts(server, scale):
    """Each has as many characters as a prompt may have, or as the body has room for."""
    for count in (25, min(25 * scale, ANSWERS)):
        for letter in "a🌧":
            prompt = letter * min(64 * CTX_LEN, LARGEST // count // len(letter.encode()) - 10)
            body = json.dumps({"prompt": [prompt] * count}, ensure_ascii=False).encode()
            refused(server, COMPLETIONS, body, "context length")


def many_logprobs(server, scale):
    fields = {"n": 100, "max_tokens": 45 * scale, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    refused(server, CHAT, HELLO | fields | {"n": 1000}, "Lower `n`")
    refused(server, CHAT, HELLO | fields | {"max_tokens": None}, "log-probabilities")
    with server.send(CHAT, HELLO | fields).getresponse() as response:
        assert (response.status, response.read().count(b'"top_logprobs"') >= 4400 * scale) == (200, True)


def with_tools(*schemas):
    functions = [{"name": f"f{at}", "strict": True, "parameters": each} for at, each in enumerate(schemas)]
    return UNTHINKING | {"tools": [{"type": "function", "function": each} for each in functions]}


def many_parameters(server, scale):
    def schema(count):
        return {"properties": {f"p{at}": {"type": "string"} for at in range(count)}}

    refused(server, CHAT, with_tools(schema(20_000 * scale)), "500 objects" if scale == 1 else "JSON values")
    refused(server, CHAT, with_tools(*[schema(150)] * 128), "values in all")


def multiplying_references(server, scale):
    definitions = {
        "text": {"description": "a" * 100_000 * scale},
        "list": {"type": "array", "items": {"$ref": "#/$defs/text"}},
        "many": {"anyOf": [{"$ref": "#/$defs/list"}] * 200},
    }
    properties = {f"p{at}": {"$ref": "#/$defs/many"} for at in range(200)}
    refused(server, CHAT, with_tools({"properties": properties, "$defs": definitions}), "too large a grammar")


def slow_grammar(server, scale):
    """One such schema is within every limit, and takes seconds to compile."""
    schema = {"type": "object", "properties": {f"p{at}": True for at in range(3900)}}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    assert server.fetch(CHAT, with_tools(*[schema] * (scale - 1)) | {"response_format": wanted})[0] in (
        200,
        400,
    )


def long_constant(server, scale):
    schema = {"type": "array", "minItems": 10_000, "items": {"const": "a" * 5000 * scale}}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    status, answer = server.fetch(CHAT, UNTHINKING | {"response_format": wanted, "max_tokens": 20})
    assert (status, answer["choices"][0]["message"]["content"][:3]) == (200, '["a')


def many_large_bodies(server, scale):
    """They arrive together, and each is far larger once it is parsed."""
    padding = {"metadata": "a" * (LARGEST // 11 * scale), "chat_template_kwargs": {"unread": [{}] * 90_000}}
    body = json.dumps(HELLO | padding).encode()
    with ThreadPoolExecutor(60) as clients:
        statuses = set(clients.map(lambda _: server.fetch(CHAT, body)[0], range(60)))
    assert 200 in statuses and statuses <= {200, 429}


def unread_body(answers, tokens):
    """Return a request for a long stream. With 7000 tokens, it is more than Linux buffers by default."""
    fields = {"n": answers, "max_tokens": tokens, "logprobs": 20, "ignore_eos": True, "stream": True}
    return {"prompt": "a", **fields}


def unread_stream(server, scale):
    left = server.metric("requests_total", status="499")
    # A longer stream has fewer log-probabilities for each token, to stay within their limit.
    body = unread_body(ANSWERS, 70 * scale) | {"logprobs": 20 // scale}
    with server.connect(raw_request(COMPLETIONS, body)):
        wait_until(lambda: server.metric("requests_total", status="499") > left)


def silent_connections(opening, server, scale):
    """There are more of them than the server has descriptors, and it must close every one."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    count = min(1100 * scale, files[1] - 200)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(files[0], count + 200), files[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, files)
        for connection in [stack.enter_context(server.connect(opening)) for _ in range(count)]:
            assert read_to_end(connection)[:12] in (b"", b"HTTP/1.1 408")


def endless(opening, item, server, scale):
    """The server must close the connection, though it never falls silent before its last byte."""
    with server.connect(opening) as connection:
        with suppress(ConnectionError):
            connection.sendall(item * (LARGEST // 10 * scale // len(item)))
        assert read_to_end(connection).count(b"HTTP/1.1 200") <= 1


CHUNKED = b"POST /v1/completions HTTP/1.1\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
ATTACKS = {
    "fractions for token ids": partial(repeated, COMPLETIONS, b'{"prompt":[1,@]}', b"1.0"),
    "empty messages": partial(repeated, CHAT, b'{"messages":[@]}', b"{}"),
    "numbers for prompts": partial(repeated, COMPLETIONS, b'{"prompt":["a",@]}', b"1"),
    "numbers for parts": partial(repeated, CHAT, b'{"messages":[{"role":"user","content":[@]}]}', b"1"),
    "long numbers": partial(repeated, COMPLETIONS, b'{"prompt":[@]}', b"9" * 4299),
    "a long name": long_name,
    "deep nesting": deep_nesting,
    "large arguments of a call": large_arguments,
    "prompts that cannot fit": long_prompts,
    "many log-probabilities": many_logprobs,
    "many parameters": many_parameters,
    "multiplying references": multiplying_references,
    "a grammar that is slow to compile": slow_grammar,
    "a long constant": long_constant,
    "many large bodies": many_large_bodies,
    "a stream that is not read": unread_stream,
    "silent connections": partial(silent_connections, b""),
    "bodies that never come": partial(silent_connections, raw_request(CHAT, b"{", LARGEST)),
    "an endless header": partial(endless, b"GET /health HTTP/1.1\r\nA: ", b"a"),
    "endless headers": partial(endless, b"GET /health HTTP/1.1\r\n", b"a:\r\n"),
    "endless trailers": partial(endless, CHUNKED + b"0\r\n", b"a:\r\n"),
    "chunks of one byte": partial(endless, CHUNKED, b"1\r\n \r\n"),
    "requests sent ahead": partial(endless, b"", b"GET /metrics HTTP/1.1\r\n\r\n"),
}
