"""The graphs that the compiler gets have only the forms that are known to compile."""

import json
from collections import Counter

import numpy as np
import onnx
import onnx.inliner
import pytest

import pipeline
from stages.lib.ir import data_file
from stages.lib.ir.forms import Forms
from stages.lib.ir.lowering import serialised
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.ir.relowering import lower_again
from stages.lib.targets.ai100.graph import operators
from stages.lib.targets.ai100.graph.dialect import DIALECT
from tests.stages.lib.targets.ai100.second_compiler import at_static_shapes, feeds_for, run_on_both
from tests.support.matrices import matrix

SMALL = ("hw=ai100", "prefill_seq_len=16", "ctx_len=256")
LAYOUTS = [
    "",
    "full_batch_size=2",
    "mode=disaggregated",
    "full_batch_size=2 mode=disaggregated hw.prefill.experts=packed",
    "full_batch_size=2 speculation.method=lookup",
]
LAYERS = {"llama": 1, "qwen3_moe": 1, "qwen3_5_moe": 3, "qwen3_vl_moe": 2}
ALWAYS = [
    ("llama", LAYOUTS[0]),
    ("qwen3_moe", LAYOUTS[2]),
    ("qwen3_5_moe", LAYOUTS[3]),
    ("qwen3_5_moe", LAYOUTS[4]),
    ("qwen3_vl_moe", LAYOUTS[1]),
]
_compared = set()


def fewest_layers(model):
    """Return overrides that keep one layer of each kind."""
    return f"model={model}", f"model.layers={LAYERS[model]}", *SMALL


def language_programs(built):
    return [step.path for step in built.stages if step.stage == "compile" and step.part != "vision"]


def inlined(folder):
    model = onnx.load(folder / ProgramSpec.read(folder).graph, load_external_data=False)
    return onnx.inliner.inline_local_functions(model).graph


@pytest.mark.parametrize(("model", "layout"), matrix(LAYERS, LAYOUTS, always=ALWAYS))
@pytest.mark.slow
def test_a_graph_has_known_operators_and_a_second_compiler_agrees_on_it(build, model, layout):
    built = build(*fewest_layers(model), *layout.split(), "until=compile")
    assert not any("known to compile" in note for note in built.notes)
    for folder in language_programs(built):
        spec = ProgramSpec.read(folder)
        assert spec.known_forms_only
        assert {node.op_type for node in inlined(folder).node} <= operators.KNOWN
        for symbols in spec.specializations:
            graph = at_static_shapes(folder, spec, symbols)
            if hash(graph) in _compared:  # Both modes may have a specialization's very same graph.
                continue
            theirs, ours, rank = run_on_both(graph, feeds_for(spec, symbols))
            assert rank <= operators.KNOWN_RANK
            for actual, expected in zip(theirs, ours, strict=True):
                np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())
            _compared.add(hash(graph))


@pytest.mark.parametrize("form", ["gathered", "dense", "packed"])
def test_each_matrix_has_one_use_and_is_a_product_of_its_own(build, form):
    built = build(*fewest_layers("qwen3_5_moe"), f"hw.experts={form}", "until=compile")
    graph = inlined(*language_programs(built))
    uses = Counter(name for node in graph.node for name in node.input)
    readers = {name: node for node in graph.node for name in node.input}
    matrices = [tensor.name for tensor in graph.initializer if ".T" in tensor.name]
    assert any(name.endswith(".gate") for name in matrices)
    for name in matrices:
        path = []
        while "MatMul" not in path:
            assert uses[name] == 1
            path.append((node := readers[name]).op_type)
            name = node.output[0]
        assert path in (["Cast", "MatMul"], ["Cast", "Gather", "MatMul"])
    widths = {tensor.name: tensor.dims[-1] for tensor in graph.initializer}
    config = json.loads((built.step("load").path / "config.json").read_text())["text_config"]
    shared = [widths[name] for name in matrices if "shared_expert.gate_proj" in name]
    assert set(shared) == {config["shared_expert_intermediate_size"]}


def test_another_family_builds_with_a_note_that_names_what_more_it_needs(build):
    for _ in ("built", "cached"):
        (note,) = (each for each in build("model=gpt2", *SMALL, "until=compile").notes if "known to" in each)
        assert "needs LayerNormalization, Tanh." in note


def test_an_export_that_a_stage_has_edited_is_not_lowered_again(build, tmp_path):
    export = build(*fewest_layers("llama"), "until=export").onnx_path.parent
    for path in filter(lambda path: path.is_file(), export.iterdir()):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    assert serialised(lower_again(tmp_path, DIALECT, Forms())[0]) == (export / "model.onnx").read_bytes()
    model = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    model.doc_string = "edited"
    onnx.save(model, tmp_path / "model.onnx")
    assert lower_again(tmp_path, DIALECT, Forms()) is None


def test_large_weights_lie_in_several_files_and_packed_experts_validate(cli, sdk, monkeypatch, tmp_path):
    monkeypatch.setattr(data_file, "MAX_FILE_BYTES", 200_000)
    pack = tmp_path / "pack"
    overrides = (*fewest_layers("qwen3_moe"), f"cache.dir={tmp_path / 'cache'}", f"hw.sdk_root={sdk.root}")
    ran = cli("pack", *overrides, "mode=disaggregated", "hw.experts=packed", "--out", pack)
    assert ran.status == 0, ran.stderr
    sizes = [path.stat().st_size for path in pack.rglob("model.onnx.data*")]
    assert len(sizes) > 2 and max(sizes) <= 200_000
    onnx.load(pack / "language" / "prefill.onnx")
    with pipeline.load_program(pack) as program:
        assert np.isfinite(program.logits([[5, 6]])).all()
    recipes = (tmp_path / "cache").rglob("compile_vendor/*.json")
    assert len(json.loads(next(recipes).read_text())["recipe"]["inputs"]["export"]) == len(sizes)
