"""A GGUF file gives the config and weights that it was made from, and those that transformers reads in it."""

import gguf
import numpy as np
import pytest
import torch

from stages.lib.models.checkpoints.parameters import ParameterIndex, Parameters
from stages.load.names import bare
from stages.progress import Progress
from tests.support.checkpoints import assert_same_tensors, resized, short_hybrid
from tests.support.gguf_files import converted, transformers_reading

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
MODELS = {
    "llama": {},
    "llama with biases": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
    },
    "qwen2": {"rope_scaling": YARN},
    "qwen2_moe": {},
    "qwen3": {},
    "qwen3_moe": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
}


def original(name, parent):
    if "qwen3_5" in name:
        return short_hybrid(parent, name, ("linear", "full"))
    layers = {"num_hidden_layers": 2} | (
        {} if name.startswith(("llama", "qwen3_moe")) else {"layer_types": ["full_attention"] * 2}
    )
    return resized(name.split()[0], parent, **layers, **MODELS[name])


def with_draft_head(loaded):
    parameters = Parameters(loaded.folder, loaded.checkpoint, Progress())
    names = [*parameters.names, *ParameterIndex.read(loaded.folder).draft_head]
    return {bare(name): torch.from_numpy(parameters.read(name)) for name in names if "visual" not in name}


@pytest.mark.parametrize("name", MODELS)
def test_floats_give_the_original_config_and_weights_whether_or_not_they_are_joined(name, load, tmp_path):
    wanted, contents = load(folder := original(name, tmp_path)), converted(folder)
    apart = load(contents.write(tmp_path / "apart.gguf"))
    contents.join("attn_qkv_gate.weight", "attn_qkv.weight", "attn_gate.weight")
    contents.join("ssm_beta_alpha.weight", "ssm_beta.weight", "ssm_alpha.weight")
    contents.join("ffn_gate_up_exps.weight", "ffn_gate_exps.weight", "ffn_up_exps.weight", axis=1)
    for kind in ("weight", "bias"):
        contents.join(f"attn_qkv.{kind}", *(f"attn_{part}.{kind}" for part in "qkv"))
    joined = load(contents.write(tmp_path / "joined.gguf"))

    # Only Qwen3.5's norms and decay rates are computed from the stored values.
    tolerance = 2e-7 * ("qwen3_5" in name)
    torch.testing.assert_close(
        with_draft_head(apart), with_draft_head(wanted), atol=tolerance, rtol=tolerance
    )
    assert_same_tensors(with_draft_head(joined), with_draft_head(apart))
    expected = wanted.config.get("text_config", wanted.config)
    if "moe_intermediate_size" in expected:
        expected.pop("intermediate_size", None)  # No layer has this width.
    if name == "qwen2":
        expected["rope_parameters"] |= {"beta_fast": 32, "beta_slow": 1, "truncate": True}
    assert {key: apart.config[key] for key in expected} == expected
    assert apart.notes == ""


@pytest.mark.parametrize(
    "name", ["llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"]
)
def test_a_mixture_of_types_gives_the_weights_that_transformers_reads(name, load, tmp_path):
    contents = converted(folder := original(name, tmp_path))
    kinds = {"token_embd": "Q8_0", "ffn_down": "Q8_0", "attn_v.weight": "F16", "attn_k.weight": "BF16"}
    path = contents.write(tmp_path / "model.gguf", "Q4_0", kinds)
    theirs = transformers_reading(path, None if "qwen3_5" in name else folder)
    expected = {bare(key): x for key, x in theirs.state_dict().items()}
    tolerance = 2e-7 * ("qwen3_5" in name)
    torch.testing.assert_close(load(path).parameters(), expected, atol=tolerance, rtol=tolerance)


def test_every_type_of_block_is_read_at_any_rows(load, tmp_path):
    """The package cannot write most types, but any bytes are valid blocks."""
    kinds = ["Q4_1", "Q5_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ2_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"]
    contents = converted(
        resized("llama", tmp_path, hidden_size=256, num_hidden_layers=len(kinds), intermediate_size=32)
    )
    random, expected = np.random.default_rng(0), {}
    for layer, kind in enumerate(gguf.GGMLQuantizationType[kind] for kind in kinds):
        shape = gguf.quant_shape_to_byte_shape((32, 256), kind)
        blocks = contents.tensors[f"blk.{layer}.ffn_up.weight"] = random.integers(0, 100, shape, np.uint8)
        expected[f"model.layers.{layer}.mlp.up_proj.weight"] = gguf.dequantize(blocks, kind)
    types = {f"blk.{layer}.ffn_up": kind for layer, kind in enumerate(kinds)}
    loaded = load(contents.write(tmp_path / "model.gguf", kinds=types))
    parameters = Parameters(loaded.folder, loaded.checkpoint, Progress())
    for name, values in expected.items():
        assert np.array_equal(parameters.read(name, 3, 22), values[3:22])


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe"])
def test_any_rows_of_a_matrix_are_the_same_packed_and_dense(name, kind, load, tmp_path):
    loaded = load(converted(original(name, tmp_path)).write(tmp_path / "model.gguf", kind))
    parameters = Parameters(loaded.folder, loaded.checkpoint, Progress())
    for own in parameters.names:
        piece, whole = parameters.piece(own), parameters.read(own)
        assert bool(piece.scheme) == ("proj" in own or "embed" in own or "lm_head" in own)
        for start, stop in [(0, len(whole)), (len(whole) // 3, len(whole) * 4 // 5 + 1)]:
            assert np.array_equal(parameters.read(own, start, stop), whole[start:stop])
            if piece.scheme:
                packed = piece.read_packed(parameters.files.read_into, start, stop)
                assert np.array_equal(piece.scheme.decode(packed), whole[start:stop])
