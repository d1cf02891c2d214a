"""Measures what a shipped prefix saves a fresh server: python -m benchmarks.suites.prefixes"""

import json
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from time import perf_counter

from tokenizers import Tokenizer

from benchmarks.contenders import THREADS, published, run, scratch
from benchmarks.figures import Figure, interleave, run_suite
from benchmarks.suites.release import WORK
from benchmarks.suites.serving import HOST, server
from stages.lib.probes import prose

PREFIX_TOKENS, REPEATS = 2000, 3
_TEMPLATE_TOKENS = 4
"""SmolLM2's template puts this many around a system prompt."""
QUESTION = {"role": "user", "content": "What is this text about?"}
PIPELINE = (sys.executable, "-m", "pipeline")


def first_answer(pack: Path, system: dict[str, str]) -> tuple[float, dict]:
    """Start a server, and return the milliseconds of its first request, for one token, with the reply."""
    body = json.dumps({"messages": [system, QUESTION], "max_tokens": 1, "temperature": 0})
    serving = server(*PIPELINE, "serve", "--program", pack, f"hw.threads={THREADS}")
    with serving as port, closing(HTTPConnection(HOST, port)) as connection:
        started = perf_counter()
        connection.request("POST", "/v1/chat/completions", body, {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
        return 1000 * (perf_counter() - started), reply


def shipped_prefix() -> Iterator[Figure]:
    tokenizer = Tokenizer.from_file(str(published("smollm2_135m") / "tokenizer.json"))
    ids = tokenizer.encode(prose.ESSAY * 20).ids[: PREFIX_TOKENS - _TEMPLATE_TOKENS]
    system = {"role": "system", "content": tokenizer.decode(ids)}
    with scratch() as folder:
        (opening := folder / "agent.json").write_text(json.dumps([system]))
        for name, files in {"with": opening, "without": ""}.items():
            settings = ("precision=int4", f"prefixes=[{files}]", f"cache.dir={WORK / 'cache-ours'}")
            run(*PIPELINE, "pack", *settings, "--out", folder / name)
        contenders = {name: partial(first_answer, folder / name, system) for name in ("with", "without")}
        results = interleave(contenders, REPEATS).values()
    (ours, shipped), (theirs, computed) = (zip(*own, strict=True) for own in results)
    assert shipped[0]["usage"]["prompt_tokens_details"]["cached_tokens"] == PREFIX_TOKENS, shipped[0]
    assert shipped[0]["choices"] == computed[0]["choices"]
    work = f"SmolLM2 int4: a fresh server's first token, after a shipped prefix of {PREFIX_TOKENS} tokens"
    yield Figure(work, "ms", ours, "not shipped", theirs, at_most=0.1)


if __name__ == "__main__":
    run_suite(shipped_prefix)
