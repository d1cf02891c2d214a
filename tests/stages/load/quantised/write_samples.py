"""Has GPTQModel, AutoAWQ and ModelOpt each pack a seeded matrix and unpack it, and keeps both results.

They need other versions of torch than ours, or take long to import, so the tests read what they wrote:

    pip install gptqmodel==7.7.0 autoawq==0.2.9 nvidia-modelopt==0.49.0    # in an environment of its own
    python tests/stages/load/quantised/write_samples.py
"""

import json
import sys
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

ROWS, COLUMNS = 64, 96
SAMPLES = Path(__file__).with_name("samples.safetensors")


def seeded_linear(bits, group, order, symmetric):
    """Return a layer whose weights are exactly quantised, and its scales and zero points as [out, groups]."""
    groups = -(-COLUMNS // group)
    # Scales of few digits make each product exact in float16, in which these libraries dequantise.
    scales = torch.randint(1, 8, (ROWS, groups)) / 2 ** (bits + 4)
    zeros = torch.randint(0, 1 << bits, (ROWS, groups))
    zeros = torch.full_like(zeros, 1 << (bits - 1)) if symmetric else zeros
    linear = torch.nn.Linear(COLUMNS, ROWS, bias=False)
    linear.weight.data = (torch.randint(0, 1 << bits, (ROWS, COLUMNS)) - zeros[:, order]) * scales[:, order]
    return linear, scales, zeros.float()


def gptq(bits, group_size, sym, desc_act, checkpoint_format):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module

    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
    settings |= {"desc_act": desc_act, "checkpoint_format": checkpoint_format}
    group = COLUMNS if group_size == -1 else group_size
    order = ((torch.randperm(COLUMNS) if desc_act else torch.arange(COLUMNS)) // group).int()
    layer = TorchLinear(bits, group_size, sym, desc_act, COLUMNS, ROWS)
    layer.pack_original(*seeded_linear(bits, group, order, sym), order)
    if is_first := checkpoint_format == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    stored = {name: getattr(layer, name).clone() for name in ("qweight", "qzeros", "scales", "g_idx")}
    if is_first:
        convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    layer._init_wf_unsqueeze_buffers()
    return settings, stored, layer.dequantize_weight().T


def awq(group):
    # The package's own __init__ imports models that transformers 5 no longer has.
    sys.modules.setdefault("awq", module_from_spec(find_spec("awq")))
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros = seeded_linear(4, group, torch.arange(COLUMNS) // group, False)
    layer = WQLinear_GEMM.from_linear(linear, 4, group, scales=scales.T, zeros=zeros.T)
    stored = {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales")}
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return settings, stored, dequantize_gemm(*stored.values(), 4, group).T


def nvfp4():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, overall = NVFP4QTensor.quantize(torch.randn(ROWS, COLUMNS) * torch.rand(ROWS, 1), 16)
    stored = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": overall}
    dense = packed.dequantize(torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16})
    return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, stored, dense


def modelopt_fp8(algorithm, axis):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    packed, scales = FP8QTensor.quantize(torch.randn(ROWS, COLUMNS) * torch.rand(ROWS, 1), axis=axis)
    stored = {"weight": packed._quantized_data, "weight_scale": scales.squeeze()}
    return {"quant_method": "modelopt", "quant_algo": algorithm}, stored, packed.dequantize(scale=scales)


def main():
    torch.manual_seed(0)
    samples = {
        "gptq symmetric": gptq(4, 32, True, False, "gptq"),
        "gptq": gptq(4, 32, False, False, "gptq"),
        "gptq ordered": gptq(4, 32, False, True, "gptq"),
        "gptq_v2 symmetric ordered": gptq(4, 32, True, True, "gptq_v2"),
        "gptq_v2": gptq(4, 32, False, False, "gptq_v2"),
        "gptq 8 bits by row": gptq(8, -1, False, True, "gptq"),
        "gptq 3 bits": gptq(3, 32, False, False, "gptq"),
        "gptq 2 bits, short last group": gptq(2, 64, True, True, "gptq"),
        "awq": awq(32),
        "modelopt nvfp4": nvfp4(),
        "modelopt fp8 by tensor": modelopt_fp8("FP8", None),
        "modelopt fp8 by channel": modelopt_fp8("FP8_PER_CHANNEL_PER_TOKEN", 0),
    }
    tensors = {
        f"{sample}/{name}": tensor.detach().contiguous()
        for sample, (_, stored, dense) in samples.items()
        for name, tensor in (stored | {"dense": dense}).items()
    }
    settings = {sample: own for sample, (own, _, _) in samples.items()}
    save_file(tensors, SAMPLES, {"settings": json.dumps(settings)})


if __name__ == "__main__":
    main()
