import json

import pytest
import torch

from stages.errors import InputError, UnsupportedError
from tests.checkpoints import (
    CONFIGS,
    assert_same_tensors,
    edit_config,
    needs_configs,
    read_tensors,
    write_tensors,
)
from tests.layouts import experts_one_by_one, quantise

MATRIX = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("model_type", "one_by_one", "scales"),
    [("qwen3_5_moe", True, torch.bfloat16), ("qwen3_vl_moe", False, torch.float32)],
)
def test_block_scales_are_applied(model_type, one_by_one, scales, miniature, load):
    folder, twin = miniature(model_type), miniature(model_type)
    if one_by_one:
        experts_one_by_one(folder)
    quantise(folder, twin, scales)
    quantised, plain = load(folder), load(twin)
    assert_same_tensors(quantised.parameters(), plain.parameters())
    assert quantised.config == plain.config
    assert "Left over" not in quantised.notes


def test_scales_that_do_not_fit_the_blocks_are_refused(miniature, load):
    folder = miniature("llama")
    quantise(folder, miniature("llama"))
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 16]})
    with pytest.raises(InputError, match="do not fit blocks of"):
        load(folder)


@pytest.mark.parametrize(
    ("dtype", "companion", "named"),
    [
        (torch.float8_e4m3fn, None, "FP8 without block scales"),
        (torch.float8_e4m3fn, f"{MATRIX}_scale", "FP8 without block scales"),
        (torch.bfloat16, f"{MATRIX}_scale_inv", "scales on BF16"),
        (torch.int8, None, "I8 weights"),
        (torch.int32, None, "I32 weights"),
        (torch.bfloat16, MATRIX.replace("weight", "qweight"), "GPTQ or AWQ"),
    ],
)
def test_quantised_values_are_never_plainly_cast(dtype, companion, named, miniature, load):
    folder = miniature("llama")
    tensors = read_tensors(folder)
    tensors[MATRIX] = tensors[MATRIX].to(dtype)
    write_tensors(folder, tensors | ({companion: torch.ones(1)} if companion else {}))
    with pytest.raises(UnsupportedError, match=named):
        load(folder)


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes", "compressed-tensors", "mxfp4"])
def test_other_methods_are_refused_by_name(method, miniature, load):
    with pytest.raises(UnsupportedError, match=f"quantised with {method}"):
        load(edit_config(miniature("llama"), quantization_config={"quant_method": method}))


def test_modelopt_is_known_by_its_own_file(miniature, load):
    folder = miniature("llama")
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    with pytest.raises(UnsupportedError, match=r"modelopt \(NVFP4\)"):
        load(folder)


@needs_configs
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("nvidia--Qwen3.5-397B-A17B-NVFP4", "NVFP4"),
        ("openai--gpt-oss-20b", "mxfp4"),
        ("Qwen--Qwen2-VL-2B-Instruct-AWQ", "awq"),
    ],
)
def test_published_quantised_configs_are_refused(name, method, load):
    with pytest.raises(UnsupportedError, match=method):
        load(CONFIGS / name)
