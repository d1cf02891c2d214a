"""Send a server many requests, of which a fifth are dropped midway and a tenth are malformed.

It must lose no slot, give no status 500, and keep its memory flat. Then a server whose memory is capped gets
the requests of hostile.py, each at its size and at ten times that.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil

from tests.pipeline.server import hostile
from tests.pipeline.server.qwen import write_checkpoint
from tests.pipeline.server.running import as_command, wait_until

CLIENTS, ROUNDS = 8, 10
WARM_UP_ROUNDS = 3
"""These fill the store of prefixes and the allocators' pools."""
MAX_GROWTH_MB = 5
MAX_WAIT_S = 10
WORDS = "the sky is blue and rain falls on é 雨 🌧".split()  # noqa: SIM905
JUNK = [-1.5, "x", [[]], {"a": {}}]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "array", "maxItems": 2}}}
OPTIONS = {"n": 2, "stop": ["e"], "seed": 1, "temperature": 0, "top_p": 0.5, "presence_penalty": 1}


def well_formed(draw):
    """Return a path and a body. Prompts often share their start, so that prefixes are reused."""
    text = " ".join(WORDS[: draw.randrange(len(WORDS))] + draw.choices(WORDS, k=draw.randint(1, 8)))
    body = {"max_tokens": draw.randint(1, 8), "stream": draw.random() < 0.5}
    body |= dict(draw.sample(sorted(OPTIONS.items()), 2))
    if draw.random() < 0.5:
        return "/v1/completions", body | {"prompt": text} | draw.choice(
            [{}, {}, {"echo": True, "logprobs": 2}]
        )
    extra = draw.choice([{}, {}, {"logprobs": True}, {"response_format": SCHEMA}])
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]} | extra


def malformed(draw, body):
    data = json.dumps(body).encode()
    return draw.choice(
        [
            data[: draw.randrange(len(data))],
            draw.randbytes(40),
            body | {draw.choice(["n", "max_tokens", "stream", "top_p", "logit_bias"]): draw.choice(JUNK)},
            body | {"max_tokens": -2},
            body | {"logit_bias": {"99999": 1}},
            body | {"mirostat": 2},
        ]
    )


def drop(server, draw, path, body):
    """Leave while the body is being sent, while the answer waits or runs, or after its first piece."""
    body = {name: value for name, value in body.items() if name not in ("stop", "response_format")}
    data = json.dumps(body | {"max_tokens": 100, "ignore_eos": True}).encode()
    is_cut = draw.random() < 0.2
    with closing(
        server.send(path, data[: -1 if is_cut else None], **{"Content-Length": len(data)})
    ) as connection:
        if body["stream"] and not is_cut:
            with connection.getresponse() as response:
                assert (response.status, response.read(6)) == (200, b"data: ")
        else:
            time.sleep(draw.random() / 50)


def one_request(server, number, seed):
    draw = random.Random(f"{seed} {number}")
    path, body = well_formed(draw)
    if number % 10 < 2:
        drop(server, draw, path, body)
        return "dropped"
    if number % 10 == 2:
        status, answer = server.fetch(path, malformed(draw, body))
        assert (status, answer["error"]["type"]) == (400, "invalid_request_error"), answer
        return "refused"
    status, answer = server.fetch(path, body)
    assert status == 200, answer
    assert answer.endswith("data: [DONE]\n\n") if body["stream"] else answer["choices"], answer
    return "answered"


def soak(server, requests, seed):
    """Return how many requests ended in each way, once the server has shown that it is whole."""
    failures = server.metric("requests_total", status="500")
    with ThreadPoolExecutor(CLIENTS) as clients:
        outcomes = Counter(clients.map(lambda number: one_request(server, number, seed), range(requests)))
    wait_until(server.is_idle)
    assert server.metric("requests_total", status="500") == failures

    # If every slot is there, that many answers all begin before any of them ends.
    slots = int(server.metric("slots"))
    body = {"prompt": "a", "n": slots, "max_tokens": 40, "ignore_eos": True, "stream": True, "logprobs": 0}
    events = server.fetch("/v1/completions", body)[1].split("\n\n")[:39]
    assert len({json.loads(event.removeprefix("data: "))["choices"][0]["index"] for event in events}) == slots
    return outcomes


def build(overrides):
    """A server that had built its program would hold freed memory, in which a leak could hide."""
    subprocess.run([sys.executable, "-m", "pipeline", *overrides], check=True)


def ordinary_traffic(overrides, options):
    build(overrides)
    outcomes, memory = Counter(), []
    with as_command("serve", *overrides) as server:
        for number in range(ROUNDS):
            outcomes += soak(server, options.requests // ROUNDS, f"{options.seed} {number}")
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
            print(f"{outcomes.total()} requests: {dict(outcomes)}, {memory[-1]:.1f} MB", flush=True)
        print(f"{server.metric('requests_total', status='499'):.0f} clients left before their answer's end.")
    growth = max(memory[WARM_UP_ROUNDS:]) - memory[WARM_UP_ROUNDS - 1]
    assert growth < MAX_GROWTH_MB, f"Memory grew by {growth:.1f} MB after the warm-up."
    print(f"No slot was lost and no request failed. Memory grew by {growth:.1f} MB after the warm-up.")


def hostile_traffic(overrides, options):
    build(overrides)
    with as_command("serve", *overrides, "--client-timeout-s=10") as server:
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
        ordinary_traffic(["ctx_len=256", "full_batch_size=4", *shared, *options.overrides], options)
        checkpoint = write_checkpoint("xml", Path(folder), max_position_embeddings=hostile.CTX_LEN)
        hostile_traffic([f"model={checkpoint}", *hostile.SHAPES, *shared], options)


if __name__ == "__main__":
    run()
