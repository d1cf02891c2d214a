"""A stage's output is named by its content, so it may depend on nothing but what the stage computes from."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from stages.lib.models.portable_math import PortableMath
from stages.progress import Progress
from stages.transform import stage as transform
from stages.transform.options import TransformOptions
from tests.support.checkpoints import edit_config, load, miniature, remove_weights
from tests.support.parts import PARTS

ROOT = Path(__file__).parents[2]


def digests(folder):
    """Return the digests of what a stage wrote, without the store's manifest or the entries inside it."""
    files = (path for path in folder.iterdir() if path.is_file() and "manifest" not in path.name)
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def test_templates_stop_tokens_and_paths_leave_no_trace_in_graphs_weights_or_references(build, tmp_path):
    first, second = miniature("llama", tmp_path), miniature("llama", tmp_path)
    (second / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (second / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 9]}))
    edit_config(second, eos_token_id=7)
    one, other = (
        build(f"model={folder}", "precision=int4", "until=reference", f"cache.dir={folder}-cache")
        for folder in (first, second)
    )
    assert digests(one.step("load").path) != digests(other.step("load").path)
    for step in (("transform", "lang"), ("export", "lang"), ("reference",)):
        assert digests(one.step(*step).path) == digests(other.step(*step).path) != {}


def computed_constants(scratch):
    """Return the digests of miniatures, and of their graphs with rotary settings that kernels differ on."""
    found = {}
    for model_type in ("qwen3", "llama", "gpt_oss"):
        folder = miniature(model_type, scratch)
        found[f"{model_type} checkpoint"] = digests(folder)
        edit_config(folder, head_dim=128, rope_theta=1e6)
        remove_weights(folder)
        (out := folder / "graph").mkdir()
        transform.run(
            out,
            TransformOptions("generate", PARTS["lang"].graph),
            Progress(),
            model=load(folder, scratch).folder,
        )
        found[f"{model_type} graph"] = digests(out)
    return found


@pytest.mark.slow
def test_computed_constants_are_the_same_without_the_processors_vector_instructions(tmp_path):
    script = f"import json, sys, {__name__} as test; print(json.dumps(test.computed_constants(sys.argv[1])))"
    plain = {"ATEN_CPU_CAPABILITY": "default", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", script, tmp_path]
    with subprocess.Popen(command, env=os.environ | plain, stdout=subprocess.PIPE) as other:
        assert computed_constants(tmp_path) == json.loads(other.communicate()[0])


def test_portable_math_rounds_once_and_keeps_types_and_in_place_writes():
    exponents = torch.arange(0, 128, 2) / 128
    expected = torch.tensor([1e6 ** float(exponent) for exponent in exponents])
    with PortableMath():
        assert torch.equal(1e6**exponents, expected)
        assert torch.arange(3).sum().dtype == torch.int64
        values = exponents.clone()
        values.exp_()
    assert torch.equal(values, exponents.double().exp().float())
