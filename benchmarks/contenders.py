"""Runs our build and the peers', each as a whole process, and supplies their checkpoints.

Nothing heavy is imported here: a child's peak memory starts from its parent's.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from time import perf_counter

ROOT = Path(__file__).parents[1]
CONFIGS = Path(os.environ.get("BENCHMARK_CONFIGS", ROOT.parent / "shared" / "configs"))
"""This folder holds `<Owner>--<Name>/config.json` for the models whose weights are seeded."""
THREADS = 2
PROMPT_TOKENS, NEW_TOKENS = 128, 64

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])


@dataclass(frozen=True)
class Rates:
    """Holds the tokens that are prefilled, and that are decoded, in a second."""

    prefill: float
    decode: float


@dataclass(frozen=True)
class Run:
    seconds: float
    gib: float
    """The process's peak resident memory."""
    stdout: str
    cpu_seconds: float
    """The time of all its threads, which other work on the machine changes far less than `seconds`."""

    @property
    def build(self) -> dict:
        return json.loads(self.stdout)["builds"][0]

    def stage_seconds(self, stage: str) -> float:
        return sum(step["seconds"] for step in self.build["stages"] if step["stage"] == stage)


def run(*command: object, cwd: Path = ROOT) -> Run:
    os.sync()  # What an earlier run left unwritten is not this one's to pay for.
    with TemporaryFile("w+") as stdout, TemporaryFile("w+", errors="replace") as stderr:
        started = perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=stdout, stderr=stderr, cwd=cwd)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = perf_counter() - started, status
        stdout.seek(0)
        stderr.seek(0)
        if status:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{stderr.read()[-2000:]}")
        return Run(seconds, usage.ru_maxrss / 2**20, stdout.read(), usage.ru_utime + usage.ru_stime)


def ours(checkpoint: Path | str, cache: Path, *overrides: str, until: str = "compile") -> Run:
    """Build with no speculation and no draft head, as the peers do, unless the overrides say otherwise."""
    settings = (
        f"model={checkpoint}",
        f"cache.dir={cache}",
        f"until={until}",
        "speculation.method=off",
        *overrides,
    )
    return run(sys.executable, "-m", "pipeline", *settings, "--json")


def genai(checkpoint: Path, out: Path, precision: str) -> Run:
    builder = (sys.executable, "-m", "onnxruntime_genai.models.builder")
    return run(*builder, "-i", checkpoint, "-o", out, "-p", precision, "-e", "cpu", "-c", out / "scratch")


def mobius(checkpoint: Path, out: Path) -> Run:
    return run(Path(sys.executable).with_name("mobius"), "build", "--config", checkpoint, "--ep", "cpu", out)


@contextmanager
def scratch() -> Iterator[Path]:
    with TemporaryDirectory(prefix="benchmark-") as folder:
        yield Path(folder)


def published(preset: str) -> Path:
    from omegaconf import OmegaConf

    model = OmegaConf.load(ROOT / "conf" / "model" / f"{preset}.yaml")
    return downloaded(model.source, model.revision)


def downloaded(model_id: str, revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    wanted, exported = ["*.json", "*.txt", "*.safetensors"], ["onnx/*", "openvino/*"]
    return Path(
        snapshot_download(model_id, revision=revision, allow_patterns=wanted, ignore_patterns=exported)
    )


def config_of(model_id: str) -> Path | None:
    if (folder := CONFIGS / model_id.replace("/", "--")).is_dir():
        return folder
    print(f"Skipped: {folder} is absent. Put the config.json of {model_id} there, or set BENCHMARK_CONFIGS.")
    return None


def chosen_share(checkpoint: Path) -> float:
    """Return the share of a layer's experts that one token chooses."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    config = config.get("text_config", config)
    return config.get("num_experts_per_tok", 1) / config.get(
        "num_experts", config.get("num_local_experts", 1)
    )


def qwen_config(folder: Path, layers: int = 4) -> bool:
    """Write Qwen3.5-35B-A3B's config if it is here, with its vocabulary cut to suit so many layers."""
    if config := config_of("Qwen/Qwen3.5-35B-A3B"):
        text = json.loads((config / "config.json").read_bytes())["text_config"]
        text |= {
            "architectures": ["Qwen3_5MoeForCausalLM"],
            "vocab_size": text["vocab_size"] * layers // text["num_hidden_layers"],
        }
        (folder / "config.json").write_text(json.dumps(text | {"eos_token_id": 0}))
    return config is not None


@contextmanager
def seeded(config: Path, *flags: object) -> Iterator[Path]:
    with scratch() as folder:
        run(sys.executable, "-m", "benchmarks.checkpoints", config, folder / "checkpoint", *flags)
        yield folder / "checkpoint"
