"""Writes a seeded checkpoint at a real model's size, in its published layout, from its config.json alone.

python -m benchmarks.checkpoints CONFIG FOLDER [--layers N] [--quantise FORMAT] [--sparse-experts] [--seed N]
"""

import argparse
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.packed import PRESETS, packed_tensors
from stages.errors import BuildError, InputError
from stages.lib.models.checkpoints.documents import read_document
from stages.lib.models.checkpoints.files import CONFIG
from stages.lib.models.miniatures import write_tokenizer
from stages.lib.models.miniatures.writer import checkpoint_bytes, dense_tensors, write_tensors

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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("config", type=Path, help="a config.json, or the folder that holds it")
    parser.add_argument("folder", type=Path, help="where to write; it must not exist")
    parser.add_argument("--layers", type=int, help="text layers, fewer or more than the config has")
    parser.add_argument("--quantise", choices=[*PRESETS, "none"], help="by default, as the config says")
    parser.add_argument("--sparse-experts", action="store_true", help="experts are zeros that take no disk")
    parser.add_argument("--seed", type=int, default=0)
    try:
        print(write_seeded(**vars(parser.parse_args())))
    except BuildError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
