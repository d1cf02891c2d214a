"""Stream a seeded checkpoint for a config to disk, in bounded memory at any size."""

import io
import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from stages.lib.models.checkpoints.files import CONFIG
from stages.lib.models.checkpoints.stored import DTYPES
from stages.lib.models.config import instantiate, parse_config
from stages.lib.models.families import family_of
from stages.lib.models.miniatures.published import Tensor, published_tensors

_BLOCK_ELEMENTS = 1 << 20
_SHARD_BYTES = 5 << 30


def checkpoint_bytes(tensors: Mapping[str, Tensor], *, sparse_experts: bool = False) -> int:
    """Return the disk space that the tensors take."""
    return sum(tensor.nbytes for name, tensor in tensors.items() if not (sparse_experts and _is_expert(name)))


def write_checkpoint(
    config: Mapping[str, Any],
    folder: Path,
    seed: int = 0,
    *,
    shard_bytes: int = _SHARD_BYTES,
    sparse_experts: bool = False,
) -> None:
    """Write config.json and safetensors files, unquantised, in the family's published layout.

    With `sparse_experts`, the routed experts are zeros that take no disk space.
    """
    dense = {key: value for key, value in config.items() if key != "quantization_config"}
    write_tensors(dense, dense_tensors(config), folder, seed, shard_bytes, sparse_experts)


def write_tensors(
    config: Mapping[str, Any],
    tensors: dict[str, Tensor],
    folder: Path,
    seed: int = 0,
    shard_bytes: int = _SHARD_BYTES,
    sparse_experts: bool = False,
) -> None:
    """Write config.json as it is given, and safetensors files that hold the tensors."""
    shards = _shards(tensors, shard_bytes)
    pattern = family_of(config["model_type"]).layout.shard_name if len(shards) > 1 else "model.safetensors"
    files = {pattern.format(index=index, count=len(shards)): shard for index, shard in enumerate(shards, 1)}
    folder.mkdir(parents=True, exist_ok=True)
    for file, shard in files.items():
        with (folder / file).open("wb") as out:
            _write_shard(out, shard, seed, sparse_experts)
    _write_json(folder / CONFIG, config)
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
            "weight_map": {name: file for file, shard in files.items() for name in shard},
        }
        _write_json(folder / "model.safetensors.index.json", index)


def dense_tensors(config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the tensors of an unquantised checkpoint with this config."""
    return published_tensors(instantiate(parse_config(config)), family_of(config["model_type"]).layout)


def _is_expert(name: str) -> bool:
    """GPTQ's groups and zero points are not counted, since as zeros they would contradict its config."""
    return ".experts." in name and not name.endswith((".g_idx", ".qzeros"))


def _shards(tensors: dict[str, Tensor], limit: int) -> list[dict[str, Tensor]]:
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in sorted(tensors.items()):
        if size and size + tensor.nbytes > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards


def _write_shard(out: BinaryIO, shard: dict[str, Tensor], seed: int, sparse_experts: bool) -> None:
    # The widest dtypes go first, which keeps every tensor aligned.
    ordered = sorted(shard.items(), key=lambda item: -DTYPES[item[1].dtype].itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in ordered:
        span = [offset, offset + tensor.nbytes]
        header[name], offset = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}, span[1]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    out.write(len(text).to_bytes(8, "little") + text)
    for name, tensor in ordered:
        if sparse_experts and _is_expert(name):
            out.seek(tensor.nbytes, io.SEEK_CUR)
        else:
            _write_values(out, tensor, np.random.default_rng([seed, zlib.crc32(name.encode())]))
    out.truncate()


def _write_values(out: BinaryIO, tensor: Tensor, generator: np.random.Generator) -> None:
    if isinstance(tensor.values, np.ndarray):
        out.write(tensor.values.tobytes())
        return
    for remaining in range(math.prod(tensor.shape), 0, -_BLOCK_ELEMENTS):
        values = tensor.values.draw(generator, min(remaining, _BLOCK_ELEMENTS))
        out.write(values.astype(DTYPES[tensor.dtype], copy=False).view(np.uint8).data)


def _write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_bytes(f"{json.dumps(document, indent=2, sort_keys=True)}\n".encode())
