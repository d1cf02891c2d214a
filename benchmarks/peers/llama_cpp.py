"""Runs llama.cpp, which benchmarks/Makefile builds for this processor. $LLAMA_CPP names another build."""

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from benchmarks.contenders import ROOT, THREADS, Rates, run

SOURCE = Path(os.environ.get("LLAMA_CPP", ROOT / ".venv-bench" / "llama.cpp"))

# The converter refuses a tokenizer that it does not know, and timing needs none.
_WITHOUT_TOKENIZER = """
import runpy, sys
del sys.argv[0]
sys.path.insert(0, sys.argv[0].rpartition("/")[0])
from conversion.base import TextModel
prepare = TextModel.prepare_metadata
def without_tokenizer(self, vocab_only):
    self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])
    self.set_vocab = self._set_vocab_none
    prepare(self, vocab_only)
TextModel.prepare_metadata = without_tokenizer
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def is_built() -> bool:
    if not (found := program("llama-quantize").exists()):
        print(f"Skipped: {SOURCE} holds no build of llama.cpp. Use `make bench`, or set LLAMA_CPP.")
    return found


def program(name: str) -> Path:
    return SOURCE / "build" / "bin" / name


def convert(
    checkpoint: Path,
    folder: Path,
    formats: Iterable[str],
    *,
    seeded: bool = False,
    calibration: Path | None = None,
) -> dict[str, Path]:
    """Write a checkpoint as a GGUF file in each format, such as `Q4_0`.

    `calibration` is a text to make an importance matrix from.
    """
    original, files = folder / "original.gguf", {name: folder / f"{name}.gguf" for name in formats}
    converter = (SOURCE / "convert_hf_to_gguf.py", checkpoint, "--outtype=bf16", "--outfile", original)
    run(sys.executable, *(("-c", _WITHOUT_TOKENIZER, *converter, "--no-mtp") if seeded else converter))
    importance = ("--imatrix", folder / "importance.gguf") if calibration else ()
    if calibration:
        windows = ("-f", calibration, "--no-escape", "--no-ppl", "-c", 256, "-t", THREADS)
        run(program("llama-imatrix"), "-m", original, *windows, "-o", importance[1])
    for name, file in files.items():
        run(program("llama-quantize"), *importance, original, file, name, THREADS)
    original.unlink()
    return files


def tensor_bytes(file: Path) -> int:
    dump = run(sys.executable, SOURCE / "gguf-py/gguf/scripts/gguf_dump.py", file, "--data-offset")
    return file.stat().st_size - int(dump.stdout)


def rates(file: Path, prompt: int, new: int, batch: int = 1, *, avx2: bool = False) -> Rates:
    """Time a batch of prompts. `avx2` takes the CPU back end that was built for AVX2 alone."""
    back_end = ("env", f"LD_LIBRARY_PATH={SOURCE / 'build-avx2' / 'bin'}") if avx2 else ()
    shapes = ("-c", batch * (prompt + new), "-npp", prompt, "-ntg", new, "-npl", batch)
    bench = (program("llama-batched-bench"), "-m", file, "-t", THREADS, "--output-format", "jsonl")
    timed = run(*back_end, *bench, *shapes)
    found = json.loads(next(line for line in timed.stdout.splitlines() if line.startswith("{")))
    return Rates(found["speed_pp"], found["speed_tg"])
