"""The texts on which validation compares a program with transformers."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from stages.lib.models.facts import ModelFacts
from stages.lib.probes.prose import CODE, ESSAY, QUESTION, RECIPE
from stages.lib.uses.shared.settings import TextSettings
from stages.lib.uses.shared.tokenising import Text, TextTokeniser

_LONGEST = 512
_QUERY = "How did sailors tell lighthouses apart?"
_SENTENCES = re.split(r"(?<=\.)\s+", ESSAY)
_TEXTS = {
    "a few words": "What a fine light!",
    "a question": QUESTION,
    "German": "Der Leuchtturm steht seit über hundert Jahren auf der Insel.",
    "Chinese": "灯塔在夜里为船只指引方向。",
    "a complaint": "The ferry was late, the food was awful, and nobody seemed to care.",
    **{f"sentence {number}": _SENTENCES[number] for number in (1, 4, 8, 9)},
    "code": CODE,
    "a recipe": RECIPE,
    "an essay": ESSAY,
}


def make_probes(model: Path, *, as_pairs: bool) -> Mapping[str, dict[str, Any]]:
    """Return each probe's `Tokens` as JSON. A checkpoint that cannot read text gets a run of ids for each."""
    facts = ModelFacts.read(model)
    settings = TextSettings.of(facts)
    limit = min(filter(None, [_LONGEST, settings.max_length, facts.max_context]))
    tokeniser = TextTokeniser(model, limit)
    texts: list[Text] = [(_QUERY, text) if as_pairs else text for text in _TEXTS.values()]
    if not tokeniser.reads_text:
        texts = [[byte % facts.vocab_size for byte in text.encode()[::4][:limit]] for text in _TEXTS.values()]
    prompt = settings.default_prompt or ("" if settings.head.pools_prompt else "Passage: ")
    return dict(zip(_TEXTS, map(asdict, tokeniser.tokenise(texts, prompt)), strict=True))
