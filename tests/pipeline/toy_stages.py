"""Stages that take no time and import nothing heavy. Each file they write depends on all that they read.

The file named by $TOY_SCRIPT tells them when to misbehave, and they sign a journal beside it.
"""

import hashlib
import json
import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from stages.errors import StageError, ValidationError
from stages.lib.cores import usable_cores
from stages.lib.models.facts import LayerLayout, ModelFacts, Sizes, VisionFacts


def describe(checkpoint, options):
    config = json.loads((checkpoint.root / (checkpoint.gguf_file or "config.json")).read_text())
    has_tower = config.get("tower", False) and options.vision is not False
    return ModelFacts(
        architecture=config["architectures"][0],
        family="Toy",
        model_type="toy",
        layers=options.layers or 2,
        vocab_size=100,
        max_context=config.get("context", 8192),
        context_limit_reason="its config",
        sliding_window=None,
        experts=0,
        stop_token_ids=(),
        sizes=Sizes(config.get("parameters", 1000), 10, False, 10, 10 * has_tower, 8, 0),
        vision=VisionFacts(16, 2, 2, 0, 1, 2, 3) if has_tower else None,
        layout=LayerLayout(heads=1, kv_heads=1, head_width=2, attention_layers=1),
    )


def load(out, options, progress, *, checkpoint, files=None):
    with _scripted("load", options):
        facts = describe(checkpoint, options)
        facts.write(out)
        (out / "config.json").write_text(json.dumps([facts.architecture, facts.layers, bool(facts.vision)]))
        (out / "index.json").write_text(json.dumps(sorted(checkpoint.portable_weights)))
        (out / "tokenizer").mkdir()
        (out / "tokenizer/tokenizer.json").write_text(checkpoint.files.get("tokenizer.json", ""))


def transform(out, options, progress, *, model):
    with _scripted("transform", options):
        (out / "graph.onnx").write_text(_digest(options, model / "config.json"))


def calibrate_survey(out, options, progress, *, graph, model, checkpoint, files=None):
    with _scripted("survey", options):
        noise = os.urandom(8).hex() if _orders("survey", options).get("unsteady") else ""
        texts = "".join(path.read_text() for path in (files or {}).values())
        (out / "findings.json").write_text(_digest(options) + noise + texts)


def calibrate(out, options, progress, *, survey, graphs, model, checkpoint):
    with _scripted("calibrate", options):
        unsteady = _orders("calibrate", options).get("unsteady")
        digest = os.urandom(32).hex() if unsteady else _digest(options, survey / "findings.json")
        (out / "overrides.json").write_text(digest)


def export(out, options, progress, *, graph, model, checkpoint, overrides=None):
    given = [overrides / "overrides.json"] if overrides else []
    with progress.task("writing weights", 2) as advance, _scripted("export", options):
        (out / "model.onnx").write_text(_digest(options, graph / "graph.onnx", model / "index.json", *given))
        advance(1)
        (out / "model.onnx.data").write_bytes(_weights(checkpoint, progress))
        if _orders("export", options).get("unsteady"):
            (out / "model.onnx").write_text(os.urandom(8).hex())


def compile_prepare(out, options, progress, *, export):
    with _scripted("compile", options):
        digest = _digest(options, export / "model.onnx", export / "model.onnx.data")
        (out / "program.json").write_text(digest)
        (out / "specializations.json").write_text(repr((options.shapes, options.image_sizes)))
        (out / "compile.log").write_text(f"{time.time()}\n")
        if options.target == "cpu":
            (out / "qpc").mkdir()
            (out / "qpc/model.onnx").write_text(digest)


def compile_vendor(out, options, progress, *, export, prepared, files):
    with _scripted("vendor", options):
        (out / "qpc").mkdir()
        digest = _digest(options.argv, export / "model.onnx.data", prepared / "specializations.json")
        unsteady = _orders("vendor", options).get("unsteady")
        (out / "qpc/programqpc.bin").write_text(os.urandom(32).hex() if unsteady else digest)


def reference(out, options, progress, *, model, checkpoint, exports=None, overrides=None):
    with _scripted("reference", options):
        (out / "logits.bin").write_bytes(hashlib.sha256(_weights(checkpoint, progress)).digest())
        (out / "index.json").write_text(_digest(options, model / "tokenizer/tokenizer.json"))


def validate(out, options, progress, *, model, reference, programs):
    with _scripted("validate", options):
        for folder in programs.values():
            weights = (folder.parent / "model.onnx.data").read_bytes()
            if hashlib.sha256(weights).digest() != (reference / "logits.bin").read_bytes():
                raise ValidationError("The program has other weights.", {"ok": False})
        (out / "report.json").write_text(json.dumps({"ok": True, "summary": "the weights agree"}))


def _weights(checkpoint, progress):
    return b"".join(checkpoint.path(name, progress).read_bytes() for name in sorted(checkpoint.weights))


def _digest(options, *paths):
    return hashlib.sha256(repr([options, *(path.read_bytes() for path in paths)]).encode()).hexdigest()


def _orders(stage, options):
    orders = json.loads(Path(os.environ["TOY_SCRIPT"]).read_text()).get(stage, {})
    return orders if orders.get("when", "") in repr(options) else {}


@contextmanager
def _scripted(stage, options):
    orders, journal = _orders(stage, options), Path(os.environ["TOY_SCRIPT"]).with_name("journal")

    def sign(event):
        with journal.open("a") as file:
            file.write(json.dumps([event, stage, os.getpid(), os.environ.get("PIPELINE_CACHE")]) + "\n")

    sign("begin")
    yield
    deadline = time.monotonic() + 120
    while "until" in orders and not Path(orders["until"]).exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    while journal.read_text().count(f'"begin", "{stage}"') < orders.get("company", 0):
        assert time.monotonic() < deadline, "no other run of this stage began"
        time.sleep(0.01)
    if "die_once" in orders and not Path(orders["die_once"]).exists():
        Path(orders["die_once"]).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    if "append_to" in orders:
        with Path(orders["append_to"]).open("ab") as file:
            file.write(b"more")
    if "count_threads" in orders:
        reserved = sys.modules["ray"].get_runtime_context().get_assigned_resources()["CPU"]
        counts = {"reserved": reserved, "ours": usable_cores(), "OpenMP": os.environ["OMP_NUM_THREADS"]}
        Path(orders["count_threads"]).write_text(json.dumps(counts))
    if "print" in orders:
        os.write(1, orders["print"].encode())
    if "fail" in orders:
        raise {"stage": StageError, "bug": KeyError}[orders["fail"]](f"{stage} was told to fail")
    if "invalid" in orders:
        raise ValidationError("The logits are wrong.", {"ok": False, "max_error": float("nan")})
    sign("end")
