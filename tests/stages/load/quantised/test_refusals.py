import json

import pytest
import torch

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints.quantisation import read_quantisation
from tests.support.checkpoints import (
    assert_same_tensors,
    edit_config,
    read_tensors,
    write_tensors,
)
from tests.support.layouts import experts_one_by_one, quantise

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
        (torch.float8_e4m3fn, None, "FP8 without scales"),
        (torch.bfloat16, f"{MATRIX}_scale_inv", "scales on BF16"),
        (torch.int8, None, "I8 weights"),
        (torch.int32, None, "I32 weights"),
        (torch.int8, f"{MATRIX}_scale", "scales on I8"),
        (torch.bfloat16, f"{MATRIX}.absmax", "bitsandbytes"),
        (torch.bfloat16, MATRIX.replace("weight", "pre_quant_scale"), "smooth the activations"),
    ],
)
def test_quantised_values_are_never_plainly_cast(dtype, companion, named, miniature, load):
    folder = miniature("llama")
    tensors = read_tensors(folder)
    tensors[MATRIX] = tensors[MATRIX].to(dtype)
    write_tensors(folder, tensors | ({companion: torch.ones(1)} if companion else {}))
    with pytest.raises(UnsupportedError, match=named):
        load(folder)


def test_packed_tensors_that_the_config_does_not_explain_are_refused(miniature, load):
    folder = miniature("llama")
    write_tensors(folder, read_tensors(folder) | {MATRIX.replace("weight", "qweight"): torch.ones(1)})
    with pytest.raises(InputError, match="does not say whether that is GPTQ or AWQ"):
        load(folder)


@pytest.mark.parametrize(
    ("method", "settings", "named"),
    [
        ("bitsandbytes", {}, "bitsandbytes"),
        ("auto-round", {}, "auto-round"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ in the layout marlin"),
        ("gptq", {"is_marlin_format": True}, "GPTQ in the layout marlin"),
        ("gptq", {"dynamic": {"+:q": {"bits": 5}}}, "GPTQ at 5 bits"),
        ("gptq", {"adapter": {"name": "lora"}}, "low-rank correction"),
        ("awq", {"version": "GEMV"}, "AWQ in the layout gemv"),
        ("awq", {"backend": "llm-awq"}, "AWQ in the layout llm-awq"),
        ("compressed-tensors", {"format": "marlin-24"}, "format marlin-24"),
        ("compressed-tensors", {"sparsity_config": {"format": "sparse-bitmask"}}, "format sparse-bitmask"),
        (
            "compressed-tensors",
            {"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}},
            "rotate activations",
        ),
        ("modelopt", {"quantized_layers": {"q": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
    ],
)
def test_other_methods_and_layouts_are_refused_by_name(method, settings, named):
    with pytest.raises(UnsupportedError, match=f"quantised with .*{named}"):
        read_quantisation({"quantization_config": {"quant_method": method, **settings}}, {})


def test_modelopt_is_known_by_its_own_file(miniature, load):
    folder = miniature("llama")
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4_AWQ"}}))
    with pytest.raises(UnsupportedError, match=r"modelopt \(NVFP4_AWQ\)"):
        load(folder)
