"""Turns the tensors of a seeded checkpoint into those of a published quantised layout.

Nothing is quantised. The packed bytes are drawn directly, and the scales give each matrix its dense spread.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import translate
from typing import Any

import numpy as np

from stages.errors import InputError
from stages.lib.models.miniatures.published import Tensor, split_experts
from stages.lib.models.miniatures.values import Normal

Settings = Mapping[str, Any]
PRESETS: dict[str, Settings] = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "mxfp4": {"quant_method": "mxfp4"},
}
"""Each is a config's `quantization_config`."""
_PROJECTION = re.compile(r"\.layers\.\d+\..*(_proj|_proj_(qkv|qkvz|z)|\.w[123])(\.weight)?$")
_EVERY_BYTE = 0x0101010101010101
_INT4_SPREAD, _FP4_SPREAD, _FP8_SPREAD = 3.24, 2.93, 13.6
"""The standard deviations of the values that are drawn below."""


@dataclass(frozen=True)
class _Bytes:
    """Elements whose bytes are made eight at a time, from one or more random words."""

    dtype: str
    make: Callable[[Callable[[], np.ndarray]], np.ndarray]

    def draw(self, generator: np.random.Generator, count: int) -> np.ndarray:
        words = -(-count * np.dtype(self.dtype).itemsize // 8)
        return self.make(lambda: generator.bit_generator.random_raw(words)).view(self.dtype)[:count]


@dataclass(frozen=True)
class _Groups:
    """GPTQ's group of each column, without activation order."""

    size: int

    def draw(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return np.arange(count) // self.size


def _each(byte: int) -> np.uint64:
    return np.uint64(byte * _EVERY_BYTE)


# A sum of two values from 0 to 7, plus 1, is bell-shaped about the zero point 8.
_INT4 = _Bytes("int32", lambda random: (random() & _each(0x77)) + (random() & _each(0x77)) + _each(0x11))
_AWQ_ZEROS = _Bytes("int32", lambda random: (random() & _each(0x11)) + (random() & _each(0x11)) + _each(0x77))
_GPTQ_ZEROS = _Bytes("int32", lambda random: np.full_like(random(), _each(0x77)))
_FP4 = _Bytes("uint8", lambda random: random())
_FP8 = _Bytes("float8_e4m3fn", lambda random: random() & _each(0x9F) | _each(0x40))


def packed_tensors(tensors: Mapping[str, Tensor], settings: Settings) -> dict[str, Tensor]:
    """Return the tensors with the layers' projections packed, but for those that the settings exclude."""
    method = settings.get("quant_algo") or settings.get("quant_method")
    is_plain = settings.get("bits", 4) == 4 and settings.get("sym", True) and not settings.get("desc_act")
    if method not in _LAYOUTS or not is_plain:
        raise InputError(f"This config's quantisation cannot be seeded. Give --quantise {'|'.join(PRESETS)}.")
    listed = settings.get("modules_to_not_convert") or settings.get("ignore") or ["visual"]
    excluded = re.compile("|".join(translate(f"{glob}.*") for glob in listed))
    result = {}
    for fused, whole in tensors.items():
        is_split = len(whole.shape) == 3 and method != "mxfp4"
        for name, tensor in (split_experts(fused, whole) if is_split else {fused: whole}).items():
            is_packed = _PROJECTION.search(name) and (len(tensor.shape) == 3) == (method == "mxfp4")
            if is_packed and not excluded.search(re.sub(r"\.experts\.\d+", ".experts", name)):
                result |= _LAYOUTS[method](name.removesuffix(".weight"), tensor, settings)
            else:
                result[name] = tensor
    return result


def _scales(dense: Tensor, shape: tuple[int, ...], dtype: str, spread: float) -> Tensor:
    assert isinstance(dense.values, Normal)
    return Tensor(shape, dtype, Normal(dense.values.deviation / spread, dense.values.deviation / spread / 8))


def _group_count(name: str, columns: int, size: int) -> int:
    if columns % size:
        raise InputError(
            f"{name} has rows of {columns}, which groups of {size} do not divide. Write it dense."
        )
    return columns // size


def _gptq(name: str, dense: Tensor, settings: Settings) -> dict[str, Tensor]:
    rows, columns = dense.shape
    groups = _group_count(name, columns, settings["group_size"])
    return {
        f"{name}.qweight": Tensor((columns // 8, rows), "I32", _INT4),
        f"{name}.qzeros": Tensor((groups, rows // 8), "I32", _GPTQ_ZEROS),
        f"{name}.scales": _scales(dense, (groups, rows), "F16", _INT4_SPREAD),
        f"{name}.g_idx": Tensor((columns,), "I32", _Groups(settings["group_size"])),
    }


def _awq(name: str, dense: Tensor, settings: Settings) -> dict[str, Tensor]:
    rows, columns = dense.shape
    groups = _group_count(name, columns, settings["group_size"])
    return {
        f"{name}.qweight": Tensor((columns, rows // 8), "I32", _INT4),
        f"{name}.qzeros": Tensor((groups, rows // 8), "I32", _AWQ_ZEROS),
        f"{name}.scales": _scales(dense, (groups, rows), "F16", _INT4_SPREAD),
    }


def _fp8(name: str, dense: Tensor, settings: Settings) -> dict[str, Tensor]:
    grid = tuple(
        -(-side // block) for side, block in zip(dense.shape, settings["weight_block_size"], strict=True)
    )
    return {
        f"{name}.weight": Tensor(dense.shape, "F8_E4M3", _FP8),
        f"{name}.weight_scale_inv": _scales(dense, grid, "BF16", _FP8_SPREAD),
    }


def _nvfp4(name: str, dense: Tensor, settings: Settings) -> dict[str, Tensor]:
    rows, columns = dense.shape
    positive = _Bytes("float8_e4m3fn", lambda random: random() & _each(0x07) | _each(0x38))  # 1 to 1.875
    return {
        f"{name}.weight": Tensor((rows, columns // 2), "U8", _FP4),
        f"{name}.weight_scale": Tensor((rows, _group_count(name, columns, 16)), "F8_E4M3", positive),
        f"{name}.weight_scale_2": _scales(dense, (), "F32", 1.5 * _FP4_SPREAD),
        f"{name}.input_scale": Tensor((), "F32", Normal(1.0, 0.0)),
    }


def _mxfp4(name: str, dense: Tensor, settings: Settings) -> dict[str, Tensor]:
    assert isinstance(dense.values, Normal)
    experts, columns, rows = dense.shape
    blocks = (experts, rows, _group_count(name, columns, 32))
    least = _each(126 + round(np.log2(dense.values.deviation / _FP4_SPREAD)))
    exponents = _Bytes("uint8", lambda random: (random() & _each(1)) + least)
    return {
        f"{name}_blocks": Tensor((*blocks, 16), "U8", _FP4),
        f"{name}_scales": Tensor(blocks, "U8", exponents),
    }


_LAYOUTS = {"gptq": _gptq, "awq": _awq, "fp8": _fp8, "NVFP4": _nvfp4, "mxfp4": _mxfp4}
