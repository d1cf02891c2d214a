"""Measures the time from a command to its first token: python -m benchmarks.suites.first_token"""

import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.contenders import run, scratch
from benchmarks.figures import Figure, interleave, run_suite

PROMPTS = {"text": ("--prompt", "Why is the sky blue?"), "ids": ("--token-ids", "1,2,3")}
REPEATS = 9


def first_token() -> Iterator[Figure]:
    """Time whole processes that find their build in the cache, and end after one token."""
    run(sys.executable, "-m", "compileall", "-q", "pipeline", "stages")  # An install does this too.
    with scratch() as cache:
        command = (sys.executable, "-m", "pipeline", "generate", "precision=int4", f"cache.dir={cache}")
        contenders = {
            name: partial(run, *command, *prompt, "--max-new-tokens", 1) for name, prompt in PROMPTS.items()
        }
        # The first round builds.
        text, ids = (
            [ran.seconds for ran in runs[1:]] for runs in interleave(contenders, 1 + REPEATS).values()
        )
    work = "SmolLM2 int4: from the command to the first token of a text"
    yield Figure(work, "s", text, at_most=0.9)
    yield Figure(work, "s", text, "token ids", ids, at_most=1.4)


if __name__ == "__main__":
    run_suite(first_token)
