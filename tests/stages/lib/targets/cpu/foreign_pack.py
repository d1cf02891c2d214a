"""Checks a pack that another machine built. test_arm.py runs these tests under emulation."""

import os
from pathlib import Path

import pytest

import pipeline
from stages.lib.runtime.bundle import PartFiles
from stages.lib.targets.cpu.compilation import INSTRUCTION_SETS
from stages.lib.uses.generate import short_probe
from tests.stages.lib.targets.cpu.operators import each_instruction_set
from tests.stages.lib.targets.cpu.test_same_bits import check_same_bits

pytestmark = each_instruction_set


@pytest.fixture
def pack():
    return Path(os.environ["PIPELINE_TESTS_PACK"])


def test_it_passes_its_probe(pack, instruction_set, monkeypatch):
    check, faults = short_probe.check_program, []
    monkeypatch.setattr(short_probe, "check_program", lambda *given: faults.append(check(*given)) or "")
    with pipeline.load_program(pack, kernels=instruction_set) as program:
        assert program.runner.endswith(f"our {INSTRUCTION_SETS[instruction_set].title} kernels")
    assert faults == [""]


@pytest.mark.exhaustive
def test_logits_do_not_depend_on_how_a_sequence_is_run(pack, instruction_set):
    check_same_bits(PartFiles.at(pack / "language/lang"), instruction_set, threads=16, examples=1)
