"""Each reader gives exactly what the format's own library dequantises, dense and packed, for any rows."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, Mxfp4Config

from stages.errors import InputError, StageError
from stages.lib.models.checkpoints import parameters
from stages.lib.models.checkpoints.headers import stored_tensors
from stages.lib.models.checkpoints.opening import open_checkpoint
from stages.lib.models.checkpoints.parameters import ParameterIndex, WeightFiles
from stages.lib.models.checkpoints.pieces import Joined
from stages.lib.models.checkpoints.quantisation import read_quantisation
from stages.lib.quantize.blocks import Blocks
from stages.load.names import bare
from stages.load.quantised import gather_quantised
from stages.progress import Progress
from tests.support.checkpoints import Memo, assert_same_tensors, write_config
from tests.support.quantised import quantised

SAMPLES = Path(__file__).with_name("samples.safetensors")
SCHEMES = {
    "gptq symmetric": Blocks(4, 32, False, "float16"),
    "gptq": Blocks(4, 32, True, "float16"),
    "gptq ordered": Blocks(4, 32, True, "float16", reordered=True),
    "gptq_v2 symmetric ordered": Blocks(4, 32, False, "float16", reordered=True),
    "gptq_v2": Blocks(4, 32, True, "float16"),
    "gptq 8 bits by row": Blocks(8, 32, True, "float16"),
    "gptq 3 bits": Blocks(4, 32, True, "float16"),
    "gptq 2 bits, short last group": Blocks(4, 32, False, "float16", reordered=True),
    "awq": Blocks(4, 32, True, "float16"),
    "modelopt nvfp4": Blocks(8, 16),
    "modelopt fp8 by tensor": None,
    "modelopt fp8 by channel": None,
}
BY_GROUP = {"strategy": "group", "group_size": 32}
FP8, FP4 = {"type": "float", "num_bits": 8}, {"type": "float", "num_bits": 4}
COMPRESSED = {
    "int4": ("pack-quantized", {"num_bits": 4, **BY_GROUP}),
    "int4 with zero points": ("pack-quantized", {"num_bits": 4, "symmetric": False, **BY_GROUP}),
    "int4 by channel": ("pack-quantized", {"num_bits": 4, "symmetric": False, "strategy": "channel"}),
    "int3": ("pack-quantized", {"num_bits": 3, "symmetric": False, **BY_GROUP}),
    "int6": ("pack-quantized", {"num_bits": 6, **BY_GROUP}),
    "packed int8": ("pack-quantized", {"num_bits": 8, "symmetric": False, **BY_GROUP}),
    "int8 by channel": ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
    "int8 by tensor": ("int-quantized", {"num_bits": 8, "symmetric": False, "strategy": "tensor"}),
    "fp8 by tensor": ("float-quantized", FP8 | {"strategy": "tensor"}),
    "fp8 by channel": ("float-quantized", FP8 | {"strategy": "channel"}),
    "fp8 in blocks": ("float-quantized", FP8 | {"strategy": "block", "block_structure": [16, 32]}),
    "mxfp8": ("mxfp8-quantized", FP8 | BY_GROUP | {"scale_dtype": "torch.uint8"}),
    "mxfp4": ("mxfp4-pack-quantized", FP4 | BY_GROUP | {"scale_dtype": "torch.uint8"}),
    "nvfp4": ("nvfp4-pack-quantized", FP4 | {"strategy": "tensor_group", "group_size": 16}),
}


def sample(name):
    """Return the settings, the stored tensors and the dense matrix that a library wrote."""
    with safe_open(SAMPLES, "pt") as file:
        settings = json.loads(file.metadata()["settings"])[name]
    stored = {key.partition("/")[2]: x for key, x in load_file(SAMPLES).items() if key.startswith(f"{name}/")}
    return settings, stored, stored.pop("dense")


@pytest.fixture
def read(tmp_path_factory):
    """Stores one module's tensors, and gives its piece and what reads it."""

    def run(settings, stored):
        folder = write_config(tmp_path_factory.mktemp("matrix"), {})
        save_file({f"m.{name}": x.contiguous() for name, x in stored.items()}, folder / "model.safetensors")
        checkpoint = open_checkpoint(str(folder), None, Memo(), Progress())
        read_into = WeightFiles(checkpoint, Progress()).read_into
        quantisation = read_quantisation({"quantization_config": settings}, {})
        pieces = gather_quantised(stored_tensors(checkpoint, Progress()).pieces, quantisation, read_into)
        (piece,) = ParameterIndex.parse(ParameterIndex(pieces).encode()).parameters.values()
        return piece, read_into

    return run


def assert_reads_as(piece, read_into, dense):
    for start, stop in ((0, len(dense)), (3, 4), (29, 37), (33, len(dense))):
        expected = dense[start:stop].float().numpy()
        np.testing.assert_array_equal(piece.read(read_into, start, stop), expected, strict=True)
        if blocks := piece.scheme:
            parts = piece.read_packed(read_into, start, stop)
            parts += (piece.column_order(read_into),) if blocks.reordered else ()
            assert [(x.dtype, x.shape) for x in parts] == list(blocks.layout(expected.shape).values())
            np.testing.assert_array_equal(blocks.decode(parts), expected)


@pytest.mark.parametrize("name", SCHEMES)
def test_what_gptqmodel_autoawq_and_modelopt_wrote(name, read, monkeypatch):
    monkeypatch.setattr(parameters, "_MAPPED_BYTES", 700)
    settings, stored, dense = sample(name)
    piece, read_into = read(settings, stored)
    assert piece.scheme == SCHEMES[name]
    assert_reads_as(piece, read_into, dense)


@pytest.mark.parametrize(
    ("settings", "block"),
    [
        ({"weight_scale_semantics": "inverse", "weight_scale_method": "tensor"}, (96, 64)),
        ({"weight_scale_semantics": "inverse", "weight_scale_method": "row"}, (1, 64)),
        ({"weight_scale_method": "block", "weight_block_size": [16, 32]}, (16, 32)),
        (
            {
                "weight_scale_semantics": "inverse",
                "weight_scale_method": "block",
                "weight_block_size": [64, 32],
            }
            | {"dynamic": {"+:m": {"weight_block_size": [48, 32]}}},
            (48, 32),
        ),
    ],
    ids=["by tensor", "by row", "in blocks, with the semantics implied", "in blocks of its own"],
)
def test_gptqmodels_fp8_is_divided_by_its_scales(settings, block, read):
    weight = torch.randn(96, 64, generator=torch.Generator().manual_seed(0))
    divisors = 448 / torch.nn.functional.max_pool2d(weight.abs()[None], block)[0]
    spread = torch.kron(divisors, torch.ones(block))
    values = (weight * spread).to(torch.float8_e4m3fn)
    stored = {"weight": values, "weight_scale_inv": divisors.squeeze()}
    assert_reads_as(*read({"quant_method": "fp8", **settings}, stored), values.float() / spread)


@pytest.mark.parametrize("name", COMPRESSED)
def test_what_compressed_tensors_writes(name, read):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, initialize_module_for_quantization

    layout, weights = COMPRESSED[name]
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, format=layout)
    torch.manual_seed(0)
    initialize_module_for_quantization(
        linear := torch.nn.Linear(96, 44 + 4 * ("block" in name), False), scheme
    )
    state = linear.state_dict()
    state["weight"] *= 2 ** weights["num_bits"]
    # The library dequantises FP4 in bfloat16, which is exact for scales of few digits.
    state["weight_scale"] = torch.randint(1, 8, state["weight_scale"].shape) / 8
    state["weight_zero_point"] = torch.randint(-3, 4, state["weight_scale"].shape).char()
    if scheme.weights.symmetric:
        del state["weight_zero_point"]
    if name == "nvfp4":
        state["weight_global_scale"] = torch.tensor([4.0])
    compressor = BaseCompressor.get_value_from_registry(layout)
    stored = compressor.compress(state, scheme)
    settings = {"quant_method": "compressed-tensors", "config_groups": {"0": scheme.model_dump(mode="json")}}
    assert_reads_as(*read(settings, stored), compressor.decompress(stored, scheme)["weight"])


def test_compressed_tensors_with_two_widths_and_an_activation_order(read):
    """Words of 4 bits in groups of 32 have the shapes of words of 8 bits in groups of 16."""
    _, stored, dense = sample("gptq_v2 symmetric ordered")
    stored = {
        "weight_packed": stored["qweight"].T,
        "weight_scale": stored["scales"].T,
        "weight_g_idx": stored["g_idx"],
        "weight_shape": torch.tensor(dense.shape),
    }
    groups = {str(bits): {"weights": {"num_bits": bits, "group_size": 128 // bits}} for bits in (8, 4)}
    assert_reads_as(*read({"quant_method": "compressed-tensors", "config_groups": groups}, stored), dense)


def test_a_model_that_compressed_tensors_saved_is_read_as_it_decompresses_it(miniature, load, tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    network = AutoModelForCausalLM.from_pretrained(miniature("llama"), dtype=torch.float32)
    groups = {
        "4": {"targets": ["re:.*mlp.*proj"], "weights": COMPRESSED["int4 with zero points"][1]},
        "8": {"targets": ["re:.*self_attn.*proj"], "weights": COMPRESSED["int8 by channel"][1]},
    }
    apply_quantization_config(network, QuantizationConfig(config_groups=groups), show_progress=False)
    for name, tensor in network.state_dict().items():
        if name.endswith(("_scale", "_zero_point")):
            tensor.copy_(torch.randint(1, 4, tensor.shape) / (100 if tensor.is_floating_point() else 1))
    compressor = ModelCompressor.from_pretrained_model(network)
    compressor.compress_model(network)
    network.save_pretrained(folder := tmp_path / "saved")
    compressor.update_config(folder)
    compressor.decompress_model(network)  # transformers would apply one group's scheme to both.
    loaded, weights = load(folder), network.state_dict().items()
    assert_same_tensors(loaded.parameters(), {bare(n): x for n, x in weights if n.endswith(".weight")})
    assert "Left over" not in loaded.notes


def test_mxfp4_is_read_as_transformers_reads_it(miniature, load, tmp_path):
    folder = quantised(miniature("gpt_oss"), "mxfp4", tmp_path).folder
    theirs = AutoModelForCausalLM.from_pretrained(folder, quantization_config=Mxfp4Config(dequantize=True))
    assert_same_tensors(load(folder).parameters(), {bare(n): x for n, x in theirs.state_dict().items()})


@pytest.mark.parametrize(
    ("model_type", "format"), [("gpt2", "gptq"), ("qwen3_next", "awq"), ("llama", "fp8")]
)
def test_quantised_weights_find_their_parameters(model_type, format, miniature, load, tmp_path):
    written = quantised(miniature(model_type), format, tmp_path)
    loaded = load(written.folder)
    assert_same_tensors(loaded.parameters(), load(written.twin).parameters())
    assert "Left over" not in loaded.notes
    assert ("scales for activations" in loaded.notes) == (format == "fp8")


@pytest.mark.parametrize(
    ("name", "wrong", "remedy"),
    [
        ("gptq", {"sym": True}, '"sym": false'),
        ("gptq symmetric", {"checkpoint_format": "gptq_v2"}, "checkpoint_format"),
        ("gptq ordered", {"desc_act": False}, '"desc_act": true'),
    ],
)
def test_a_config_that_misdescribes_its_weights_is_caught(name, wrong, remedy, read):
    settings, stored, _ = sample(name)
    piece, read_into = read(settings | wrong, stored)
    with pytest.raises(InputError, match=remedy):
        piece.read(read_into)


def test_a_module_with_settings_of_its_own_is_read_by_them(read):
    settings, stored, dense = sample("gptq ordered")
    own = {"dynamic": {"-:skipped": {}, "+:m": {"bits": 4, "group_size": 32, "sym": False, "desc_act": True}}}
    settings |= {"bits": 8, "group_size": 128, "sym": True, "desc_act": False}
    assert_reads_as(*read(settings | own, stored), dense)


def test_matrices_with_different_activation_orders_share_none(read):
    settings, stored, _ = sample("gptq ordered")
    piece, read_into = read(settings, stored)
    assert len(Joined((piece, piece)).column_order(read_into)) == 96
    in_turn = replace(piece, groups=None)
    assert len(Joined((piece, in_turn)).column_order(read_into)) == 0


@pytest.mark.parametrize("name", ["gptq ordered", "awq", "modelopt nvfp4"])
def test_a_missing_or_misshapen_tensor_is_an_error(name, read):
    settings, stored, _ = sample(name)
    for key, x in stored.items():
        for damaged in (x.reshape(-1)[:0], x.reshape(-1)[:5].repeat(2), x.reshape(-1)[:8].repeat(7, 1)):
            with pytest.raises(InputError, match="do not fit each other"):
                read(settings, stored | {key: damaged})
    with pytest.raises(InputError, match=r"lacks m\.(weight_)?scale"):
        read(settings, {key: x for key, x in stored.items() if key not in ("scales", "weight_scale")})


def test_columns_past_the_end_of_a_file_are_an_error(tmp_path):
    (tmp_path / "file").write_bytes(bytes(99))
    with pytest.raises(StageError, match="changed during the build"):
        parameters.read_span(tmp_path / "file", 6, np.empty((10, 4), np.uint8), 10)
