"""Chooses how each passage begins that a model writes for its own calibration."""

from itertools import cycle

import torch

from stages.errors import InputError
from stages.lib.runtime.text.codec import TextCodec
from stages.lib.runtime.text.conversation import Conversation

# Left to itself a model writes English, and rounding that is fitted to English costs other languages dearly.
_FIRST_WORDS = (
    "Según los vecinos del barrio, la historia empezó",
    "Nach Angaben der Forscher lässt sich das Ergebnis",
    "Depuis plusieurs années, les habitants de la région",
    "近年来\N{FULLWIDTH COMMA}越来越多的人开始",
    "De acordo com o relatório, a maior parte das",
    "Secondo gli studiosi, il motivo principale è che",
    "Для того чтобы решить эту задачу, нужно",
    "最近では、多くの人が",
    "Para entender cómo funciona, primero hay que",
    "Am nächsten Morgen ging sie noch einmal zum",
    "Pour résoudre ce problème, il faut d'abord",
    "Volgens de gemeente is het nog niet duidelijk of",
    "W ostatnich latach coraz więcej osób",
    "Menurut para peneliti, hal ini terjadi karena",
    "في السنوات الأخيرة أصبح من",
    "최근 들어 많은 사람들이",
)
_KINDS = ("word", "chat", "word", "language")
"""Passages take these kinds of opening in turn. A random word spreads their topics."""


def openings(
    codec: TextCodec | None, vocabulary: int, count: int, length: int, generator: torch.Generator
) -> torch.Tensor:
    """Return passages with -1 wherever the model is to write."""
    passages = torch.full((count, length), -1)
    start, chat = (codec.opening, _user_turn(codec)[-(length // 2) :]) if codec else ([], [])
    known = min(vocabulary, codec.facts.size if codec else vocabulary)
    words, languages = torch.randint(known, (count,), generator=generator).tolist(), cycle(_FIRST_WORDS)
    for passage, word, kind in zip(passages, words, cycle(_KINDS)):
        opening = [*start, word]
        if kind == "chat" and chat:
            opening = chat
        elif kind == "language" and codec:
            first = [
                token for token in codec.encode(next(languages), add_special_tokens=False) if token < known
            ]
            opening = [*start, *(first[: length // 2] or [word])]
        passage[: len(opening)] = torch.tensor(opening)
    return passages


def _user_turn(codec: TextCodec) -> list[int]:
    """Return the tokens that come before a user's first words, or none without a template that works."""
    marker = "\N{OBJECT REPLACEMENT CHARACTER}"
    try:
        turn = codec.render(Conversation([{"role": "user", "content": marker}]))
        return codec.encode(turn[: turn.index(marker)], add_special_tokens=False)
    except (InputError, ValueError):
        return []
