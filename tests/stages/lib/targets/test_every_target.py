"""The suite that every target passes: each built-in one, and the toy of docs/reference/targets.md."""

import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from typing import get_args

import numpy as np
import pytest
import yaml

import pipeline
from stages.errors import ValidationError
from stages.lib.ir.kernel_ops import dialect_faults
from stages.lib.probes.statistics import TOLERANCE, relative_error
from stages.lib.targets import find_target, target_names
from stages.lib.targets.protocol import Step
from stages.records import decode
from tests.support.checkpoints import miniature, one_pass, pretrained
from tests.support.hexagon import FP16_TOLERANCE
from tests.support.manual import ROOT
from tests.support.parts import PARTS

PRESETS = {name: name for name in target_names()} | {"toy_target": "toy"}
SHAPES = ("prefill_seq_len=16", "ctx_len=256")
PROMPTS = [list(range(30, 71)), [25], list(range(100, 116))]


@pytest.fixture(scope="module", params=PRESETS)
def name(request, manual):
    return request.param


@pytest.fixture
def target(name):
    return find_target(name)


@pytest.fixture
def device(name, request):
    if name == "gpu":
        request.getfixturevalue("adapter")
    if name == "hexagon":
        request.getfixturevalue("compiler")


@pytest.fixture
def build_for(build, name, manual, device):
    return partial(build, f"hw={PRESETS[name]}", *SHAPES, config_dir=manual / "team")


@pytest.fixture
def run(cli, name, manual):
    return lambda *words: cli(*words, f"hw={PRESETS[name]}", "--config-dir", manual / "team")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return miniature("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def logits_of(llama):
    return partial(one_pass, pretrained(llama))


def test_it_is_found_and_configured_without_a_heavy_import(name, manual):
    script = f"""
import sys
sys.path.append({str(manual)!r})
from stages.lib.targets import find_target
from stages.lib.uses.generate.parts import LANG
target = find_target({name!r})
target.hardware(target.settings(), LANG), target.run_options(target.settings())
print(*sys.modules)
"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert not {"numpy", "onnx", "onnx_ir", "onnxruntime", "torch", "transformers"} & set(ran.stdout.split())


def test_its_preset_holds_its_default_settings(name, target, run):
    settings = decode(target.settings, yaml.safe_load(run("--cfg", "job").stdout)["hw"])
    assert settings == target.settings() and settings.target == name
    for part in PARTS.values():
        assert len({target.hardware(settings, part), target.hardware(target.settings(), part)}) == 1


def test_the_code_that_it_names_for_each_step_exists(target):
    assert set(target.code) == set(get_args(Step))
    for code in target.code.values():
        assert code.modules and all(map(importlib.util.find_spec, code.modules))
        assert all(map(importlib.metadata.version, code.tools))


def test_its_dialect_implements_the_schema(target):
    dialect = target.dialect()
    assert list(dialect_faults(dialect.kernels, has_fusions=bool(dialect.fusions))) == []


@pytest.mark.slow
def test_every_precision_that_it_offers_validates(target, build_for, llama):
    for precision in target.precisions:
        report = build_for(f"model={llama}", f"precision={precision}").validation
        assert report["ok"] and report["max_error"] <= TOLERANCE, precision


def test_activations_are_watched_only_if_it_declares_narrow_floats(target, build_for, llama):
    is_narrow = target.narrow_floats([]) is not None
    for precision in target.precisions:
        report = build_for(f"model={llama}", f"precision={precision}").validation
        assert (report["peak_activation"] is not None) == is_narrow
        assert any("card" in gap for gap in report["not_covered"]) == is_narrow


@pytest.mark.slow
def test_a_hybrid_mixture_with_images_validates_in_slots(build_for):
    model = "model=qwen3_5_moe", "model.layers=3", "image_sizes=[[64,96]]"
    report = build_for(*model, "full_batch_size=2").validation
    assert report["ok"] and report["experts"]["reached"] > 0
    assert {"unequal rows in a batch", "an image of every compiled size"} <= set(report["covered"])


def test_it_can_be_validated_layer_by_layer(build_for, llama):
    report = build_for(f"model={llama}", "validate.layerwise=true").validation
    assert report["ok"] and report["layerwise"]


def test_a_fault_in_its_dialect_fails_validation(target, build_for, llama, monkeypatch, tmp_path):
    dialect = target.dialect()

    def gelu_for_a_norm(op, x, weight, *, epsilon):
        return op.Mul(dialect.kernels["Gelu"](op, x, tanh=0), weight)

    wrong = replace(dialect, kernels={**dialect.kernels, "RmsNorm": gelu_for_a_norm})
    monkeypatch.setattr(target, "dialect", lambda: wrong)
    # The CPU's other dialect has this test in its own folder.
    runner = ["hw.kernels=stock"] * (target is find_target("cpu"))
    with pytest.raises(ValidationError, match="The program is wrong"):
        build_for(f"model={llama}", f"cache.dir={tmp_path}", *runner)


def test_another_context_length_shares_the_export_and_a_repeat_builds_nothing(build_for, llama):
    first, repeat = build_for(f"model={llama}"), build_for(f"model={llama}")
    assert {step.status for step in repeat.stages} == {"cached"}
    shorter = build_for(f"model={llama}", "ctx_len=64", "until=compile")
    assert shorter.onnx_path == first.onnx_path
    assert shorter.step("compile").path != first.step("compile").path


def test_a_pack_that_was_moved_answers_as_transformers_does(target, device, run, llama, logits_of, tmp_path):
    widest = max(target.precisions, key=lambda precision: precision.bytes_per_weight)
    serving = ("full_batch_size=2", "mode=disaggregated", f"precision={widest}")
    ran = run("pack", f"model={llama}", *SHAPES, *serving, "--out", tmp_path / "pack")
    assert ran.status == 0, ran.stderr
    with pipeline.load_program(shutil.move(tmp_path / "pack", tmp_path / "moved")) as program:
        logits = program.logits(PROMPTS)
        outputs = program.generate(PROMPTS, max_new_tokens=5, ignore_stop=True).outputs
    expected = np.stack([logits_of(prompt)[-1] for prompt in PROMPTS])
    narrow = target.narrow_floats([])
    is_real_fp16 = narrow is not None and not narrow.is_simulated  # One rounding is more than TOLERANCE.
    limit = FP16_TOLERANCE if is_real_fp16 else TOLERANCE
    np.testing.assert_array_less(relative_error(logits, expected), limit)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        greedy = logits_of([*prompt, *output.token_ids])[len(prompt) - 1 : -1].argmax(-1)
        assert list(output.token_ids) == greedy.tolist()
