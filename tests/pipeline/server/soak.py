"""Send a server many requests, of which a fifth are dropped midway and a tenth are malformed.

The server has a model that chats, one that embeds and one that reranks, and the first is replaced again and
again. It must lose no request or slot, give no status 500, and keep its memory flat. Then a server whose
memory is capped gets the requests of hostile.py, each at its size and at ten times that.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from threading import Event

import psutil

from tests.pipeline.server import hostile
from tests.pipeline.server.qwen import write_checkpoint
from tests.pipeline.server.running import as_command, wait_until
from tests.pipeline.server.spellings import CHAT, MESSAGES, PATHS, RESPONSES, request
from tests.support.text_models import MINIATURES

CLIENTS, ROUNDS = 8, 10
WARM_UP_ROUNDS = 3
"""These fill the store of prefixes and the allocators' pools."""
MAX_GROWTH_MB = 5
MAX_WAIT_S = 10
QUIET = "--log-level=error"
WORDS = "the sky is blue and rain falls on é 雨 🌧".split()  # noqa: SIM905
JUNK = [-1.5, "x", [[]], {"a": {}}]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "array", "maxItems": 2}}}
OPTIONS = {"seed": 1, "temperature": 0, "top_p": 0.5, "presence_penalty": 1}
COMPLETIONS = "/v1/completions"
PATHS_BY_USE = {
    "generate": [COMPLETIONS, COMPLETIONS, CHAT, *PATHS],
    "embed": ["/v1/embeddings"],
    "rerank": ["/v1/rerank"],
}
ENDINGS = {COMPLETIONS: "[DONE]", CHAT: "[DONE]", RESPONSES: '"total_tokens"', MESSAGES: "message_stop"}
"""The last event of each path's stream has this."""


def well_formed(draw, path):
    """Return a body. Prompts often share their start, so that prefixes are reused."""
    text = " ".join(WORDS[: draw.randrange(len(WORDS))] + draw.choices(WORDS, k=draw.randint(1, 8)))
    if path == "/v1/embeddings":
        return {"input": [text, *draw.sample(WORDS, 2)]}
    if path == "/v1/rerank":
        return {"query": text, "documents": draw.sample(WORDS, 3)}
    most, body = draw.randint(1, 8), {"stream": path in ENDINGS and draw.random() < 0.5}
    options = OPTIONS | ({"n": 2, "stop": ["e"]} if path in (CHAT, COMPLETIONS) else {})
    body |= dict(draw.sample(sorted(options.items()), 2))
    if path == COMPLETIONS:
        return (
            body | {"prompt": text, "max_tokens": most} | draw.choice([{}, {}, {"echo": True, "logprobs": 2}])
        )
    extra = draw.choice([{}, {}, {"logprobs": True}, {"response_format": SCHEMA}]) if path == CHAT else {}
    return request(path, text, most_tokens=most, **body, **extra)


def malformed(draw, path, body):
    data = json.dumps(body).encode()
    spoilt = [data[: draw.randrange(len(data))], draw.randbytes(40), body | {"model": 5}]
    if path in ENDINGS:
        junk = {draw.choice(["n", "stream", "top_p", "logit_bias"]): draw.choice(JUNK)}
        spoilt += [body | junk, body | {"logit_bias": {"99999": 1}}, body | {"mirostat": 2}]
    return draw.choice(spoilt)


def drop(server, draw, path, body):
    """Leave while the body is being sent, while the answer waits or runs, or after its first piece."""
    body = {name: value for name, value in body.items() if name not in ("stop", "response_format")}
    if path in ENDINGS:
        body |= {"max_output_tokens" if path == RESPONSES else "max_tokens": 100, "ignore_eos": True}
    data, is_cut = json.dumps(body).encode(), draw.random() < 0.2
    with closing(
        server.send(path, data[: -1 if is_cut else None], **{"Content-Length": len(data)})
    ) as connection:
        if body.get("stream") and not is_cut:
            with connection.getresponse() as response:
                assert response.status == 200 and response.read(6) in (b"data: ", b"event:")
        else:
            time.sleep(draw.random() / 50)


def one_request(server, paths, number, seed):
    draw = random.Random(f"{seed} {number}")
    body = well_formed(draw, path := draw.choice(paths))
    if number % 10 < 2:
        drop(server, draw, path, body)
        return "dropped"
    if number % 10 == 2:
        status, answer = server.fetch(path, malformed(draw, path, body))
        assert (status, answer["error"]["type"]) == (400, "invalid_request_error"), answer
        return "refused"
    status, answer = server.fetch(path, body)
    assert status == 200, answer
    assert not body.get("stream") or ENDINGS[path] in answer.split("\n\n")[-2], answer
    return "answered"


def replace_pack(server, link, pack):
    """Point the link at another pack, and wait until the server's first model is that one."""

    def digest():
        return server.fetch("/v1/models")[1]["data"][0]["digest"]

    before = digest()
    link.with_name("next").symlink_to(pack)
    link.with_name("next").replace(link)
    server.process.send_signal(signal.SIGUSR1)
    wait_until(lambda: digest() != before)


def soak(server, requests, seed, midway=lambda: None):
    """Return how many requests ended in each way, once the server has shown that it is whole.

    `midway` is called when half have been sent, and requests go on for as long as it takes.
    """
    uses = {entry["use"] for entry in server.fetch("/v1/models")[1]["data"]}
    paths = [path for use in sorted(uses) for path in PATHS_BY_USE[use]]
    failures, numbers, outcomes = server.metric("requests_total", status="500"), count(), []
    is_halfway, is_past = Event(), Event()

    def client():
        try:
            while (number := next(numbers)) < requests or not is_past.is_set():
                outcomes.append(one_request(server, paths, number, seed))
                if number >= requests // 2:
                    is_halfway.set()
        finally:
            is_halfway.set()

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client) for _ in range(CLIENTS)]
        is_halfway.wait()
        try:
            midway()
        finally:
            is_past.set()
    for each in clients:
        each.result()
    wait_until(server.is_idle)
    assert server.metric("requests_total", status="500") == failures

    # If every slot is there, that many answers all begin before any of them ends.
    slots = int(server.metric("slots"))
    body = {"prompt": "a", "n": slots, "max_tokens": 40, "ignore_eos": True, "stream": True, "logprobs": 0}
    events = server.fetch("/v1/completions", body)[1].split("\n\n")[:39]
    assert len({json.loads(event.removeprefix("data: "))["choices"][0]["index"] for event in events}) == slots
    return Counter(outcomes)


def build(overrides):
    """A server that had built its program would hold freed memory, in which a leak could hide."""
    subprocess.run([sys.executable, "-m", "pipeline", *overrides], check=True)


def ordinary_traffic(folder, overrides, options):
    cache, outcomes, memory = f"cache.dir={folder}/cache", Counter(), []
    for seed in "01":
        build(["pack", *overrides, cache, f"model.seed={seed}", f"--out={folder / seed}"])
    for use in ("embed", "rerank"):
        (checkpoint := folder / f"{use}-checkpoint").mkdir()
        build(["pack", f"model={MINIATURES[f'{use}/bert'](checkpoint)}", cache, f"--out={folder / use}"])
    (folder / "chat").symlink_to(folder / "0")
    programs = [f"--program={name}={folder / name}" for name in ("chat", "embed", "rerank")]
    with as_command("serve", *programs, "hw.threads=1", QUIET) as server:
        for number in range(ROUNDS):
            replace = partial(replace_pack, server, folder / "chat", folder / str(1 - number % 2))
            outcomes += soak(server, options.requests // ROUNDS, f"{options.seed} {number}", replace)
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
            print(f"{outcomes.total()} requests: {dict(outcomes)}, {memory[-1]:.1f} MB", flush=True)
        print(f"{server.metric('requests_total', status='499'):.0f} clients left before their answer's end.")
    growth = max(memory[WARM_UP_ROUNDS:]) - memory[WARM_UP_ROUNDS - 1]
    assert growth < MAX_GROWTH_MB, f"Memory grew by {growth:.1f} MB after the warm-up."
    print(f"No slot was lost and no request failed. Memory grew by {growth:.1f} MB after the warm-up.")


def hostile_traffic(overrides, options):
    build(overrides)
    with as_command("serve", *overrides, "--client-timeout-s=10", QUIET) as server:
        hostile.cap(server)
        for name, attack in hostile.ATTACKS.items():
            for scale in (1, 10):
                with hostile.bystander(server) as waits:
                    attack(server, scale)
                health, answer = map(max, zip(*waits, strict=True))
                print(f"{name} x{scale}: /health {health:.2f} s, another's answer {answer:.2f} s", flush=True)
                assert max(health, answer) < MAX_WAIT_S, "The server kept a bystander waiting."
        soak(server, options.requests // 50, options.seed)
        assert not server.metric("requests_total", status="500")
        print(f"Every hostile request was answered, in at most {hostile.peak_mib(server)} MiB.")


def run():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", default=["model=qwen3_5", "model.vision=false"])
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.pop("PIPELINE_API_KEY", None)
    with tempfile.TemporaryDirectory() as folder:
        shared = ["prefill_seq_len=32", "until=compile", "hw.threads=1", f"cache.dir={folder}/cache"]
        shapes = ["ctx_len=256", "full_batch_size=4", "prefill_seq_len=32"]
        ordinary_traffic(Path(folder), [*shapes, *options.overrides], options)
        checkpoint = write_checkpoint("xml", Path(folder), max_position_embeddings=hostile.CTX_LEN)
        hostile_traffic([f"model={checkpoint}", *hostile.SHAPES, *shared], options)


if __name__ == "__main__":
    run()
