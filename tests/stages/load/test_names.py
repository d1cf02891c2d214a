"""However tensors are named and laid out, they become the parameters that transformers would load."""

import pytest
import torch

from stages.errors import InputError
from stages.lib.models.miniatures import write_checkpoint
from stages.load.names import bare
from tests.support.checkpoints import (
    assert_same_tensors,
    edit_config,
    pretrained,
    read_config,
    read_tensors,
    write_tensors,
)
from tests.support.layouts import LAYOUTS, experts_one_by_one

LAYER = "model.language_model.layers.1."


def as_transformers_loads(folder):
    return {bare(name): tensor for name, tensor in pretrained(folder).state_dict().items()}


def text_half(parameters):
    return {name: tensor for name, tensor in parameters.items() if not name.startswith("visual.")}


@pytest.mark.parametrize(
    "model_type", ["qwen3_5_moe", "qwen3_vl_moe", "qwen3_next", "mixtral", "granitemoe", "gpt_oss", "gpt2"]
)
def test_a_published_checkpoint_gives_the_parameters_of_transformers(model_type, miniature, load):
    folder = miniature(model_type)
    loaded = load(folder)
    assert_same_tensors(loaded.parameters(), as_transformers_loads(folder))
    assert "Left over" not in loaded.notes


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_parameters(layout, miniature, load):
    folder = miniature("qwen3_5_moe")
    expected = load(folder).parameters()
    LAYOUTS[layout](folder)
    loaded = load(folder)
    assert_same_tensors(text_half(loaded.parameters()), text_half(expected))
    assert "Left over" not in loaded.notes


def test_a_square_expert_tensor_takes_its_orientation_from_its_partner(miniature, load, tmp_path):
    config = read_config(miniature("qwen3_vl_moe"))
    config["text_config"]["moe_intermediate_size"] = config["text_config"]["hidden_size"] // 2
    write_checkpoint(config, tmp_path / "square")
    stored = read_tensors(tmp_path / "square")[f"{LAYER}mlp.experts.gate_up_proj"]
    assert stored.shape[1] == stored.shape[2]
    read = load(tmp_path / "square").parameters()["layers.1.mlp.experts.gate_up_proj"]
    assert torch.equal(read, stored.mT.float())


@pytest.mark.parametrize("lost", ["7.up_proj", "7.", "11."])
def test_no_expert_is_skipped(lost, miniature, load):
    folder = miniature("qwen3_5_moe")
    experts_one_by_one(folder)
    tensors = read_tensors(folder)
    write_tensors(
        folder, {k: x for k, x in tensors.items() if not k.startswith(f"{LAYER}mlp.experts.{lost}")}
    )
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.experts"):
        load(folder)


def test_experts_must_be_numbered_from_zero_without_a_gap(miniature, load):
    folder = miniature("qwen3_moe")
    write_tensors(
        folder, {k.replace(".experts.3.", ".experts.12."): x for k, x in read_tensors(folder).items()}
    )
    with pytest.raises(InputError, match=r"layers\.0\.mlp\.experts"):
        load(folder)


def test_a_stray_tensor_is_reported(miniature, load):
    folder = miniature("qwen3_5_moe")
    write_tensors(folder, read_tensors(folder) | {f"{LAYER}mlp.extra.weight": torch.ones(3)})
    notes = load(folder).notes
    assert "mtp" not in notes
    assert "mtp.* tensors): model.layers has cut" in load(folder, layers=3).notes
    assert f"not used: 1 tensor ({LAYER}mlp.extra.weight)" in notes


def test_a_missing_tensor_is_named(miniature, load):
    folder = miniature("llama")
    write_tensors(folder, {k: x for k, x in read_tensors(folder).items() if k != "model.norm.weight"})
    with pytest.raises(InputError, match=r"lacks 1 tensor \(model.norm.weight\)"):
        load(folder)


def test_a_config_of_other_sizes_is_refused(miniature, load):
    with pytest.raises(InputError, match=r"stored as \[96, 160\], but the config implies \[96, 64\]"):
        load(edit_config(miniature("llama"), intermediate_size=64))


def test_a_tensor_under_two_spellings_is_refused(miniature, load):
    folder = miniature("llama")
    write_tensors(folder, read_tensors(folder) | {"norm.weight": torch.ones(96)})
    with pytest.raises(InputError, match=r"stores model\.norm\.weight twice"):
        load(folder)


@pytest.mark.parametrize("kept", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]])
def test_a_tied_embedding_serves_as_the_output_matrix(kept, miniature, load):
    folder = miniature("qwen3")
    tensors = read_tensors(folder)
    table = tensors.pop("model.embed_tokens.weight")
    write_tensors(folder, tensors | {f"{name}.weight": table for name in kept})
    loaded = load(folder)
    assert loaded.facts.sizes.tied
    for name in ("lm_head.weight", "embed_tokens.weight"):
        assert torch.equal(loaded.parameters()[name], table.float())


def test_a_tied_config_with_an_output_matrix_of_its_own_keeps_both(miniature, load):
    folder = miniature("qwen3")
    tensors = read_tensors(folder)
    write_tensors(folder, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)})
    loaded = load(folder)
    assert not loaded.facts.sizes.tied
    assert "both are kept" in loaded.notes
    assert_same_tensors(loaded.parameters(), as_transformers_loads(folder))


@pytest.mark.parametrize("term", ["bias", "lora_A.default.weight"])
def test_a_term_that_the_config_leaves_out_is_refused_unless_it_is_zero(term, miniature, load):
    folder, name = miniature("llama"), f"model.layers.1.self_attn.q_proj.{term}"
    tensors, expected = read_tensors(folder), load(folder).parameters()
    write_tensors(folder, tensors | {name: torch.ones(4)})
    with pytest.raises(InputError, match=f"{name}.*would leave out"):
        load(folder)
    assert load(folder, layers=1).facts.layers == 1
    write_tensors(folder, tensors | {name: torch.zeros(4), "v_head.summary.bias": torch.ones(1)})
    assert_same_tensors(load(folder).parameters(), expected)
