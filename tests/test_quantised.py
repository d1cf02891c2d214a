"""A miniature in each quantised format goes through whole builds."""

from functools import cache

import numpy as np
import onnx
import pytest
import torch

import pipeline
from stages.lib.ir.interface import WEIGHTS_FILE
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.ir.weight_table import WeightTable
from stages.lib.models.checkpoints.parameters import ParameterIndex
from stages.lib.targets.ai100.graph.operators import KNOWN_RANK
from stages.lib.targets.shared import host
from tests.support.checkpoints import (
    CONFIGS,
    load,
    needs_configs,
    one_pass,
    pretrained,
    read_config,
    resized,
    write_config,
)
from tests.support.packed import PRESETS
from tests.support.quantised import FORMATS, quantised
from tests.support.seeded import write_seeded

SHAPES = "ctx_len=64", "prefill_seq_len=16"
PROMPT = list(range(100, 137))
LAYER = "model.layers.0."
PUBLISHED = (
    "Qwen--Qwen2-VL-2B-Instruct-AWQ",
    "openai--gpt-oss-20b",
    "Qwen--Qwen3.5-122B-A10B-FP8",
    "nvidia--Qwen3.5-397B-A17B-NVFP4",
    "Qwen--Qwen3.8-2.4T-A95B-FP8",
)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gives one layer of a mixture of experts in a format. Qwen2's has biases and a dense expert too."""
    parent = tmp_path_factory.mktemp("quantised")

    @cache
    def dense(model_type):
        fields = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "hidden_size": 96}
        experts = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 160}
        return resized(model_type, parent, **fields, **experts)

    return cache(
        lambda format: quantised(dense("gpt_oss" if format == "mxfp4" else "qwen2_moe"), format, parent)
    )


def assert_has_logits_of(built, twin, tolerance):
    expected = one_pass(pretrained(twin), PROMPT)[-1:]
    with pipeline.load_program(built.step("compile", "lang").path) as program:
        np.testing.assert_allclose(program.logits([PROMPT]), expected, atol=tolerance, rtol=0)


def shipped_rows(built):
    """Yield each packed matrix of the export by the checkpoint's name, with the rows that hold it."""
    export = built.step("export", "lang").path
    for stored in WeightTable.read(export).weights:
        weight, parts = stored.weight, stored.parts(export / WEIGHTS_FILE)
        order = parts[-1] if weight.is_reordered else None
        parts = parts[:-1] if weight.is_reordered else parts
        owner, _, leaf = weight.spec.parameters[0].rpartition(".")
        if weight.spec.role == "experts":
            for expert in range(weight.shape[0]):
                own = [part[expert] for part in parts]
                runs = [
                    np.concatenate([x[run :: weight.spec.shuffle] for run in range(weight.spec.shuffle)])
                    for x in own
                ]
                yield (
                    [f"{owner}.{expert}.{part}_proj.weight" for part in leaf.split("_")[:-1]],
                    weight,
                    runs,
                    order,
                )
        elif weight.spec.role in ("matrix", "sensitive"):
            yield weight.spec.parameters, weight, parts, order


def assert_bit_for_bit(built, matrices, roles):
    seen = set()
    for names, weight, (values, scales, *zeros), order in shipped_rows(built):
        if weight.spec.role not in roles:
            continue
        seen.update(names)
        given = [torch.cat(each) for each in zip(*(matrices[name].integers for name in names), strict=True)]
        rows = slice(*weight.span) if weight.span else slice(None)
        steps, by_group, middles = (x[rows] for x in given)
        by_block = [x.repeat_interleave(scales.shape[1] // x.shape[1], 1) for x in (by_group, middles)]
        if (columns := matrices[names[0]].order) is not None:
            assert np.array_equal(order, columns)
            steps = steps[:, columns]

        def unpacked(x, bits=weight.scheme.bits):
            return x if bits == 8 else np.stack([x & 15, x >> 4], -1).reshape(len(x), -1)

        assert np.array_equal(unpacked(values), steps)
        assert np.array_equal(scales, by_block[0].float())
        assert (
            (unpacked(zeros[0])[:, : scales.shape[1]] if zeros else weight.scheme.middle)
            == by_block[1].numpy()
        ).all()
    assert seen == {name for name in matrices if "experts" in roles or ".experts." not in name}


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_gives_the_logits_of_its_dequantised_weights(format, checkpoint, build):
    built = build(f"model={checkpoint(format).folder}", "until=compile", *SHAPES)
    assert_has_logits_of(built, checkpoint(format).twin, 2e-5)
    assert any("were dequantised, as float32" in note for note in built.notes)
    assert any("would pass them through" in note for note in built.notes) == ("fp8" not in format)


@pytest.mark.parametrize("hw", ["cpu", "ai100"])
@pytest.mark.parametrize(
    "format",
    ["gptq", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gptq_v2", "awq", "compressed-int4"))],
)
def test_four_bits_pass_through(format, hw, checkpoint, build):
    until = "validate" if (format, hw) == ("awq", "cpu") else "compile"
    built = build(
        f"model={checkpoint(format).folder}", f"hw={hw}", "precision=int4", f"until={until}", *SHAPES
    )
    assert_bit_for_bit(built, checkpoint(format).matrices, ("matrix", "sensitive", "experts"))
    assert any("weights, all" in note and "no second rounding" in note for note in built.notes)
    if hw == "ai100":  # The host computes this graph in float32, and fp16 holds the other weights closely.
        assert_has_logits_of(built, checkpoint(format).twin, 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("format", "hw"), [("gptq-ordered", "cpu"), ("gptq_v2-ordered", "ai100")])
def test_activation_order_passes_through_outside_the_experts(format, hw, checkpoint, build):
    built = build(f"model={checkpoint(format).folder}", f"hw={hw}", "precision=int4", *SHAPES)
    assert built.validation["ok"]
    assert_bit_for_bit(built, checkpoint(format).matrices, ("matrix", "sensitive"))
    notes = " ".join(built.notes)
    assert "reordered columns" in notes
    assert "were rounded again, as 4 bits in blocks of 32. A wider precision" in notes


@pytest.mark.slow
def test_eight_bits_pass_through_only_at_int8(checkpoint, build):
    model = f"model={checkpoint('compressed-int8').folder}", "until=export"
    assert_bit_for_bit(
        build(*model, "precision=int8"),
        checkpoint("compressed-int8").matrices,
        ("matrix", "sensitive", "experts"),
    )
    assert "precision=int8 would pass them through" in " ".join(build(*model, "precision=int4").notes)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_int8_holds_fp4_exactly(format, checkpoint, build):
    built = build(f"model={checkpoint(format).folder}", "precision=int8", *SHAPES)
    assert built.validation["ok"]
    export, matrices = built.step("export", "lang").path, checkpoint(format).matrices
    name = f"{LAYER}mlp.experts.down_proj"
    (stored,) = (each for each in WeightTable.read(export).weights if each.weight.name == name)
    dense = (
        matrices[name].dense[1].T
        if format == "mxfp4"
        else matrices[f"{LAYER}mlp.experts.1.down_proj.weight"].dense
    )
    assert np.array_equal(stored.read(export / WEIGHTS_FILE, range(1, 2))[0], dense)
    assert any("weights, all" in note and "no second rounding" in note for note in built.notes)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["dense", "packed", "gathered"])
def test_every_form_of_4_bit_experts_is_right_on_ai100(form, checkpoint, build, monkeypatch):
    monkeypatch.setattr(host, "_MANY_WEIGHTS", 0)  # The host then unpacks one expert at a time.
    written = checkpoint("awq")
    built = build(
        f"model={written.folder}",
        "hw=ai100",
        "precision=int4",
        f"hw.experts={form}",
        "until=compile",
        *SHAPES,
    )
    assert_has_logits_of(built, written.twin, 2e-5)


@pytest.mark.slow
def test_a_second_compiler_agrees_on_the_4_bit_graph(checkpoint, build):
    from tests.stages.lib.targets.ai100.second_compiler import at_static_shapes, feeds_for, run_on_both

    built = build(f"model={checkpoint('awq').folder}", "hw=ai100", "precision=int4", "until=compile", *SHAPES)
    spec = ProgramSpec.read(folder := built.step("compile", "lang").path)
    symbols = spec.specializations[0]
    theirs, ours, rank = run_on_both(at_static_shapes(folder, spec, symbols), feeds_for(spec, symbols))
    assert spec.known_forms_only and rank <= KNOWN_RANK
    for actual, expected in zip(theirs, ours, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


@pytest.mark.slow
def test_ai100_rounds_any_checkpoint_to_matmulnbits(checkpoint, build):
    built = build(f"model={checkpoint('mxfp4').twin}", "hw=ai100", "precision=int4", *SHAPES)
    assert built.validation["ok"]
    assert not any("quantised" in note for note in built.notes)
    model = onnx.load(built.onnx_path)
    products = [
        node for function in model.functions for node in function.node if node.op_type == "MatMulNBits"
    ]
    assert {(node.domain, *sorted(each.name for each in node.attribute)) for node in products} == {
        ("com.microsoft", "K", "N", "bits", "block_size")
    }
    matrices = [tensor for tensor in model.graph.initializer if tensor.name.endswith((".weight", ".T"))]
    assert {tensor.data_type for tensor in matrices if len(tensor.dims) == 2} == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.slow
@needs_configs
def test_published_quantised_configs_are_planned(name, cli):
    ran = cli("plan", f"model={CONFIGS / name}", "precision=int4", "--json")
    assert ran.status == 0, ran.stderr


@pytest.mark.parametrize("format", PRESETS)
def test_the_benchmarks_seed_each_layout_with_the_dense_spread(format, checkpoint, tmp_path):
    source = checkpoint("mxfp4").twin if format == "mxfp4" else checkpoint("gptq").twin
    wide = dict.fromkeys(("hidden_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 128)
    config = write_config(tmp_path, read_config(source) | wide)
    loaded = load(write_seeded(config, tmp_path / "seeded", quantise=format), tmp_path)
    assert ParameterIndex.read(loaded.folder).parameters[f"{LAYER}mlp.experts.gate_up_proj"].is_quantised
    experts = loaded.parameters()["layers.0.mlp.experts.gate_up_proj"] * 128**0.5
    assert abs(experts.mean()) < 0.02
    assert 0.5 < experts.std() < 1.5
    assert "Left over" not in loaded.notes
