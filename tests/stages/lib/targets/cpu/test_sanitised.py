"""Runs the operators' tests again under AddressSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from stages.lib.targets.cpu.compilation import INSTRUCTION_SETS, compile_library
from tests.stages.lib.targets.cpu.operators import SANITISED, THOROUGH, each_instruction_set, runs_here

HERE = Path(__file__).parent


def compilers_library(name):
    return subprocess.run(["cc", f"-print-file-name={name}"], capture_output=True, text=True).stdout.strip()


@pytest.mark.slow
def test_no_operator_touches_memory_that_is_not_its_own(tmp_path):
    if not (fastest := next(filter(runs_here, INSTRUCTION_SETS), None)):
        pytest.skip("our kernels cannot run here")
    run_sanitised(fastest, tmp_path)


@pytest.mark.exhaustive
@each_instruction_set
def test_nor_with_any_instruction_set_and_all_examples(instruction_set, tmp_path, monkeypatch):
    monkeypatch.setenv(THOROUGH, "1")
    run_sanitised(instruction_set, tmp_path)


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
