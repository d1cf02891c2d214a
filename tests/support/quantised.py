"""Stores a miniature in each quantised format, and beside it the dense weights that it then stands for.

The packers follow each format's description in the plainest way. They share nothing with the readers, which
tests/stages/load/quantised/ also holds to what each format's own library writes.
"""

import re
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tests.support.checkpoints import edit_config, read_tensors, write_tensors

GROUP = 32
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_PACKED = re.compile(r"\.\d+\..*(_proj|_proj_qkv|_proj_z|\.c_attn|\.c_fc)\.weight$")


@dataclass
class Matrix:
    stored: dict
    """Its tensors, by what follows the module's name."""
    dense: torch.Tensor
    integers: tuple = ()
    """Its unsigned values, and the scales and zero points of its groups."""
    order: torch.Tensor | None = None


@dataclass
class Quantised:
    folder: Path
    twin: Path
    matrices: dict


def _words(values, bits):
    """Pack unsigned values along the last axis into int32, the first in the lowest bits."""
    fields = values.numpy().reshape(*values.shape[:-1], -1, 32 // bits) << np.arange(0, 32, bits)
    return torch.from_numpy(fields.sum(-1).astype(np.uint32).view(np.int32))


def _integers(weight, bits, symmetric, group=GROUP, groups=None, dtype=torch.float16):
    rows, columns = weight.shape
    groups, middle = torch.arange(columns) // group if groups is None else groups, 1 << (bits - 1)
    scales = (weight.std() * 3 / middle * (0.7 + torch.rand(rows, columns // group) * 0.6)).to(dtype)
    zeros = middle + torch.randint(-2, 3, scales.shape) * (not symmetric)
    values = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2 * middle - 1).long()
    return (values - zeros[:, groups]) * scales.float()[:, groups], (values, scales, zeros)


def _gptq(weight, *, offset, symmetric, ordered):
    # Layers that read one tensor have one activation order.
    columns = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(1))
    groups = (columns if ordered else columns.sort().values) // GROUP
    dense, (values, scales, zeros) = _integers(weight, 4, symmetric, groups=groups)
    stored = {"qweight": _words(values, 4).T, "qzeros": _words(zeros.T - offset, 4), "scales": scales.T}
    order = groups.argsort(stable=True) if ordered else None
    return Matrix(stored | {"g_idx": groups.int()}, dense, (values, scales, zeros), order)


def _awq(weight):
    def words(rows):
        return _words(rows.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    dense, (values, scales, zeros) = _integers(weight, 4, False)
    stored = {"qweight": words(values), "qzeros": words(zeros), "scales": scales.T}
    return Matrix(stored, dense, (values, scales, zeros))


def _compressed_int4(weight):
    dense, (values, scales, zeros) = _integers(weight, 4, False, dtype=torch.bfloat16)
    stored = {"weight_packed": _words(values, 4), "weight_scale": scales}
    stored |= {"weight_zero_point": _words(zeros.T, 4).T, "weight_shape": torch.tensor(weight.shape)}
    return Matrix(stored, dense, (values, scales, zeros))


def _compressed_int8(weight):
    dense, (values, scales, zeros) = _integers(weight, 8, True, weight.shape[1])
    return Matrix({"weight": (values - 128).char(), "weight_scale": scales}, dense, (values, scales, zeros))


def _fp8(weight, *, suffix, by_channel):
    scales = (weight.abs().amax(1, keepdim=True) if by_channel else weight.abs().max()) / 448
    values = (weight / scales).to(torch.float8_e4m3fn)
    return Matrix({"weight": values, suffix: scales, "input_scale": torch.ones(())}, values.float() * scales)


def _fp8_with_divisors(weight):
    divisors = 448 / weight.abs().amax(1)
    values = (weight * divisors[:, None]).to(torch.float8_e4m3fn)
    return Matrix({"weight": values, "weight_scale_inv": divisors}, values.float() / divisors[:, None])


def _fp4(weight, scales):
    spread = scales.repeat_interleave(weight.shape[-1] // scales.shape[-1], -1)
    codes = ((weight / spread)[..., None] - E2M1).abs().argmin(-1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), E2M1[codes] * spread


def _nvfp4(weight):
    overall = weight.abs().max() / (6 * 448)
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(-1) / 6 / overall).to(torch.float8_e4m3fn)
    pairs, dense = _fp4(weight, scales.float() * overall)
    return Matrix({"weight": pairs, "weight_scale": scales, "weight_scale_2": overall}, dense)


def _mxfp4(stack):
    exponents = (stack.mT.unflatten(2, (-1, 32)).abs().amax(-1) / 6).log2().ceil()
    pairs, dense = _fp4(stack.mT, 2**exponents)
    return Matrix({"blocks": pairs.unflatten(2, (-1, 16)), "scales": (exponents + 127).byte()}, dense.mT)


def _gptq_format(layout, symmetric, ordered):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "checkpoint_format": layout}
    pack = partial(_gptq, offset=int(layout == "gptq"), symmetric=symmetric, ordered=ordered)
    return pack, settings | {"sym": symmetric, "desc_act": ordered}


def _compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


FORMATS = {
    "gptq": _gptq_format("gptq", symmetric=True, ordered=False),
    "gptq-ordered": _gptq_format("gptq", symmetric=False, ordered=True),
    "gptq_v2": _gptq_format("gptq_v2", symmetric=False, ordered=False),
    "gptq_v2-ordered": _gptq_format("gptq_v2", symmetric=True, ordered=True),
    "awq": (_awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}),
    "compressed-int4": (
        _compressed_int4,
        _compressed("pack-quantized", num_bits=4, group_size=GROUP, symmetric=False),
    ),
    "compressed-int8": (_compressed_int8, _compressed("int-quantized", num_bits=8, strategy="channel")),
    "compressed-fp8": (
        partial(_fp8, suffix="weight_scale", by_channel=True),
        _compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    ),
    "fp8": (partial(_fp8, suffix="weight_scale_inv", by_channel=False), {"quant_method": "fp8"}),
    "fp8-inverse": (_fp8_with_divisors, {"quant_method": "fp8", "weight_scale_semantics": "inverse"}),
    "nvfp4": (_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "mxfp4": (_mxfp4, {"quant_method": "mxfp4"}),
}


def quantised(source, format, parent):
    """Copy a dense checkpoint into `parent` twice: in the format, and as what that stands for."""
    (pack, settings), stored, meant, matrices = (
        FORMATS[format],
        read_tensors(source),
        read_tensors(source),
        {},
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for name, weight in list(stored.items()):
            if not (name.endswith("_proj") if format == "mxfp4" else _PACKED.search(name)):
                continue
            turned = torch.t if ".c_" in name else torch.clone  # GPT-2's matrices are [in, out].
            matrices[name] = matrix = pack(turned(stored.pop(name).float()))
            stem = f"{name}_" if weight.ndim == 3 else name.removesuffix("weight")
            stored |= {stem + suffix: tensor for suffix, tensor in matrix.stored.items()}
            meant[name] = turned(matrix.dense)
    folder, twin = (shutil.copytree(source, parent / name) for name in (format, f"{format}-dense"))
    write_tensors(folder, stored)
    write_tensors(twin, meant)
    return Quantised(edit_config(folder, quantization_config=settings), twin, matrices)
