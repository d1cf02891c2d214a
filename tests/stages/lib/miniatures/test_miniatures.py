"""A miniature must show the mistakes that the real model would, so each test rules out a way to hide one."""

import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from stages.errors import InputError, UnsupportedError
from stages.lib.models.miniatures import write_miniature
from stages.lib.models.miniatures.shrink import miniature_config
from stages.lib.models.miniatures.writer import checkpoint_bytes, dense_tensors
from tests.support.checkpoints import (
    load,
    miniature,
    read_config,
    read_tensors,
    write_config,
)
from tests.support.real_sizes import REAL_SIZES
from tests.support.seeded import seeded, write_seeded


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return miniature("qwen3_5_moe", tmp_path_factory.mktemp("qwen"))


def text_config(model_type):
    return AutoConfig.for_model(**miniature_config(model_type)).get_text_config()


def test_the_same_seed_gives_the_same_bytes(qwen, tmp_path):
    write_miniature("qwen3_5_moe", tmp_path)
    assert {p.name: p.read_bytes() for p in tmp_path.iterdir()} == {
        p.name: p.read_bytes() for p in qwen.iterdir()
    }


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "qwen3_vl_moe", "qwen3_next", "qwen3_moe"])
def test_no_two_axes_of_the_experts_can_be_confused(model_type):
    config = text_config(model_type)
    width = config.moe_intermediate_size
    assert len({config.hidden_size, width, 2 * width, config.num_experts}) == 4
    assert config.head_dim * config.num_attention_heads != config.hidden_size
    assert 1 < config.num_key_value_heads < config.num_attention_heads


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "qwen3_5", "qwen3_next"])
def test_no_two_axes_of_the_delta_net_can_be_confused(model_type):
    config = text_config(model_type)
    assert config.linear_num_value_heads == 3 * config.linear_num_key_heads > 3
    assert config.linear_key_head_dim != config.linear_value_head_dim
    assert set(config.layer_types) == {"linear_attention", "full_attention"}


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "qwen3_vl_moe"])
def test_the_rotary_width_fits_the_mrope_section(model_type):
    config = text_config(model_type)
    width = config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1)
    assert 2 * sum(config.rope_parameters["mrope_section"]) == width


def test_no_tensor_is_constant_and_each_norm_scales_by_about_one(qwen):
    tensors = read_tensors(qwen)
    assert [name for name, x in tensors.items() if len(x.unique()) < 4] == []
    for norm, centre in {"input_layernorm": 0, "linear_attn.norm": 1}.items():
        assert tensors[f"model.language_model.layers.0.{norm}.weight"].mean().item() == pytest.approx(
            centre, abs=0.15
        )


def test_qwen3_5_moe_is_in_its_published_layout(qwen):
    tensors, layer = read_tensors(qwen), "model.language_model.layers.0."
    assert tensors[f"{layer}mlp.experts.gate_up_proj"].shape == (12, 64, 96)
    assert tensors["mtp.layers.0.mlp.experts.11.up_proj.weight"].shape == (32, 96)
    dtypes = [tensors[f"{layer}linear_attn.{name}"].dtype for name in ("A_log", "norm.weight", "dt_bias")]
    assert dtypes == [torch.float32, torch.float32, torch.bfloat16]
    assert (qwen / "model.safetensors-00001-of-00003.safetensors").exists()


def test_qwen3_vl_moe_has_its_experts_transposed(tmp_path):
    tensors = read_tensors(miniature("qwen3_vl_moe", tmp_path))
    assert tensors["model.language_model.layers.0.mlp.experts.gate_up_proj"].shape == (12, 96, 64)


def test_the_tokenizer_round_trips_text_and_has_a_chat_template(qwen):
    tokenizer, text = AutoTokenizer.from_pretrained(qwen), "the naïve 模型\n"
    assert tokenizer.decode(tokenizer.encode(text)) == text
    chat = tokenizer.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}])["input_ids"]
    assert read_config(qwen)["image_token_id"] in chat


def test_a_miniature_says_what_it_is(tmp_path):
    write_miniature("llama", tmp_path / "llama", real_preset="smollm2_135m")
    notes = load(tmp_path / "llama", tmp_path).notes
    assert "random weights" in notes
    assert "model=smollm2_135m" in notes


def test_an_unknown_type_gets_the_nearest_name(tmp_path):
    with pytest.raises(UnsupportedError, match="Did you mean 'qwen3_5_moe'"):
        write_miniature("qwen35_moe", tmp_path)


@pytest.mark.parametrize(("name", "size"), [("35B-A3B", 71_903_655_008), ("0.8B", 1_746_882_752)])
def test_a_real_config_gives_the_size_of_the_published_checkpoint(name, size):
    assert checkpoint_bytes(dense_tensors(REAL_SIZES[f"Qwen3.5-{name}"])) == size


def test_a_seeded_checkpoint_has_any_depth_and_sparse_experts_and_is_cleaned_up(qwen, tmp_path):
    with seeded(qwen, layers=8, sparse_experts=True) as folder:
        loaded = load(folder, tmp_path)
        parameters = loaded.parameters()
    assert loaded.facts.layers == 8
    assert not parameters["layers.7.mlp.experts.down_proj"].any()
    assert parameters["layers.7.mlp.gate.weight"].all()
    assert not folder.exists()


def test_sparse_experts_in_gptq_are_read_as_the_config_says(build, tmp_path):
    wide = {"hidden_size": 256, "moe_intermediate_size": 256}
    config = write_config(tmp_path, miniature_config("qwen3_moe") | wide)
    folder = write_seeded(config, tmp_path / "gptq", layers=1, quantise="gptq", sparse_experts=True)
    assert build(f"model={folder}", "hw=ai100", "precision=int4", "until=export").onnx_path.is_file()


def test_a_seeded_checkpoint_that_cannot_fit_is_refused_unwritten(tmp_path):
    write_config(tmp_path, miniature_config("llama") | {"vocab_size": 10**13})
    with pytest.raises(InputError, match="GB free"):
        write_seeded(tmp_path, tmp_path / "huge")
    assert not (tmp_path / "huge").exists()
