from collections import Counter
from tempfile import mkdtemp

import onnx_ir as ir
import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.masking_utils import (
    and_masks,
    causal_mask_function,
    chunked_overlay,
    sliding_window_overlay,
)
from transformers.models.bamba import modeling_bamba
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

from stages.errors import UnsupportedError
from stages.lib.ir.weight_spec import KERNEL_GRAPH_FILE, WeightSpecs
from stages.lib.models.architecture import empty_model, read_config
from stages.lib.models.miniatures.shrink import miniature_config
from stages.lib.tracing.patches.attention import mask
from stages.lib.tracing.tracer import Tracer
from stages.progress import Progress
from stages.transform import stage
from stages.transform.options import TransformOptions
from tests.support.checkpoints import load, write_config
from tests.support.parts import PARTS
from tests.support.real_sizes import REAL_SIZES


@pytest.fixture
def transform(tmp_path):
    """Gives the load and transform artifacts of a config."""

    def run(fields, part="lang"):
        model = load(write_config(tmp_path, fields), tmp_path).folder
        out = tmp_path / mkdtemp(dir=tmp_path)
        stage.run(out, TransformOptions("generate", PARTS[part].graph), Progress(), model=model)
        return model, out

    return run


def kinds(out):
    functions = ir.load(out / KERNEL_GRAPH_FILE).functions.values()
    return [Counter(node.op_type for node in function) for function in functions]


def test_each_kind_of_layer_is_traced_once_and_fused(transform):
    delta, attention = kinds(transform(miniature_config("qwen3_5_moe"))[1])
    assert [delta[op] for op in ("CausalConv", "DeltaRule", "Experts", "RmsNorm")] == [1, 1, 1, 3]
    assert [attention[op] for op in ("Attention", "Rotate", "Experts", "RmsNorm")] == [1, 2, 1, 4]


def test_mamba_layers_are_one_kind_though_they_pass_their_index_on(transform):
    mamba, attention = kinds(transform(miniature_config("bamba"))[1])
    assert (mamba["CausalConv"], mamba["LinearAttention"], attention["Attention"]) == (1, 1, 1)
    assert modeling_bamba.mamba2_scan_forward.__module__ == modeling_bamba.__name__


def test_a_tower_is_one_kind_of_block(transform):
    (block,) = kinds(transform(miniature_config("qwen3_vl_moe"), part="vision")[1])
    assert block["PatchAttention"] == 1


@pytest.mark.parametrize(
    ("model_type", "count"), [("llama", 1), ("gpt_oss", 2), ("gemma3_text", 2), ("phi", 1)]
)
def test_each_spelling_of_a_rotation_is_found(model_type, count, transform):
    assert [kind["Rotate"] for kind in kinds(transform(miniature_config(model_type))[1])] == [2] * count


def test_projections_of_one_input_and_role_are_joined(transform):
    out = transform(miniature_config("llama"))[1]
    joined = {
        tuple(name.split(".")[-2] for name in each.parameters) for each in WeightSpecs.read(out).weights
    }
    assert {("q_proj", "k_proj"), ("v_proj",), ("gate_proj", "up_proj")} <= joined


def test_layers_that_differ_only_in_a_plain_attribute_are_two_kinds(transform):
    config = miniature_config("smollm3") | {"no_rope_layers": [1, 1, 1, 0]}
    assert [kind["Rotate"] for kind in kinds(transform(config)[1])] == [2, 0]


def test_a_layer_that_reads_its_index_is_a_kind_of_its_own(transform, monkeypatch):
    forward = LlamaAttention.forward
    monkeypatch.setattr(
        LlamaAttention,
        "forward",
        lambda self, **given: (forward(self, **given)[0] / (self.layer_idx + 1), None),
    )
    assert len(kinds(transform(miniature_config("llama"))[1])) == 4


def test_every_parameter_is_in_a_recipe(transform):
    config = miniature_config("qwen3_vl_moe")
    model, text = transform(config)
    used = {
        name
        for out in (text, transform(config, "vision")[1])
        for recipe in WeightSpecs.read(out).weights
        for name in recipe.parameters
    }
    assert used == empty_model(read_config(model)).state_dict().keys()


def test_tracing_is_reproducible_and_leaves_transformers_as_it_was(transform):
    model, first = transform(miniature_config("mixtral"))
    plain, ids = AutoModelForCausalLM.from_config(read_config(model)), torch.arange(5)[None]
    before = plain(ids).logits
    _, second = transform(miniature_config("mixtral"))
    assert (first / KERNEL_GRAPH_FILE).read_bytes() == (second / KERNEL_GRAPH_FILE).read_bytes()
    assert torch.equal(plain(ids).logits, before)


@pytest.mark.parametrize("name", ["Qwen3.5-0.8B", "Qwen3.5-397B-A17B", "Qwen3.8-2.4T-A95B"])
def test_a_published_config_is_two_kinds_of_layer(name, transform):
    assert len(kinds(transform(REAL_SIZES[name])[1])) == 2


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        ("mamba", r"mixes tokens.*modeling_mamba\.py"),
        ("minimax", "attention by code of its own"),
        ("mpt", "attention by code of its own"),
        ("diffllama", "attends more than once"),
        ("hrm_text", "not one stack that is run once"),
        ("roberta", "counts positions from its padding token"),
    ],
)
def test_a_type_that_cannot_be_built_is_refused_with_the_cause(model_type, cause, transform):
    with pytest.raises(UnsupportedError, match=f"'{model_type}' cannot be built: .*{cause}"):
        transform(miniature_config(model_type))


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda _, x: x / x.shape[1], "depends on the length"),
        (lambda _, x: -x if x.shape[1] > 8192 else x, "depends on the length"),
        (lambda _, x: x + torch.arange(x.shape[1])[:, None], "counts positions itself"),
    ],
)
def test_code_that_would_be_wrong_in_chunks_is_refused(forward, cause, transform, monkeypatch):
    monkeypatch.setattr(LlamaMLP, "forward", forward)
    with pytest.raises(UnsupportedError, match=cause):
        transform(miniature_config("llama"))


@pytest.mark.parametrize(
    ("overlay", "window"),
    [
        (causal_mask_function, 0),
        (sliding_window_overlay(4096), 4096),
        (chunked_overlay(8192, torch.zeros(1, dtype=torch.long)), None),
    ],
)
def test_a_mask_s_window_is_measured_even_if_it_is_not_declared(overlay, window):
    with Tracer(torch.nn.Module(), {}):
        assert mask(mask_function=and_masks(causal_mask_function, overlay)).window == window
