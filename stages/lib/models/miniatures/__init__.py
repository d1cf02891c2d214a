"""Seeded checkpoints of real architectures, in their published layout: tiny, or at any config's size."""

import json
from pathlib import Path

from stages.errors import InputError
from stages.lib.models.checkpoints.files import GENERATION_CONFIG, MiniatureMarker
from stages.lib.models.miniatures.shrink import miniature_config
from stages.lib.models.miniatures.tokenizer import STOP_TOKEN_IDS, write_tokenizer
from stages.lib.models.miniatures.writer import write_checkpoint

__all__ = ["write_checkpoint", "write_miniature", "write_tokenizer"]

_SHARD_BYTES = 2 << 20


def write_miniature(model_type: str, folder: Path, seed: int = 0, real_preset: str | None = None) -> None:
    """Write a tiny checkpoint with a working tokenizer. The same arguments give the same bytes."""
    if seed < 0:
        raise InputError(f"model.seed={seed} is negative. Give 0 or more.")
    config = miniature_config(model_type)
    write_checkpoint(config, folder, seed, shard_bytes=_SHARD_BYTES)
    write_tokenizer(folder, config)
    (folder / GENERATION_CONFIG).write_text(json.dumps({"eos_token_id": STOP_TOKEN_IDS}))
    MiniatureMarker(seed, real_preset).write(folder)
