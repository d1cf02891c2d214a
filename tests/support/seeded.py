"""Writes a seeded checkpoint at a real model's size, in its published layout, from its config.json alone."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stages.errors import InputError
from stages.lib.models.checkpoints.documents import read_document
from stages.lib.models.checkpoints.files import CONFIG
from stages.lib.models.miniatures import write_tokenizer
from stages.lib.models.miniatures.writer import checkpoint_bytes, dense_tensors, write_tensors
from tests.support.packed import PRESETS, packed_tensors

_SPARE_BYTES = 1 << 30


def write_seeded(
    config: Path,
    folder: Path,
    *,
    layers: int | None = None,
    quantise: str | None = None,
    sparse_experts: bool = False,
    seed: int = 0,
) -> Path:
    """Write weights and a small tokenizer into a new folder. `config` is a config.json or its folder.

    The weights are quantised as the config says, unless `quantise` names another format, or `none`.
    """
    fields = read_document(config / CONFIG if config.is_dir() else config)
    if layers is not None:
        _set_layers(fields, layers)
    if folder.exists():
        raise InputError(f"{folder} exists. Give a new folder.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    own = fields.pop("quantization_config", None)
    tensors = dense_tensors(fields)
    if settings := PRESETS.get(quantise) if quantise else own:
        tensors, fields["quantization_config"] = packed_tensors(tensors, settings), settings
    needed = checkpoint_bytes(tensors, sparse_experts=sparse_experts) + _SPARE_BYTES
    if needed > (free := shutil.disk_usage(folder.parent).free):
        raise InputError(
            f"The checkpoint needs {needed / 1e9:.1f} GB, but {folder.parent} has {free / 1e9:.1f} GB free. "
            "Free some, or use --layers or --sparse-experts."
        )
    try:
        write_tensors(fields, tensors, folder, seed, sparse_experts=sparse_experts)
        write_tokenizer(folder, fields)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


def _set_layers(fields: dict[str, Any], layers: int) -> None:
    text = fields.get("text_config", fields)
    text["num_hidden_layers"] = layers
    if kinds := text.get("layer_types"):
        text["layer_types"] = list(islice(cycle(kinds), layers))
    del fields.get("vision_config", {}).get("deepstack_visual_indexes", [])[layers:]


@contextmanager
def seeded(
    config: Path, *, layers: int | None = None, sparse_experts: bool = False, seed: int = 0
) -> Iterator[Path]:
    """Write a seeded checkpoint into a temporary folder, which is deleted afterwards."""
    with TemporaryDirectory(prefix="seeded-") as scratch:
        folder = Path(scratch, "checkpoint")
        yield write_seeded(config, folder, layers=layers, sparse_experts=sparse_experts, seed=seed)
