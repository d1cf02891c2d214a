"""Sorts the tensors of a PEFT adapter by what peft does with them, which their names tell."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints.pieces import Piece
from stages.lib.models.checkpoints.stored import Stored
from stages.load.adapter_config import LoraConfig

_PREFIX = "base_model.model."
_LORA = re.compile(
    r"(?P<module>.+?)(?P<wrappers>(\.base_layer)*)\.lora_"
    r"(?P<role>[AB](?=\.weight$)|B\.bias|embedding_[AB]|magnitude_vector)(\.weight)?"
)
_TOKENS = ".token_adapter.trainable_tokens_delta"
_WRAPPED = re.compile(r"(\.(base_layer|original_module|token_adapter))+(?=\.)")
_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")


@dataclass
class LoraModule:
    """The tensors that peft keeps for one module, or for one parameter of it."""

    name: str
    depth: int
    """peft wraps a module once for each targeted parameter. The outermost wrapper has depth 0."""
    tensors: dict[str, Stored] = field(default_factory=dict)
    """These are named by what follows `lora_`: `A`, `B`, `embedding_A` and so on."""


@dataclass
class AdapterTensors:
    lora: list[LoraModule] = field(default_factory=list)
    tokens: dict[str, Stored] = field(default_factory=dict)
    """The trained rows of each embedding or output matrix, by its module."""
    wrapped: dict[str, Piece] = field(default_factory=dict)
    """The base's own parameters inside peft's wrappers, such as a resized embedding or a trained bias."""
    unwrapped: dict[str, Piece] = field(default_factory=dict)
    """The same, outside any wrapper."""
    copies: dict[str, Piece] = field(default_factory=dict)
    """The parameters of `modules_to_save`. Unlike the others, they are tied to nothing."""


def sort_tensors(stored: Mapping[str, Piece], config: LoraConfig) -> AdapterTensors:
    if not stored:
        raise InputError("The adapter's weight file holds no tensors. Save it again.")
    found, modules = AdapterTensors(), dict[tuple[str, int], LoraModule]()
    for key in sorted(stored):
        name, piece = key.removeprefix(_PREFIX), stored[key]
        if lora := _LORA.fullmatch(name):
            position = lora["module"], lora["wrappers"].count(".")
            modules.setdefault(position, LoraModule(*position)).tensors[lora["role"]] = _plain(key, piece)
        elif name.endswith(_TOKENS):
            found.tokens[name.removesuffix(_TOKENS)] = _plain(key, piece)
        elif _WRAPPED.search(name):
            found.wrapped[_WRAPPED.sub("", name)] = _floats(key, piece)
        elif _COPY.search(name) or config.saves_module_of(name):
            found.copies[_COPY.sub("", name)] = _floats(key, piece)
        else:
            found.unwrapped[name] = _floats(key, piece)
    found.lora = list(modules.values())
    return found


def _plain(key: str, piece: Piece) -> Stored:
    if not isinstance(piece, Stored):
        raise UnsupportedError(f"The adapter stores {key:.200} as a view. Save it as safetensors.")
    _floats(key, piece)
    return piece


def _floats(key: str, piece: Piece) -> Piece:
    """Refuse a matrix of quantised values, whose scales an adapter has no way to state."""
    if (
        isinstance(piece, Stored)
        and len(piece.shape) > 1
        and piece.dtype not in ("F64", "F32", "F16", "BF16")
    ):
        raise UnsupportedError(
            f"The adapter stores {key:.200} as {piece.dtype}. Save it in BF16, FP16 or FP32."
        )
    return piece
