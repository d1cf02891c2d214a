"""Every key of `quantization_config` is applied, known to be harmless, or refused by name."""

import json
import re

import pytest
import transformers

from stages.errors import UnsupportedError
from stages.lib.models.checkpoints.quantisation import read_quantisation
from tests.support.checkpoints import CONFIGS, edit_config, needs_configs, read_config
from tests.support.quantised import FORMATS, quantised

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
GPTQMODEL = {"lm_head": False, "pack_dtype": "int32", "meta": {"quantizer": ["gptqmodel:7.7.0"], "mse": 0.0}}
AUTOROUND = {
    "provider": "auto-round",
    "autoround_version": "0.16.1",
    "data_type": "int",
    "iters": 1000,
    "nsamples": 512,
    "lr": 0.002,
    "enable_quanted_input": True,
    "scale_dtype": "torch.bfloat16",
    "block_name_to_quantize": "model.layers",
}
FP4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
WRITTEN = {
    "AutoGPTQ": GPTQ
    | {"damp_percent": 0.01, "static_groups": False, "true_sequential": True, "is_marlin_format": False}
    | {"model_name_or_path": "llama", "model_file_base_name": "model"},
    "transformers 4's GPTQ": GPTQ
    | {"dataset": "c4", "batch_size": 1, "use_exllama": True, "exllama_config": {"version": 1}}
    | {"cache_block_outputs": True, "use_cuda_fp16": True, "tokenizer": None, "model_seqlen": 4096},
    "GPTQModel's GPTQ": GPTQ
    | GPTQMODEL
    | {"method": "gptq", "format": "gptq", "checkpoint_format": "gptq", "rotation": None}
    | {"dynamic": {"-:.*attn.*": {}, "+:.*up": {"bits": 8, "group_size": 32, "mse": 2.4}, "-:mtp": False}},
    "GPTQModel's AWQ": AWQ | GPTQMODEL | {"method": "awq", "format": "gemm", "checkpoint_format": "gemm"},
    "GPTQModel's FP8": GPTQMODEL
    | {"quant_method": "fp8", "method": "fp8", "bits": 8, "group_size": -1, "desc_act": False}
    | {"format": "float8_e4m3fn", "checkpoint_format": "float8_e4m3fn"}
    | {"weight_scale_method": "row", "weight_scale_semantics": "inverse"},
    "AutoAWQ": AWQ | {"modules_to_not_convert": ["gate"]},
    "transformers 4's AWQ": AWQ | {"backend": "autoawq", "do_fuse": True, "fuse_max_seq_len": 512},
    "AutoRound's GPTQ": GPTQ | AUTOROUND | {"dynamic": {"+:lm_head": {"bits": 8, "sym": True}}},
    "AutoRound's AWQ": AWQ | AUTOROUND | {"sym": True, "zero_point": False, "to_quant_block_names": "h"},
    "AutoRound's FP8": AUTOROUND
    | {"quant_method": "fp8", "fmt": "e4m3", "data_type": "fp", "bits": 8, "group_size": [128, 128]}
    | {"act_bits": 8, "act_dynamic": True, "extra_config": {"lm_head": {"bits": 16, "data_type": "float"}}},
    "DeepSeek's FP8": {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"},
    "ModelOpt": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "kv_cache_scheme": "NVFP4"}
    | {"config_groups": {"group_0": {"weights": FP4, "input_activations": FP4, "targets": ["Linear"]}}}
    | {
        "quantized_layers": {"up": {"quant_algo": "NVFP4", "group_size": 16}},
        "producer": {"name": "modelopt"},
    },
}
"""The keys that each quantiser's source writes."""


def read(settings, modelopt=None):
    return read_quantisation({"quantization_config": json.loads(json.dumps(settings))}, modelopt or {})


@pytest.mark.parametrize("writer", WRITTEN)
def test_what_a_quantiser_ordinarily_writes_is_read(writer):
    quantisation = read(WRITTEN[writer])
    assert quantisation.method == WRITTEN[writer]["quant_method"]
    assert quantisation.scales_divide == (writer == "GPTQModel's FP8")


@pytest.mark.parametrize("kind", ["GPTQ", "Awq", "FineGrainedFP8", "FbgemmFp8", "Mxfp4"])
def test_what_transformers_writes_is_read(kind):
    config = getattr(transformers, f"{kind}Config")(bits=4)
    assert read(config.to_dict()).method == config.quant_method


def test_what_compressed_tensors_writes_for_llm_compressor_is_read(tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from compressed_tensors.transform import TransformArgs, TransformConfig, TransformScheme

    fused = [TransformArgs(targets=["Linear"], location="weight_input", inverse=True)]
    transforms = TransformConfig(config_groups={"R1": TransformScheme(type="hadamard", apply=fused)})
    presets = ["W4A16", "W4A16_ASYM", "W8A8", "W4A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4"]
    groups = {preset: ["Linear"] for preset in presets}
    config = QuantizationConfig(
        config_groups=groups, format="mixed-precision", kv_cache_scheme={"type": "float"}
    )
    ModelCompressor(quantization_config=config, transform_config=transforms).update_config(tmp_path)
    written = read_config(tmp_path)["quantization_config"]
    assert read(written).bits == (4, 8)
    assert read(transformers.CompressedTensorsConfig.from_dict(written).to_dict()) == read(written)
    assert read({"quant_method": "compressed-tensors", "quantization_config": written}) == read(written)


@needs_configs
def test_the_published_configs_are_read():
    methods = set()
    for config in CONFIGS.glob("*/config.json"):
        own = config.with_name("hf_quant_config.json")
        for modelopt in ({}, json.loads(own.read_bytes()) if own.exists() else {}):
            methods.add(read_quantisation(read_config(config.parent), modelopt).method)
    assert methods >= {"awq", "fp8", "modelopt", "mxfp4"}


def sections(value, path=""):
    """Yield each section of settings, with the dotted path to it."""
    if isinstance(value, dict) and path.rstrip(".").rpartition(".")[2] not in (
        "meta",
        "producer",
        "exllama_config",
    ):
        if not path.endswith(("config_groups.", "dynamic.", "quantized_layers.", "extra_config.")):
            yield value, path
        for key, inner in value.items():
            yield from sections(inner, f"{path}{key}.")


@pytest.mark.parametrize("name", [*WRITTEN, *FORMATS])
def test_a_new_key_is_refused_at_any_depth_unless_it_is_switched_off(name):
    settings = json.loads(json.dumps(WRITTEN.get(name) or FORMATS[name][1]))
    expected = read(settings)
    for section, path in list(sections(settings)):
        section["twist"] = "left"
        with pytest.raises(UnsupportedError, match=re.escape(f'{path}twist: "left"')):
            read(settings)
        section["twist"] = None
        assert read(settings) == expected


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (GPTQ | {"dynamic": {"+:down": {"rotation": "random"}}}, "a rotation (random)"),
        (GPTQ | {"pack_dtype": "int16"}, 'pack_dtype: "int16"'),
        (GPTQ | {"method": "qqq"}, 'method: "qqq"'),
        (GPTQ | {"format": "gptq_v2", "checkpoint_format": "gptq"}, "gptq and also gptq_v2"),
        (GPTQ | {"dynamic": {"+:q": {"format": "gptq_p"}}}, "gptq_p"),
        (GPTQ | {"spinquant_config": {"r4": True}}, "spinquant_config"),
        (AWQ | {"rotation": "hadamard"}, "rotation"),
        (AWQ | {"checkpoint_format": "gemv"}, "gemv"),
        (AWQ | {"adapter": {"name": "lora"}}, "low-rank correction"),
        ({"quant_method": "fp8", "weight_scale_semantics": "log"}, 'weight_scale_semantics: "log"'),
        ({"quant_method": "fp8", "dynamic": {"q": {"weight_scale_semantics": "inverse"}}}, "differ between"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, 'expert_dtype: "fp4"'),
        ({"quant_method": "fbgemm_fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "compressed-tensors", "moe_sparsity_config": {"kept": 3}}, "moe_sparsity_config"),
        ({"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"type": "lut"}}}}, "lut"),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4_AWQ"}}, "NVFP4_AWQ"),
    ],
)
def test_a_setting_that_changes_what_the_weights_mean_is_refused(settings, named):
    with pytest.raises(UnsupportedError, match=re.escape(named)):
        read(settings)


def test_both_of_modelopts_files_are_checked():
    own = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    assert read({"quant_algo": "FP8"}, own).method == "modelopt"
    with pytest.raises(UnsupportedError, match="twist"):
        read({"quant_algo": "FP8", "twist": 1}, own)
    with pytest.raises(UnsupportedError, match="pre_quant_scale"):
        read({}, {"quantization": {"quant_algo": "FP8", "pre_quant_scale": True}})


@pytest.mark.parametrize("rotation", ["hadamard", "random"])
def test_a_rotated_gptq_checkpoint_is_refused(rotation, miniature, load, tmp_path):
    folder = quantised(miniature("llama"), "gptq", tmp_path).folder
    edit_config(folder, quantization_config=FORMATS["gptq"][1] | {"rotation": rotation})
    with pytest.raises(UnsupportedError, match=f"a rotation .{rotation}. of activations"):
        load(folder)
