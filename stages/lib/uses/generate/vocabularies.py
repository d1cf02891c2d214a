"""Checks that a draft's token ids mean what the model's do."""

import json
from pathlib import Path
from typing import Any

from stages.errors import InputError
from stages.lib.models.facts import TOKENIZER_FOLDER, ModelFacts
from stages.lib.models.text_facts import VOCABULARY_FILE


def check_same_vocabulary(model: Path, draft: Path) -> None:
    """Take two folders of the load stage. Tokens that were added to a vocabulary, or pad it, may differ."""
    paths = [folder / TOKENIZER_FOLDER / VOCABULARY_FILE for folder in (model, draft)]
    if all(path.is_file() for path in paths):
        ours, theirs = (path.read_bytes() for path in paths)
        is_same = ours == theirs or _learnt_tokens(ours) == _learnt_tokens(theirs)
    else:
        is_same = ModelFacts.read(model).vocab_size == ModelFacts.read(draft).vocab_size
    if not is_same:
        raise InputError(
            "Its vocabulary is not the model's, so its guesses would mean nothing. "
            "Give speculation.model a smaller checkpoint of the same family."
        )


def _learnt_tokens(tokenizer: bytes) -> dict[int, str]:
    document = json.loads(tokenizer)
    vocabulary: Any = document["model"]["vocab"]
    ids = vocabulary if isinstance(vocabulary, dict) else {t: at for at, (t, _) in enumerate(vocabulary)}
    added = {token["id"] for token in document["added_tokens"]}
    return {number: token for token, number in ids.items() if number not in added}
