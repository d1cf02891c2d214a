"""Reads the chat template that a user gives in place of the checkpoint's."""

import json
from contextlib import suppress
from pathlib import Path

from stages.errors import InputError
from stages.lib.models.checkpoints.documents import read_text


def read_template(path: Path) -> str:
    """Return the Jinja in a file of its own, or in a file like tokenizer_config.json."""
    source = document = read_text(path).replace("\r\n", "\n")
    with suppress(ValueError, RecursionError):
        document = json.loads(source)
    if isinstance(document, dict):
        source = document.get("chat_template")
    if not (isinstance(source, str) and "messages" in source):
        raise InputError(
            f"model.chat_template: {path} has no template that reads `messages`. Give a file of Jinja, or "
            "one of JSON with that text as its chat_template."
        )
    return source
