"""A small world to test the engine in: the real stage graph and options, with `toy_stages` to run them."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import yaml

import pipeline
from pipeline.config.files import BUILT_IN, read
from pipeline.engine.cache.manifest import MANIFEST

REPOSITORY = Path(__file__).parents[2]
STAGES = {"load", "transform", "export", "compile", "reference", "validate"}
ARTIFACTS = len(STAGES) + 1
"""Without a vendor's compiler, compile stores what it prepared and the program."""


class Toy:
    def __init__(self, folder):
        self.folder = folder
        self.cache = folder / "cache"
        self.conf = folder / "conf"
        self.script = folder / "script.json"
        self.checkpoint = write_checkpoint(folder / "checkpoint")
        self.weights = self.checkpoint / "model.safetensors"
        (self.conf / "stages").mkdir(parents=True)
        for name in {*STAGES, "calibrate_survey", "calibrate", "compile_prepare", "compile_vendor"} - {
            "compile"
        }:
            declared = read(BUILT_IN / f"stages/{name}.yaml")
            declared |= {"run": f"tests.pipeline.toy_stages:{name}", "imports": []}
            if "describe" in declared:
                declared["describe"] = "tests.pipeline.toy_stages:describe"
            (self.conf / f"stages/{name}.yaml").write_text(yaml.safe_dump(declared))
        self.order()

    @property
    def overrides(self):
        return [f"model={self.checkpoint}", f"cache.dir={self.cache}", "validate.layerwise=false"]

    @property
    def arguments(self):
        return ["--config-dir", str(self.conf), *self.overrides]

    def order(self, **orders):
        """Tell stages how to behave from now on."""
        self.script.write_text(json.dumps(orders, default=str))

    def sweep(self, *overrides, **options):
        return pipeline.build(self.overrides, overrides, config_dir=self.conf, multirun=True, **options)

    def build(self, *overrides, **options):
        result = self.sweep(*overrides, **options)
        result.raise_for_failure()
        return result.builds[0]

    def start(self, *arguments):
        """The command line, in a process of its own."""
        return subprocess.Popen(
            [sys.executable, "-m", "pipeline", *self.arguments, *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": str(REPOSITORY)},
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=heed_signals,
        )

    def journal(self):
        path = self.folder / "journal"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def runs(self):
        """Every stage that has begun, in order."""
        return [stage for event, stage, *_ in self.journal() if event == "begin"]


def heed_signals():
    """A background job ignores SIGINT, and nohup SIGHUP."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def write_checkpoint(folder, weights=b"weights" * 1000, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"architectures": ["ToyForCausalLM"], **config}))
    if weights is not None:
        (folder / "model.safetensors").write_bytes(weights)
    return folder


def write_adapter(folder, weights=b"adapter", **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "adapter_model.safetensors").write_bytes(weights)
    return folder


def write_snapshot(hub, commit, weights, name="Toy", write=write_checkpoint):
    """Put Owner/`name` at that commit into a Hub cache, as the head of its main branch."""
    repository = hub / f"models--Owner--{name}"
    write(repository / "snapshots" / commit, weights)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)


def having(status, build):
    return {step.stage for step in build.stages if step.status == status}


def artifacts(root, *, reproducible_only=False):
    """The bytes of every file outside the cache's own state and records, logs aside."""
    paths = [path for path in root.rglob("*") if path.is_file() and path.suffix != ".log"]
    left_out = ("_state", "_records", *(("reference-", "validation-") if reproducible_only else ()))
    names = [path.relative_to(root) for path in paths]
    return {
        str(name): (root / name).read_bytes()
        for name in names
        if not any(part.startswith(left_out) for part in name.parts)
    }


def manifests(root):
    return sorted(path.parent for path in root.rglob(MANIFEST))


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
