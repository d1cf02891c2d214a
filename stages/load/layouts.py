"""Layouts of experts and delta-net projections that exist beside those that transformers converts."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from stages.errors import InputError
from stages.lib.models.checkpoints.pieces import Joined, Piece, Rows, Stacked, Transposed
from stages.lib.quantize.blocks import Shape

_FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# These give the fields that each spelling of a delta-net input projection holds.
_BY_HEAD = {"in_proj_qkvz": "qkvz", "in_proj_ba": "ba"}
_SPLIT = {f"in_proj_{fields}": fields for fields in ("qkv", "q", "k", "v", "z", "b", "a")}


def joined(target: str, parts: Sequence[Piece]) -> Piece:
    """Join the parts of the parameter `target` along their first axis."""
    if not all(part.shape and part.shape[1:] == parts[0].shape[1:] for part in parts):
        raise InputError(f"The tensors that make up {target} differ in shape. Download the checkpoint again.")
    return parts[0] if len(parts) == 1 else Joined(tuple(parts))


def stack_experts(target: str, projections: Sequence[Sequence[Piece]]) -> Piece:
    """Make one tensor of each projection's matrices, which are given in the order of their experts."""
    if len({(len(matrices), matrix.shape) for matrices in projections for matrix in matrices}) > 1:
        raise InputError(
            f"The experts of {target} differ in shape, or some are absent. Download the checkpoint again."
        )
    return Stacked(tuple(joined(target, expert) for expert in zip(*projections, strict=True)))


def orient_experts(pieces: Mapping[str, Piece], shapes: Mapping[str, Shape]) -> dict[str, Piece]:
    """Swap the last axes of fused experts that are stored the other way round.

    A square tensor cannot show its orientation, but gate-and-up and down are never both square.
    """
    oriented = dict(pieces)
    for name in pieces:
        owner, _, leaf = name.rpartition(".")
        pair = [f"{owner}.{fused}" for fused in _FUSED_EXPERTS]
        if leaf in _FUSED_EXPERTS and all(key in pieces and len(pieces[key].shape) == 3 for key in pair):
            swapped = all(Transposed(pieces[key]).shape == shapes[key] for key in pair)
            if swapped and any(pieces[key].shape != shapes[key] for key in pair):
                oriented[name] = Transposed(pieces[name])
    return oriented


def from_other_layout(
    name: str, shape: Shape, config: Any, spare: Mapping[str, Piece], used: set[str]
) -> Piece | None:
    """Assemble a parameter from `spare` tensors in another layout, and add those that it takes to `used`."""
    owner, _, leaf = name.removesuffix(".weight").rpartition(".")
    if leaf in _FUSED_EXPERTS and len(shape) == 3:
        keys = [[f"{owner}.{e}.{part}.weight" for e in range(shape[0])] for part in _FUSED_EXPERTS[leaf]]
        if all(key in spare for projection in keys for key in projection):
            used.update(*keys)
            return stack_experts(name, [[spare[key] for key in projection] for projection in keys])
    if leaf in _BY_HEAD | _SPLIT and hasattr(config, "linear_num_key_heads"):
        return _delta_projection(owner, leaf, config, spare, used)
    return None


def _delta_projection(
    owner: str, wanted: str, config: Any, spare: Mapping[str, Piece], used: set[str]
) -> Piece | None:
    sources: dict[tuple[str, int], tuple[str, Piece]] = {}
    for spelling in _BY_HEAD | _SPLIT:
        if (key := f"{owner}.{spelling}.weight") in spare:
            blocks = _row_counts(spelling, config)
            stops = list(accumulate(blocks.values()))
            if spare[key].shape[:1] != (stops[-1],):
                raise InputError(f"{key} should have {stops[-1]} rows for this config. Check config.json.")
            for block, start, stop in zip(blocks, [0, *stops], stops, strict=False):
                sources[block] = (key, Rows(spare[key], start, stop))
    blocks = _row_counts(wanted, config)
    if not blocks.keys() <= sources.keys():
        return None
    used.update(sources[block][0] for block in blocks)
    return joined(f"{owner}.{wanted}", [sources[block][1] for block in blocks])


def _row_counts(spelling: str, config: Any) -> dict[tuple[str, int], int]:
    """Return the rows that each field has for each key head, in the order in which they are stored."""
    heads = range(config.linear_num_key_heads)
    ratio = config.linear_num_value_heads // len(heads)
    key, value = config.linear_key_head_dim, ratio * config.linear_value_head_dim
    rows = {"q": key, "k": key, "v": value, "z": value, "b": ratio, "a": ratio}
    if spelling in _BY_HEAD:
        return {(field, head): rows[field] for head in heads for field in _BY_HEAD[spelling]}
    return {(field, head): rows[field] for field in _SPLIT[spelling] for head in heads}
