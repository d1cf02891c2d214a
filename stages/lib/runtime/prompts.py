"""Checks prompts and images against what a program was built for, and tokenizes them."""

from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

import numpy as np

from stages.errors import InputError
from stages.lib.models.facts import ModelFacts, VisionFacts, image_grids
from stages.lib.runtime.images import Picture, open_picture
from stages.lib.runtime.spans import Grid
from stages.lib.runtime.text import TextCodec

Prompt = str | Sequence[int]
DEFAULT_NEW_TOKENS = 256


def check_prompts(
    model: Path,
    prompts: str | Sequence[Prompt],
    *,
    images: Sequence[Path],
    image_sizes: Sequence[Sequence[int]],
    chat: bool,
    ctx_len: int,
    max_new_tokens: int | None,
) -> None:
    """Raise what `Program.generate` would raise for this input, with no program built yet."""
    facts = ModelFacts.read(model)
    sizes = tuple((height, width) for height, width in image_sizes)
    compiled = image_grids(sizes, facts.vision) if images and facts.vision else []
    grids = [picture.grid for picture in open_pictures(images, compiled, facts.vision)]
    codec = TextCodec(model)
    for prompt in listed(prompts):
        new_token_budget(len(tokenize(prompt, codec, facts, grids, chat=chat)), ctx_len, max_new_tokens)


def listed(prompts: str | Sequence[Prompt]) -> list[Prompt]:
    """Return the prompts as a list. A single text counts as one prompt."""
    if isinstance(prompts, str):
        return [prompts]
    if not len(prompts) or any(isinstance(prompt, Integral) for prompt in prompts):
        raise InputError(
            "Give a text, or a list of prompts, each a text or a list of token ids: [[1, 2, 3]]."
        )
    return list(prompts)


def open_pictures(images: Sequence[Path], grids: Sequence[Grid], vision: VisionFacts | None) -> list[Picture]:
    """Read the images, or refuse them if the build is text only."""
    if not images:
        return []
    if vision is None:
        raise InputError(
            "An image was given, but this build is text only. Images need a checkpoint with a vision tower "
            "and an image processor, built without model.vision=false."
        )
    return [open_picture(Path(path), grids, vision) for path in images]


def tokenize(
    prompt: Prompt, codec: TextCodec, facts: ModelFacts, grids: Sequence[Grid], *, chat: bool
) -> np.ndarray:
    """Return a prompt's token ids, with a placeholder for every token of every image."""
    ids = _encode(prompt, codec, facts.vision, len(grids), chat=chat) if isinstance(prompt, str) else prompt
    if not len(ids):
        raise InputError("The prompt is empty. Give at least one token.")
    for token in ids:
        if not isinstance(token, Integral) or not 0 <= int(token) < facts.vocab_size:
            raise InputError(
                f"The prompt has the token id {token!r}. This model's are 0 to {facts.vocab_size - 1}."
            )
    tokens = np.asarray(ids, np.int64)
    return _expand_images(tokens, grids, facts.vision) if grids and facts.vision else tokens


def _encode(text: str, codec: TextCodec, vision: VisionFacts | None, images: int, *, chat: bool) -> list[int]:
    ids = (codec.encode_chat(text, images) if chat else None) or codec.encode(text)
    if vision is None or vision.image_token_id in ids:
        return ids
    return [vision.start_token_id, vision.image_token_id, vision.end_token_id] * images + ids


def _expand_images(ids: np.ndarray, grids: Sequence[Grid], vision: VisionFacts) -> np.ndarray:
    """Accept one placeholder for each image, or all of an image's in a row."""
    is_image = ids == vision.image_token_id
    counts = [vision.tokens(grid) for grid in grids]
    if is_image.sum() == len(grids):
        repeats = np.ones_like(ids)
        repeats[is_image] = counts
        return ids.repeat(repeats)
    positions = np.flatnonzero(is_image)
    runs = np.split(positions, np.cumsum(counts)[:-1])
    if len(positions) != sum(counts) or any(run[-1] - run[0] >= len(run) for run in runs):
        raise InputError(
            f"The prompt has {len(positions)} image tokens (id {vision.image_token_id}), but its images take "
            f"runs of {', '.join(map(str, counts))}. Give each image its run, or a single one."
        )
    return ids


def new_token_budget(prompt_tokens: int, ctx_len: int, max_new_tokens: int | None) -> int:
    """Return the most tokens to generate. The default shrinks to the room left; a given number must fit."""
    if max_new_tokens is not None and max_new_tokens < 1:
        raise InputError(f"max-new-tokens is {max_new_tokens}. Give 1 or more.")
    wanted = max_new_tokens or 1
    if prompt_tokens + wanted > ctx_len:
        raise InputError(
            f"The prompt has {prompt_tokens} tokens, and with {wanted} new that is more than ctx_len, "
            f"{ctx_len}. Build with ctx_len={prompt_tokens + wanted} or more, or ask for less."
        )
    return max_new_tokens or min(DEFAULT_NEW_TOKENS, ctx_len - prompt_tokens)
