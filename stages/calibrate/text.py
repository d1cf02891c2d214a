"""Cuts calibration text into windows of one length."""

import random
from pathlib import Path

import torch

from stages.errors import InputError
from stages.lib.corpus import encode, read_documents
from stages.lib.runtime.text.codec import TextCodec

WINDOW = 256
_FEWEST_TOKENS = 32


def file_tokens(path: Path, codec: TextCodec, wanted: int, length: int) -> torch.Tensor:
    """Return at most `wanted` tokens, drawn from all over the file in runs of `length`."""
    documents, shuffler = read_documents(path), random.Random(0)
    shuffler.shuffle(documents)
    tokens: list[int] = []
    for document in documents:
        tokens += encode(document, codec, path)
        if len(tokens) >= 16 * wanted:  # A few long documents must not stand for the whole file.
            break
    if len(tokens) < _FEWEST_TOKENS:
        raise InputError(
            f"{path} has {len(tokens)} tokens, too few to calibrate on. Give about {wanted}, "
            "or quantize.calibration=self."
        )
    runs = cut(torch.tensor(tokens), length)
    return runs[shuffler.sample(range(len(runs)), min(len(runs), wanted // length))]


def cut(tokens: torch.Tensor, length: int) -> torch.Tensor:
    """Return the tokens as rows of `length`, without what is left over, or as one shorter row."""
    length = min(length, tokens.numel())
    return tokens.flatten().unfold(0, length, length).clone()
