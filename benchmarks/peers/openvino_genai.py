"""Runs OpenVINO GenAI, which benchmarks/Makefile installs. $OPENVINO_VENV names another environment."""

import json
import os
import random
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.contenders import NEW_TOKENS, PROMPT_TOKENS, ROOT, THREADS, Rates

PYTHON = Path(os.environ.get("OPENVINO_VENV", ROOT / ".venv-bench" / "openvino"), "bin", "python")


@contextmanager
def timer(checkpoint: Path, folder: Path) -> Iterator[Callable[[], Rates] | None]:
    """Give a function that times the int4 export, or None if OpenVINO cannot export or load the model."""
    log, words = folder / "openvino.log", (checkpoint, folder / "openvino", THREADS, NEW_TOKENS)
    command = [str(PYTHON), "-m", "benchmarks.peers.openvino_worker", *map(str, words)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, cwd=ROOT, **pipes) as worker:

        def rates() -> Rates:
            # Each prompt is new, so that its prefix cache has nothing to offer.
            print(random.choices(range(100, 5000), k=PROMPT_TOKENS), file=worker.stdin, flush=True)
            return Rates(*json.loads(worker.stdout.readline()))

        if is_ready := worker.stdout.readline():
            rates()  # The first run compiles its kernels.
        else:
            print(f"OpenVINO is left out, because it failed:\n{log.read_text()[-1000:]}")
        yield rates if is_ready else None
