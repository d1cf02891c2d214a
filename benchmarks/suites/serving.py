"""Measures the server beside llama.cpp's and beside the Python API: python -m benchmarks.suites.serving"""

import json
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from itertools import count
from statistics import median
from tempfile import TemporaryFile
from time import perf_counter, sleep

import pipeline
from benchmarks.contenders import ROOT, THREADS, ours, published, scratch
from benchmarks.figures import Figure, interleave, run_suite
from benchmarks.peers import llama_cpp
from stages.lib.probes import prose

HOST = "127.0.0.1"
CLIENTS = 8
PROMPT_WORDS, NEW_TOKENS, CTX_LEN = 80, 128, 512
SETTLE_S = 0.3
"""Idle thread pools spin for a while, at the cost of whoever runs next."""


@dataclass(frozen=True)
class Round:
    tokens_per_s: float
    """The new tokens of all clients, over the time from the first request to the last answer."""
    ttft_ms: float
    """The median of its requests."""


def prompts(series: int) -> Iterator[str]:
    """Yield prompts that share only the chat template's opening, so that no cache answers the rest."""
    words = prose.ESSAY.split()
    for number in count():
        start = number * 7 % (len(words) - PROMPT_WORDS)
        yield f"{series}.{number} Continue: {' '.join(words[start : start + PROMPT_WORDS])}"


@contextmanager
def server(*command: object) -> Iterator[int]:
    """Run a server that takes --host and --port, and give its port once it is ready."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    words = [str(word) for word in (*command, "--host", HOST, "--port", port)]
    with TemporaryFile("w+") as log, subprocess.Popen(words, stdout=log, stderr=log, cwd=ROOT) as process:
        try:
            while not is_ready(port):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{' '.join(words)} failed:\n{log.read()[-2000:]}")
                sleep(0.1)
            yield port
        finally:
            process.terminate()


def is_ready(port: int) -> bool:
    with suppress(ConnectionError), closing(HTTPConnection(HOST, port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def ask(port: int, prompt: str) -> float:
    """Stream one answer, and return the seconds until its first text.

    The client shares the cores, so it does little: it parses only the first events and the last.
    """
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": NEW_TOKENS, "ignore_eos": True}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    started = perf_counter()
    with closing(HTTPConnection(HOST, port)) as connection:
        connection.request(
            "POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        events = (json.loads(line.removeprefix(b"data: ")) for line in response if line.strip())
        next(event for event in events if event["choices"][0]["delta"].get("content"))
        first = perf_counter()
        last = json.loads(response.read().split(b"\n\n")[-3].removeprefix(b"data: "))
    assert last["usage"]["completion_tokens"] == NEW_TOKENS, last
    return first - started


def one_round(asker: Callable[[str], float], texts: Iterator[str], clients: int, requests: int) -> Round:
    """Each client sends its next request as soon as it has its last answer."""
    asked = [next(texts) for _ in range(requests)]
    sleep(SETTLE_S)
    with ThreadPoolExecutor(clients) as pool:
        started = perf_counter()
        waits = list(pool.map(asker, asked))
        return Round(len(asked) * NEW_TOKENS / (perf_counter() - started), 1000 * median(waits))


def race(
    askers: list[Callable[[str], float]], *, clients: int, requests: int, repeats: int
) -> list[list[Round]]:
    """Give the same prompts to each, and return their rounds without the first, which warms up."""
    contenders = {
        str(at): partial(one_round, asker, prompts(clients), clients, requests)
        for at, asker in enumerate(askers)
    }
    return [rounds[1:] for rounds in interleave(contenders, 1 + repeats).values()]


def serving() -> Iterator[Figure]:
    if not llama_cpp.is_built():
        return
    checkpoint = published("smollm2_135m")
    with scratch() as folder:
        settings = ("precision=int4", f"ctx_len={CTX_LEN}", f"full_batch_size={CLIENTS}")
        program = ours(checkpoint, folder / "cache", *settings).build["programs"]["lang_qpc_path"]
        (gguf,) = llama_cpp.convert(checkpoint, folder, ["Q4_0"]).values()
        peer = (llama_cpp.program("llama-server"), "--model", gguf)
        shapes = ("--threads", THREADS, "--parallel", CLIENTS, "--ctx-size", CLIENTS * CTX_LEN)
        serve = (sys.executable, "-m", "pipeline", "serve", "--program", program, f"hw.threads={THREADS}")
        with server(*serve) as own:
            with server(*peer, *shapes) as theirs:
                rounds = race(
                    [partial(ask, own), partial(ask, theirs)],
                    clients=CLIENTS,
                    requests=2 * CLIENTS,
                    repeats=3,
                )
            work = f"SmolLM2 int4, served to {CLIENTS} clients"
            mine, other = ([each.tokens_per_s for each in side] for side in rounds)
            yield Figure(work, "tokens/s", mine, "llama.cpp", other, at_least=2)
            mine, other = ([each.ttft_ms for each in side] for side in rounds)
            yield Figure(f"{work}: TTFT", "ms", mine, "llama.cpp", other, at_most=1)

            with pipeline.load_program(program, threads=THREADS) as loaded:

                def call(prompt: str) -> float:
                    return loaded.generate(
                        prompt, max_new_tokens=NEW_TOKENS, ignore_stop=True, checkpoint_settings=False
                    ).metrics.ttft_s

                # The difference is smaller than a machine's drift, so the turns are short and many.
                rounds = race([partial(ask, own), call], clients=1, requests=1, repeats=25)
    mine, other = ([1000 * NEW_TOKENS / each.tokens_per_s for each in side] for side in rounds)
    yield Figure(
        "SmolLM2 int4, served to one client: an answer", "ms", mine, "the Python API", other, at_most=1.05
    )


if __name__ == "__main__":
    run_suite(serving)
