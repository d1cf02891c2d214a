"""FP8 with scales is read as the weights that it stands for. Other quantised formats are refused."""

import math
from collections.abc import Mapping
from typing import Any

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints.pieces import Piece, Scaled, Stored

_DEFAULT_BLOCK = (128, 128)
_SCALE_SUFFIX = "_scale_inv"
_PACKED_SUFFIXES = {
    ".qweight": "GPTQ or AWQ",
    ".weight_packed": "compressed-tensors",
    ".absmax": "bitsandbytes",
}


def fp8_block(config: Mapping[str, Any], modelopt: Mapping[str, Any]) -> tuple[int, int]:
    """Return the size of the blocks that share a scale, if the checkpoint turns out to have any."""
    text = config.get("text_config")
    settings = config.get("quantization_config") or config.get("quantization")
    settings = settings or (isinstance(text, dict) and text.get("quantization_config"))
    if modelopt:
        inner = modelopt.get("quantization")
        settings = {**(inner if isinstance(inner, dict) else {}), "quant_method": "modelopt"}
    if not settings:
        return _DEFAULT_BLOCK
    if not isinstance(settings, dict):
        raise _refusal(str(settings))
    if (method := settings.get("quant_method", "an unnamed method")) != "fp8":
        raise _refusal(f"{method} ({settings['quant_algo']})" if "quant_algo" in settings else str(method))
    match settings.get("weight_block_size") or _DEFAULT_BLOCK:
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise InputError("quantization_config.weight_block_size must be two positive integers. Correct it.")


def apply_scales(tensors: Mapping[str, Piece], block: tuple[int, int]) -> dict[str, Piece]:
    """Return the tensors, with each FP8 weight and its scales made into one piece."""
    joined = dict(tensors)
    for name, piece in tensors.items():
        if method := _PACKED_SUFFIXES.get(name[name.rfind(".") :]):
            raise _refusal(f"{method} (it has {name})")
        if name.endswith(_SCALE_SUFFIX) or not isinstance(piece, Stored):
            continue
        if piece.dtype.startswith("F8"):
            if (scales := joined.pop(name + _SCALE_SUFFIX, None)) is None:
                raise _refusal(f"FP8 without block scales ({name} has no {name}{_SCALE_SUFFIX})")
            joined[name] = _scaled(name, piece, scales, block)
        elif name + _SCALE_SUFFIX in tensors or f"{name}_scale" in tensors:
            raise _refusal(f"scales on {piece.dtype} values ({name})")
        elif piece.dtype.startswith(("I", "U")) and name.endswith((".weight", "_blocks")):
            raise _refusal(f"{piece.dtype} weights ({name})")
    return joined


def _scaled(name: str, values: Piece, scales: Piece, block: tuple[int, int]) -> Scaled:
    if len(values.shape) in (2, 3):
        *experts, rows, columns = values.shape
        if scales.shape == (*experts, math.ceil(rows / block[0]), math.ceil(columns / block[1])):
            return Scaled(values, scales, block)
        if scales.shape in ((*experts,), (*experts, 1), (*experts, 1, 1)):
            return Scaled(values, scales, (rows, columns))
    raise InputError(
        f"{name} has the shape {list(values.shape)} and scales of {list(scales.shape)}, which do not fit "
        f"blocks of {list(block)}. Check quantization_config.weight_block_size."
    )


def _refusal(method: str) -> UnsupportedError:
    return UnsupportedError(
        f"The checkpoint is quantised with {method}, which is not supported. Use the model's BF16, FP16, "
        "FP32 or block-FP8 release, and choose a `precision` here."
    )
