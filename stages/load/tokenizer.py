"""Stores a checkpoint's tokenizer as transformers reads it, with its image and generation settings."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from stages.errors import InputError
from stages.lib.models.checkpoints.documents import MAX_TABLE_BYTES, read_document, read_text
from stages.lib.models.checkpoints.files import CONFIG, GENERATION_CONFIG, is_tokenizer_file
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.config import parse_config, sections
from stages.lib.models.text_facts import VOCABULARY_FILE, TextFacts
from stages.lib.models.tokenizer import class_as_written, open_tokenizer, text_facts
from stages.progress import Progress

_IMAGE_SETTINGS = "preprocessor_config.json"


def optional_document(checkpoint: Checkpoint, name: str, progress: Progress) -> dict[str, Any]:
    """Return the JSON object in one of the checkpoint's files, or an empty one if it has no such file."""
    return read_document(checkpoint.path(name, progress), MAX_TABLE_BYTES) if name in checkpoint.files else {}


def image_settings(checkpoint: Checkpoint, progress: Progress) -> dict[str, Any]:
    """Return the image processor's settings, which only transformers 5 nests in the processor's config."""
    nested = optional_document(checkpoint, "processor_config.json", progress).get("image_processor")
    return nested if isinstance(nested, dict) else optional_document(checkpoint, _IMAGE_SETTINGS, progress)


def write_tokenizer(
    folder: Path,
    checkpoint: Checkpoint,
    published: dict[str, Any],
    progress: Progress,
    template: str | None = None,
) -> TextFacts:
    """Copy the tokenizer's files with their text as plain UTF-8, and add what transformers makes of them.

    A tokenizer that does not load stops no build, since token ids need none. The result names the problem.
    `template` replaces all of the checkpoint's chat templates.
    """
    folder.mkdir()
    if template is not None:  # transformers prefers this file to a template among the settings.
        (folder / "chat_template.jinja").write_bytes(template.encode())
    for name in filter(is_tokenizer_file, checkpoint.files):
        if template is not None and "chat_template" in name:
            continue
        path = checkpoint.path(name, progress)
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(
            path.read_bytes() if name.endswith(".model") else read_text(path).encode()
        )
    if settings := image_settings(checkpoint, progress):
        _write_json(folder / _IMAGE_SETTINGS, settings)
    _write_json(folder / CONFIG, published)  # transformers looks for it there, but it is not kept.
    try:
        facts = _resolve(folder, parse_config(published))
    except InputError as error:
        facts = TextFacts(problem=str(error))
    if template is not None:
        facts = replace(facts, templates={"default": template}, image_templates={})
    (folder / CONFIG).unlink()
    facts.write(folder)
    return facts


def _resolve(folder: Path, config: PreTrainedConfig) -> TextFacts:
    tokenizer = open_tokenizer(folder, config, class_as_written(folder, config))
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
        (folder / VOCABULARY_FILE).write_bytes(quick_to_load(backend.to_str()).encode())
    return text_facts(tokenizer, folder)


def quick_to_load(tokenizer: str) -> str:
    """Write a BPE model's merges as texts and not as pairs, which `tokenizers` reads in 2/3 of the time.

    That form parts a merge at its space, and takes a line that starts with "#version" for a header.
    """
    document = json.loads(tokenizer)
    merges = [" ".join(pair) for pair in document["model"].get("merges", ())]
    if not merges or any(merge.count(" ") > 1 or merge.startswith("#version") for merge in merges):
        return tokenizer
    document["model"]["merges"] = merges
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))


def write_generation_config(
    out: Path, checkpoint: Checkpoint, published: dict[str, Any], progress: Progress
) -> None:
    """Store the generation settings. Where they have no file, transformers takes them from config.json."""
    if GENERATION_CONFIG in checkpoint.files:
        settings = optional_document(checkpoint, GENERATION_CONFIG, progress)
    else:
        known = GenerationConfig._get_default_generation_params()
        settings = {name: published[name] for name in known.keys() & published.keys() - {"use_cache"}}
    _write_json(out / GENERATION_CONFIG, settings)


def stop_token_ids(
    checkpoint: Checkpoint, config: PreTrainedConfig, text: TextFacts, progress: Progress
) -> tuple[int, ...]:
    """Return the stop tokens of the tokenizer and both configs, since each may name only one of them."""
    documents = (optional_document(checkpoint, name, progress) for name in (CONFIG, GENERATION_CONFIG))
    named = [section.get("eos_token_id") for document in documents for section in sections(document)]
    default = getattr(config.get_text_config(), "eos_token_id", None)
    return tuple(sorted({*_integers([*named, text.eos_token_id])} or _integers([default])))


def _integers(values: list[Any]) -> Iterator[int]:
    for value in values:
        if isinstance(value, list):
            yield from _integers(value)
        elif type(value) is int and value >= 0:
            yield value


def _write_json(path: Path, document: dict[str, Any]) -> None:
    path.write_bytes(json.dumps(document, indent=1, sort_keys=True).encode())
