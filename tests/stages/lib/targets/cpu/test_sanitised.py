"""Runs the operators' tests again under AddressSanitizer, and the threads under ThreadSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from stages.lib.targets.cpu.compilation import INSTRUCTION_SETS, SOURCES, compile_library
from tests.stages.lib.targets.cpu.operators import (
    FASTEST,
    SANITISED,
    THOROUGH,
    each_instruction_set,
    needs_our_kernels,
)

HERE = Path(__file__).parent


def compilers_library(name):
    return subprocess.run(["cc", f"-print-file-name={name}"], capture_output=True, text=True).stdout.strip()


@pytest.mark.slow
@needs_our_kernels
def test_no_operator_touches_memory_that_is_not_its_own(tmp_path):
    run_sanitised(FASTEST, tmp_path)


@pytest.mark.exhaustive
@each_instruction_set
def test_nor_with_any_instruction_set_and_all_examples(instruction_set, tmp_path, monkeypatch):
    monkeypatch.setenv(THOROUGH, "1")
    run_sanitised(instruction_set, tmp_path)


@needs_our_kernels
def test_the_threads_need_no_stronger_order_of_memory_than_they_ask_for(tmp_path):
    """x86 orders more than Arm does, even under emulation. The sanitiser grants only what C promises."""
    sources = HERE / "jobs.c", SOURCES / "threads.c", SOURCES / "crowding.c"
    flags = "-fsanitize=thread", "-O1", "-pthread", *INSTRUCTION_SETS[FASTEST].flags
    subprocess.run(["cc", *flags, "-I", SOURCES, *sources, "-o", tmp_path / "jobs"], check=True)
    for threads in ("3", "16"):
        ran = subprocess.run([tmp_path / "jobs", threads], capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr[:4000]


def run_sanitised(instruction_set, tmp_path):
    compile_library(instruction_set, tmp_path, ["-fsanitize=address", "-Og"])
    # The sanitiser must come first, and needs the C++ library in place to see ONNX Runtime's exceptions.
    preloaded = " ".join(map(compilers_library, ["libasan.so", "libstdc++.so"]))
    variables = {SANITISED: str(tmp_path), "LD_PRELOAD": preloaded, "ASAN_OPTIONS": "detect_leaks=0"}
    tests = [HERE / f"test_{name}.py" for name in ("products", "mixers", "plans", "texts")]
    command = [sys.executable, "-m", "pytest", "-x", "--capture=sys", "-k", instruction_set, *tests]
    ran = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[:4000] + ran.stdout[-4000:]
    assert "skipped" not in ran.stdout
