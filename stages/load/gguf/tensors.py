"""Gives a GGUF file's tensors transformers' names, and undoes what llama.cpp's converter did to them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from stages.lib.models.checkpoints.pieces import (
    Joined,
    Mapped,
    PermutedColumns,
    PermutedRows,
    Piece,
    Rows,
)
from stages.lib.models.checkpoints.stored import DTYPES, Stored
from stages.lib.models.draft_head import HEAD
from stages.load.gguf.config import ROPE_FACTORS
from stages.load.gguf.header import Header, Tensor
from stages.load.layouts import stack_experts

_OUTSIDE_LAYERS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_PROJECTIONS = ("gate", "up", "down")
_MODULES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _PROJECTIONS},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _PROJECTIONS},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_IN_LAYER = {
    **{f"{own}.{kind}": f"{name}.{kind}" for own, name in _MODULES.items() for kind in ("weight", "bias")},
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
}
_AROUND_DRAFT_LAYER = {
    "nextn.eh_proj.weight": f"{HEAD}.fc.weight",
    "nextn.enorm.weight": f"{HEAD}.pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": f"{HEAD}.pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": f"{HEAD}.norm.weight",
}


def original_tensors(header: Header, config: dict[str, Any]) -> dict[str, Piece]:
    """Return the tensors as the checkpoint that the file was converted from has them."""
    restorer = _Restorer(header, config)
    return {name: piece for stored in header.tensors for name, piece in restorer.restore(stored)}


class _Restorer:
    def __init__(self, header: Header, config: dict[str, Any]) -> None:
        self._header, self._config = header, config
        self._is_hybrid = "linear_num_key_heads" in config

    def restore(self, stored: str) -> Iterator[tuple[str, Piece]]:
        """Yield the name and the piece of each of transformers' tensors that a stored one gives."""
        tensor, layers = self._header.tensors[stored], self._config["num_hidden_layers"]
        if stored in _OUTSIDE_LAYERS:
            yield _OUTSIDE_LAYERS[stored], self._unconverted(stored, tensor)
        elif place := re.fullmatch(r"blk\.(\d{1,5})\.(.+)", stored, re.ASCII):
            layer = int(place[1])
            if layer >= layers + self._config.get("mtp_num_hidden_layers", 0):
                raise self._header.damaged(f"it has {layers} layers, but also the tensor {stored!r:.100}")
            prefix = f"model.layers.{layer}." if layer < layers else f"{HEAD}.layers.{layer - layers}."
            for own, piece in self._regrouped(layer, place[2], tensor):
                if own not in _IN_LAYER | _AROUND_DRAFT_LAYER:
                    raise self._header.unsupported(f"the tensor {stored!r:.100}")
                yield _AROUND_DRAFT_LAYER.get(own) or prefix + _IN_LAYER[own], self._unconverted(own, piece)
        elif stored != ROPE_FACTORS:
            raise self._header.unsupported(f"the tensor {stored!r:.100}")

    def _regrouped(self, layer: int, name: str, tensor: Tensor) -> Iterator[tuple[str, Piece]]:
        """Split a tensor that holds several of transformers', and join those that transformers has as one."""
        config, (module, _, kind) = self._config, name.partition(".")
        if name in ("ffn_gate_exps.weight", "ffn_up_exps.weight"):
            pair = [self._experts(f"blk.{layer}.ffn_{part}_exps.weight") for part in ("gate", "up")]
            if module == "ffn_gate_exps":
                yield "ffn_gate_up_exps.weight", stack_experts(f"layer {layer}", pair)
            return
        rows = {}
        if module == "attn_qkv" and f"blk.{layer}.ssm_a" not in self._header.tensors:
            queries = config["num_attention_heads"] * (2 if self._is_hybrid else 1)  # Qwen3.5's have gates.
            heads = {"attn_q": queries} | dict.fromkeys(("attn_k", "attn_v"), config["num_key_value_heads"])
            rows = {part: count * config["head_dim"] for part, count in heads.items()}
        elif module == "attn_qkv_gate" and self._is_hybrid:
            rows = {"attn_qkv": 2 * self._width("key") + self._width("value")}
            rows["attn_gate"] = self._width("value")
        elif module == "ssm_beta_alpha" and self._is_hybrid:
            rows = dict.fromkeys(("ssm_beta", "ssm_alpha"), config["linear_num_value_heads"])
        if rows:
            parts = self._split(name, tensor, *rows.values())
            yield from zip((f"{part}.{kind}" for part in rows), parts, strict=True)
        elif module == "ffn_gate_inp_shexp" and len(tensor.dims) == 1:  # Axes of length 1 are dropped.
            yield name, replace(tensor, dims=(1, *tensor.dims))
        elif module == "ssm_conv1d" and len(tensor.dims) == 2:
            yield name, replace(tensor, dims=(tensor.dims[0], 1, tensor.dims[1]))
        else:
            yield name, tensor

    def _unconverted(self, name: str, piece: Piece) -> Piece:
        config, module = self._config, name.removesuffix(".weight").removesuffix(".bias")
        if config["model_type"] == "llama" and module in ("attn_q", "attn_k"):
            # llama.cpp rotates neighbouring rows of a head together, and transformers rows half a head apart.
            heads = config["num_attention_heads" if module == "attn_q" else "num_key_value_heads"]
            self._expect(name, piece, 0, heads * (config["head_dim"] // 2 * 2))
            return PermutedRows(piece, _transposition(config["head_dim"] // 2, 2), 1)
        if not self._is_hybrid:
            return piece
        if module.endswith("norm") and module != "ssm_norm":
            return Mapped(piece, "less_one")  # Qwen3.5 scales by 1 + w, and the file holds that sum.
        piece = self._grouped_by_key_head(module, piece)
        return Mapped(piece, "log_of_negative") if module == "ssm_a" else piece

    def _grouped_by_key_head(self, module: str, piece: Piece) -> Piece:
        """Put a delta net's value heads in order. The file has every key head's first, then their second."""
        heads, run = self._config["linear_num_value_heads"], self._config["linear_value_head_dim"]

        def order(part: Piece, axis: int, length: int) -> tuple[int, ...]:
            self._expect(module, part, axis, length)
            key_heads = self._config["linear_num_key_heads"]
            return _transposition(heads // key_heads, key_heads)

        if module in ("attn_qkv", "ssm_conv1d"):
            others, values = self._split(module, piece, 2 * self._width("key"), heads * run)
            return Joined((others, PermutedRows(values, order(values, 0, heads * run), run)))
        if module == "attn_gate":
            return PermutedRows(piece, order(piece, 0, heads * run), run)
        if module in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
            return PermutedRows(piece, order(piece, 0, heads), 1)
        if module == "ssm_out":
            return PermutedColumns(piece, order(piece, -1, heads * run), run)
        return piece

    def _width(self, side: str) -> int:
        """Return the width of all of a delta net's key heads, or of all its value heads."""
        return int(self._config[f"linear_num_{side}_heads"] * self._config[f"linear_{side}_head_dim"])

    def _experts(self, name: str) -> list[Piece]:
        """Return each expert's matrix."""
        tensor, count = self._header.tensors.get(name), self._config.get("num_experts")
        if tensor is None or tensor.dims[:-2] != (count,):
            raise self._header.damaged(f"it lacks a tensor {name} of {count or 'no'} experts")
        _, rows, columns = tensor.dims
        row_bytes = (
            columns * DTYPES[tensor.dtype].itemsize if isinstance(tensor, Stored) else tensor.row_bytes
        )
        offsets = (tensor.offset + expert * rows * row_bytes for expert in range(tensor.dims[0]))
        return [replace(tensor, offset=offset, dims=(rows, columns)) for offset in offsets]

    def _split(self, name: str, piece: Piece, *rows: int) -> list[Piece]:
        self._expect(name, piece, 0, sum(rows))
        return [Rows(piece, stop - count, stop) for count, stop in zip(rows, accumulate(rows), strict=True)]

    def _expect(self, name: str, piece: Piece, axis: int, length: int) -> None:
        if piece.shape[axis] != length:
            raise self._header.damaged(
                f"a layer's {name} has the shape {list(piece.shape)}, where its metadata implies {length}"
            )


def _transposition(rows: int, columns: int) -> tuple[int, ...]:
    """Return the places of a matrix's elements, column by column."""
    return tuple(np.arange(rows * columns).reshape(rows, columns).T.ravel().tolist())
