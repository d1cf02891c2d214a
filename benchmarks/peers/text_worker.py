"""Times one way of embedding or reranking the suite's texts, in whichever environment holds it.

python -m benchmarks.peers.text_worker ours|torch|onnx|openvino embed|rerank MODEL FOLDER THREADS

It prints a line when it is ready. Then it answers each line with the seconds of one pass, and its rows.
sentence-transformers' int8 back ends are exported into FOLDER by its own functions, with their defaults.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.retrieval_texts import searches

Pass = Callable[[list[dict]], np.ndarray]
_INT8_FILES = {
    "onnx": "onnx/model_qint8_avx512_vnni.onnx",
    "openvino": "openvino/openvino_model_qint8_quantized.xml",
}


def documents(work: list[dict]) -> list[str]:
    return [document for search in work for document in search["documents"]]


def ours(use: str, path: str, threads: int) -> Pass:
    import pipeline

    program = pipeline.load_program(path, threads=threads)
    if use == "embed":
        return lambda work: program.embed(documents(work)).vectors
    return lambda work: np.concatenate([program.rerank(**search).scores for search in work])


def theirs(backend: str, use: str, checkpoint: str, folder: Path, threads: int) -> Pass:
    """They get all the pairs in one call, so that they can sort them by length and pad least."""
    import sentence_transformers
    import torch

    torch.set_num_threads(threads)
    kind = sentence_transformers.SentenceTransformer if use == "embed" else sentence_transformers.CrossEncoder
    if backend == "torch":
        model = kind(checkpoint, device="cpu")
    else:
        if not (folder / _INT8_FILES[backend]).exists():
            export_int8(kind(checkpoint, device="cpu", backend=backend), folder)
        settings = {"file_name": _INT8_FILES[backend], **with_threads(backend, threads)}
        model = kind(str(folder), device="cpu", backend=backend, model_kwargs=settings)
    if use == "embed":
        return lambda work: model.encode(documents(work))
    return lambda work: model.predict([(each["query"], text) for each in work for text in each["documents"]])


def export_int8(model, folder: Path) -> None:
    from sentence_transformers import (
        export_dynamic_quantized_onnx_model,
        export_static_quantized_openvino_model,
    )

    model.save_pretrained(str(folder))
    if model.backend == "onnx":
        export_dynamic_quantized_onnx_model(model, "avx512_vnni", str(folder))
        return
    # Its default data set is on the Hub. The suite's own texts are the best that it could be calibrated on.
    (data := folder / "calibration").mkdir(exist_ok=True)
    (data / "train.jsonl").write_text(
        "\n".join(json.dumps({"text": text}) for text in documents(searches())[::30])
    )
    names = {"dataset_name": str(data), "dataset_config_name": "default", "dataset_split": "train"}
    export_static_quantized_openvino_model(model, None, str(folder), column_name="text", **names)


def with_threads(backend: str, threads: int) -> dict:
    if backend == "openvino":
        return {"ov_config": {"INFERENCE_NUM_THREADS": threads}}
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return {"session_options": options, "provider": "CPUExecutionProvider"}


def main(backend: str, use: str, model: str, folder: str, threads: int) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The exporters log to stdout.
    run = (
        ours(use, model, threads) if backend == "ours" else theirs(backend, use, model, Path(folder), threads)
    )
    run((work := searches())[:2])
    print("ready", file=answers)
    for _ in sys.stdin:
        started, rows = perf_counter(), run(work)
        print(json.dumps([perf_counter() - started, rows.tolist()]), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:5], int(sys.argv[5]))
