"""A checkpoint's tokenizer, chat template and image settings, and the tokens that end a reply."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stages.lib.models.checkpoints.documents import MAX_TABLE_BYTES, read_document, read_text
from stages.lib.models.checkpoints.files import CONFIG, GENERATION_CONFIG, TOKENIZER_FILES
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.config import sections
from stages.progress import Progress

_IMAGE_SETTINGS = "preprocessor_config.json"
_TEMPLATE = "chat_template.jinja"


def optional_document(checkpoint: Checkpoint, name: str, progress: Progress) -> dict[str, Any]:
    """Return the JSON object in one of the checkpoint's files, or an empty one if it has no such file."""
    return read_document(checkpoint.path(name, progress), MAX_TABLE_BYTES) if name in checkpoint.files else {}


def image_settings(checkpoint: Checkpoint, progress: Progress) -> dict[str, Any]:
    """Return the image processor's settings, which only transformers 5 nests in the processor's config."""
    nested = optional_document(checkpoint, "processor_config.json", progress).get("image_processor")
    return nested if isinstance(nested, dict) else optional_document(checkpoint, _IMAGE_SETTINGS, progress)


def write_tokenizer(folder: Path, checkpoint: Checkpoint, progress: Progress) -> None:
    """Copy the files, with text as plain UTF-8 and each setting under one name."""
    folder.mkdir()
    for name in TOKENIZER_FILES:
        if name in checkpoint.files:
            path = checkpoint.path(name, progress)
            (folder / name).write_bytes(
                path.read_bytes() if path.suffix == ".model" else read_text(path).encode()
            )
    if settings := image_settings(checkpoint, progress):
        (folder / _IMAGE_SETTINGS).write_bytes(json.dumps(settings, indent=1, sort_keys=True).encode())
    template = optional_document(checkpoint, "chat_template.json", progress).get("chat_template")
    if isinstance(template, str) and _TEMPLATE not in checkpoint.files:
        (folder / _TEMPLATE).write_bytes(template.encode())


def stop_token_ids(checkpoint: Checkpoint, default: Any, progress: Progress) -> tuple[int, ...]:
    """Return every file's stop tokens, since a chat model's config often names only the end of a document."""
    documents = (optional_document(checkpoint, name, progress) for name in (CONFIG, GENERATION_CONFIG))
    named = [section.get("eos_token_id") for document in documents for section in sections(document)]
    ids = {*_integers(named), *_tokenizer_stop(checkpoint, progress)}
    return tuple(sorted(ids or _integers([default])))


def _integers(values: list[Any]) -> Iterator[int]:
    for value in values:
        if isinstance(value, list):
            yield from _integers(value)
        elif type(value) is int and value >= 0:
            yield value


def _tokenizer_stop(checkpoint: Checkpoint, progress: Progress) -> Iterator[int]:
    settings = optional_document(checkpoint, "tokenizer_config.json", progress)
    token = settings.get("eos_token")
    text = token.get("content") if isinstance(token, dict) else token
    if not text:
        return
    for index, entry in _added_tokens(settings, checkpoint, progress):
        if isinstance(entry, dict) and entry.get("content") == text and str(index).isdecimal():
            yield int(index)


def _added_tokens(
    settings: dict[str, Any], checkpoint: Checkpoint, progress: Progress
) -> list[tuple[Any, Any]]:
    """Return the added tokens with their ids. transformers 5 lists them only in the large tokenizer.json."""
    if isinstance(decoder := settings.get("added_tokens_decoder"), dict):
        return list(decoder.items())
    added = optional_document(checkpoint, "tokenizer.json", progress).get("added_tokens")
    entries = added if isinstance(added, list) else []
    return [(entry.get("id"), entry) for entry in entries if isinstance(entry, dict)]
