"""Times embedding and reranking beside their peers: python -m benchmarks.suites.retrieval

$RETRIEVAL_VENV names another environment for sentence-transformers' ONNX and OpenVINO back ends.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from time import perf_counter

import numpy as np

from benchmarks.contenders import ROOT, THREADS, downloaded, ours, run, scratch
from benchmarks.figures import Figure, interleave, run_suite
from benchmarks.peers import llama_cpp
from benchmarks.peers.text_worker import documents
from benchmarks.retrieval_texts import DOCUMENTS, QUERIES, searches
from benchmarks.suites.serving import HOST, server

PEERS_PYTHON = Path(os.environ.get("RETRIEVAL_VENV", ROOT / ".venv-bench" / "retrieval"), "bin", "python")
MODELS = {"embed": "sentence-transformers/all-MiniLM-L6-v2", "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2"}
REPEATS = int(os.environ.get("REPEATS", "3"))
TORCH, ONNX, OPENVINO, LLAMA = "sentence-transformers", "its ONNX int8", "its OpenVINO int8", "llama.cpp Q8_0"
Timer = Callable[[], tuple[float, list]]
"""Makes one pass over the texts, and returns its seconds and its rows."""


def program(use: str, precision: str, folder: Path) -> str:
    built = ours(downloaded(MODELS[use]), folder / "cache", f"precision={precision}", until="validate")
    return built.build["programs"]["text_qpc_path"]


@contextmanager
def worker(python: Path | str, backend: str, use: str, model: Path | str, folder: Path) -> Iterator[Timer]:
    words = (python, "-m", "benchmarks.peers.text_worker", backend, use, model, folder / backend, THREADS)
    log = folder / f"{backend}.log"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        log.open("w") as errors,
        subprocess.Popen(list(map(str, words)), stderr=errors, cwd=ROOT, **pipes) as own,
    ):
        if not own.stdout.readline():
            sys.exit(f"{backend} failed:\n{log.read_text()[-2000:]}")

        def timer() -> tuple[float, list]:
            print(file=own.stdin, flush=True)
            return json.loads(own.stdout.readline())

        yield timer


@contextmanager
def llama_server(use: str, checkpoint: Path, folder: Path) -> Iterator[Timer]:
    """Each request has one query's documents. A batch attends across all its tokens, so it is short."""
    (gguf,) = llama_cpp.convert(checkpoint, folder, ["Q8_0"]).values()
    shapes = f"--threads {THREADS} --parallel 8 --ctx-size 4096 --batch-size 512 --ubatch-size 512".split()
    flag, work = "--embeddings" if use == "embed" else "--reranking", searches()
    with server(llama_cpp.program("llama-server"), "--model", gguf, flag, *shapes) as port:

        def rows(search: dict) -> list:
            path, body = (
                ("embeddings", {"input": search["documents"]}) if use == "embed" else ("rerank", search)
            )
            with closing(HTTPConnection(HOST, port)) as connection:
                connection.request("POST", f"/v1/{path}", json.dumps(body))
                answer = json.load(connection.getresponse())
            listed = sorted(answer["data" if use == "embed" else "results"], key=lambda each: each["index"])
            return [each["embedding" if use == "embed" else "relevance_score"] for each in listed]

        def timer() -> tuple[float, list]:
            started, found = perf_counter(), [row for search in work for row in rows(search)]
            return perf_counter() - started, found

        rows(work[0])
        yield timer


def agreement(use: str, rows: list, original: list) -> float:
    """Return the mean cosine of vectors, or the share of queries with the same best document, in percent."""
    found, truth = np.array(rows), np.array(original)
    if use == "rerank":
        return 100 * np.mean(np.equal(*(each.reshape(QUERIES, -1).argmax(1) for each in (found, truth))))
    return 100 * np.mean(
        (found * truth).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(truth, axis=1)
    )


def compare(use: str) -> Iterator[Figure]:
    if not llama_cpp.is_built():
        return
    checkpoint, name = downloaded(MODELS[use]), MODELS[use].partition("/")[2]
    with scratch() as folder, ExitStack() as stack:
        contenders = {
            **{
                each: worker(sys.executable, "ours", use, program(use, each, folder), folder)
                for each in ("fp32", "int8")
            },
            TORCH: worker(sys.executable, "torch", use, checkpoint, folder),
            ONNX: worker(PEERS_PYTHON, "onnx", use, checkpoint, folder),
            OPENVINO: worker(PEERS_PYTHON, "openvino", use, checkpoint, folder),
            LLAMA: llama_server(use, checkpoint, folder),
        }
        passes = interleave({who: stack.enter_context(each) for who, each in contenders.items()}, REPEATS)
    rates = {who: [QUERIES * DOCUMENTS / seconds for seconds, _ in own] for who, own in passes.items()}
    agrees = {who: [float(agreement(use, own[0][1], passes[TORCH][0][1]))] for who, own in passes.items()}
    yield Figure(f"{name} fp32", "texts/s", rates["fp32"], TORCH, rates[TORCH], at_least=1.2)
    yield Figure(f"{name} int8", "texts/s", rates["int8"], f"{TORCH} in fp32", rates[TORCH], at_least=2.5)
    for peer in (ONNX, OPENVINO, LLAMA):
        yield Figure(f"{name} int8", "texts/s", rates["int8"], peer, rates[peer], at_least=1.2)
    # A cosine is given by its distance from 1, which three digits can show.
    work = f"{name} int8: " + ("1 - mean cosine" if use == "embed" else "other top result")
    best = max((ONNX, OPENVINO, LLAMA), key=lambda peer: median(rates[peer]))
    yield Figure(work, "%", [100 - agrees["int8"][0]], at_most=0.1 if use == "embed" else 2)
    yield Figure(f"{work}, of the fastest peer, {best}", "%", [100 - agrees[best][0]])


def embedding() -> Iterator[Figure]:
    return compare("embed")


def reranking() -> Iterator[Figure]:
    return compare("rerank")


def many_texts() -> Iterator[Figure]:
    """Time whole commands, on the texts and on ten copies of them."""
    lines = "".join(f"{text}\n" for text in documents(searches()))
    with scratch() as folder:
        command = (sys.executable, "-m", "pipeline", "embed", "--program", program("embed", "int8", folder))

        def embed(copies: int) -> Callable:
            (path := folder / f"{copies}.txt").write_text(lines * copies)
            return lambda: run(
                *command, f"hw.threads={THREADS}", "--input", path, "--out", folder / "out.npy"
            )

        few, many = interleave({"few": embed(1), "many": embed(10)}, REPEATS).values()
    work, peer = "`embed` on 20,000 texts in int8", "2,000 texts"
    yield Figure(work, "s", [each.seconds for each in many], peer, [each.seconds for each in few], at_most=10)
    mib = [[each.gib * 1024 for each in runs] for runs in (many, few)]
    yield Figure(f"{work}: peak memory", "MiB", mib[0], peer, mib[1], at_most=1.1)


if __name__ == "__main__":
    run_suite(embedding, reranking, many_texts)
