"""Faults are planted in the graph that compile lowers to be run, and the command must fail on each."""

import shutil

import onnx_ir as ir
import pytest

from stages.lib.ir import relowering
from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.layers import layer_calls
from stages.lib.ir.paging import SPANS
from stages.lib.probes.statistics import TOLERANCE
from tests.support.checkpoints import miniature, overflowing, read_tensors, resized, write_tensors

TARGETS = ["cpu", "ai100"]


def port(model, name):
    return next(value for value in model.graph.inputs if value.name == name)


def distort(model, value, change, only=None):
    """Every reader of `value`, or only one, gets `change(op, value)` in its place."""
    op, readers = GraphBuilder("fault/"), [use for use in value.uses() if only in (None, use.node)]
    wrong = change(op, value)
    model.graph.insert_before(model.graph[0], op.nodes)
    for reader, index in readers:
        reader.replace_input_with(index, wrong)


def position_off_by_one(model):
    def late(op, positions):
        return op.Add(positions, op.to_int(op.GreaterOrEqual(positions, 128)))

    distort(model, port(model, "position_ids"), late)


def dropped(name):
    def drop(model):
        if any(value.name == name for value in model.graph.inputs):
            distort(model, port(model, name), lambda op, state: op.Mul(state, 0.0))
        else:  # A paged graph has no port for one state, so its layer is told that every span is a first one.
            layer = layer_calls(model.graph)[int(name.partition(".")[2])]
            distort(model, port(model, SPANS), lambda op, spans: op.Mul(spans, [1, 1, 0, 1, 1, 1]), layer)

    return drop


def weights_swapped(model):
    first, second = [v for name, v in model.graph.initializers.items() if "down_proj" in name][1:3]
    first.const_value, second.const_value = second.const_value, first.const_value


def height_and_width_swapped(model):
    distort(model, port(model, "position_ids"), lambda op, rows: op.Gather(rows, [0, 1, 3, 2]))


def tower_sides_swapped(model):
    distort(model, port(model, "image_grid_thw"), lambda op, grid: op.Transpose(grid, perm=[0, 1, 3, 2]))


def worst_experts_chosen(model):
    for function in model.functions.values():
        for node in function:
            if node.op_type == "TopK":
                node.attributes["largest"] = ir.AttrInt64("largest", 0)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("faulty")


@pytest.fixture
def build_with(cli, cache, monkeypatch):
    """Only the exports are thrown away between tests, so each reference runs once."""
    lower = relowering.lower

    def run(fault, *overrides, part="lang"):
        def faulty(*arguments):
            model, data = lower(*arguments)
            if model.graph.name == part:
                fault(model)
            return model, data

        monkeypatch.setattr(relowering, "lower", faulty)
        ran = cli("ctx_len=512", "image_sizes=[[96,160]]", *overrides, f"cache.dir={cache}", "--json")
        assert ran.status == 1
        (build,) = ran.json["builds"]
        assert build["validation"]["ok"] is False
        return build["error"]

    yield run
    for folder in cache.glob("*/*Wrapper-*"):
        shutil.rmtree(folder)


@pytest.mark.parametrize("hw", TARGETS)
@pytest.mark.parametrize(
    ("model", "fault"),
    [
        pytest.param("llama", position_off_by_one, id="position"),
        pytest.param("llama", dropped("past_value.1"), id="cache"),
        pytest.param("llama", weights_swapped, id="weights"),
        pytest.param("qwen3_5_moe", dropped("recurrent_state.1"), id="recurrent state"),
        pytest.param("qwen3_5_moe", dropped("conv_state.0"), id="convolution state"),
        pytest.param("qwen3_5_moe", height_and_width_swapped, id="qwen3.5 height and width"),
        pytest.param("qwen3_vl_moe", height_and_width_swapped, id="qwen3-vl height and width"),
        pytest.param("qwen3_vl_moe", dropped("deepstack_features"), id="deepstack"),
    ],
)
@pytest.mark.slow
def test_a_planted_fault_fails_the_build(build_with, hw, model, fault):
    error = build_with(fault, f"model={model}", "model.layers=3", f"hw={hw}")
    assert "The program is wrong. The logits differ" in error


@pytest.mark.parametrize("hw", TARGETS)
def test_a_fault_in_the_tower_is_named(build_with, hw):
    error = build_with(tower_sides_swapped, "model=qwen3_vl_moe", "model.layers=3", f"hw={hw}", part="vision")
    assert "The vision tower's vision_embeds differ" in error


@pytest.mark.slow
def test_an_indexer_s_ties_are_excused_and_its_wrong_choices_are_not(build_with, build, cache, tmp_path):
    """With one head, half of the scores are exactly 0."""
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "ple_layer_ids": []}
    overrides = f"model={resized('qwen4_moe_text', tmp_path, indexer_n_heads=1, **one_layer)}", "hw=ai100"
    experts = build(*overrides, "ctx_len=384", f"cache.dir={cache}").validation["experts"]
    assert experts["near_ties"] > 0
    assert experts["total"] == 12

    def negate_scores(model):
        for node in (node for function in model.functions.values() for node in function):
            if node.op_type == "Relu":
                node.op_type = "Neg"

    assert "Layer 0 chose other earlier tokens" in build_with(negate_scores, *overrides)


def test_a_long_sliding_window_that_was_dropped_is_caught(build_with, tmp_path):
    def drop(model):
        for node in (node for function in model.functions.values() for node in function):
            node.attributes.pop("window", None)

    folder = resized("mistral", tmp_path, num_hidden_layers=1, sliding_window=1500)
    error = build_with(drop, f"model={folder}", "ctx_len=2048")
    assert "from token 1500 of the probe 'boundaries' on" in error


@pytest.mark.slow
def test_a_deep_model_gets_the_tolerance_of_its_own_noise_and_a_fault_still_fails(
    build, build_with, tmp_path
):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    folder = resized("llama", tmp_path, num_hidden_layers=32, **sizes)
    tensors = read_tensors(folder)
    write_tensors(folder, {name: x * (2.5 if "q_proj" in name else 1) for name, x in tensors.items()})
    report = build(f"model={folder}", "ctx_len=1024").validation
    assert TOLERANCE < report["max_error"] < report["tolerance"] == pytest.approx(10 * report["noise"])
    assert "The logits differ" in build_with(dropped("past_value.31"), f"model={folder}")


def test_a_wrong_router_is_caught_although_the_routing_is_forced(build_with):
    assert "chose other experts than transformers" in build_with(worst_experts_chosen, "model=mixtral")


def test_int8_activations_do_not_hide_swapped_experts(build_with):
    def swap(model):
        name = "model.layers.{}.mlp.experts.down_proj.quantised"
        first, second = (model.graph.initializers[name.format(layer)] for layer in (0, 1))
        first.const_value, second.const_value = second.const_value, first.const_value

    assert "The program is wrong" in build_with(swap, "model=mixtral", "precision=int4")


def test_layer_by_layer_names_the_first_layer_at_fault(build_with):
    def fault(model):
        assert len(layer_calls(model.graph)) > 3
        dropped("past_key.2")(model)

    assert "The outputs of layer 2 differ" in build_with(
        fault, "model=llama", "hw=ai100", "validate.layerwise=true"
    )


def test_activations_beyond_fp16_fail_and_point_to_the_layer_and_the_precision(cli, tmp_path):
    model = f"model={overflowing(tmp_path)}", "model.layers=2", "ctx_len=128"
    ran = cli(*model, "hw=ai100")
    assert ran.status == 1
    assert "in layer 1, and the precision fp16 ends at 65504" in ran.stderr
    assert cli(*model, "hw=cpu").status == 0


def test_a_weight_that_is_not_a_number_fails(cli, tmp_path):
    folder = miniature("llama", tmp_path)
    tensors = read_tensors(folder)
    tensors["model.norm.weight"][3] = float("nan")
    write_tensors(folder, tensors)
    ran = cli(f"model={folder}", "--json")
    assert ran.status == 1
    assert "not finite" in ran.json["builds"][0]["error"]
