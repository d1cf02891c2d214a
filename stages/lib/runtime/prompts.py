"""Checks prompts and images against what a program was built for, and tokenizes them."""

import reprlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from stages.errors import InputError
from stages.lib.models.facts import ModelFacts, VisionFacts, image_grids
from stages.lib.runtime.replies.expected import ExpectedReply
from stages.lib.runtime.text.codec import TextCodec
from stages.lib.runtime.text.control_tokens import replaced
from stages.lib.runtime.text.conversation import Conversation, Message, Video
from stages.lib.runtime.text.stream import TextStream
from stages.lib.runtime.vision.pictures import Picture, PictureReader, place_pictures

Prompt = str | Sequence[int] | Conversation
Prompts = str | Message | Conversation | Sequence[Prompt | Message | Sequence[Message]]
"""One prompt, or a list of them. A list of messages is one conversation."""
DEFAULT_NEW_TOKENS = 256
ALL_THE_ROOM = sys.maxsize
"""As `max_new_tokens`, this lets an answer go on until the context is full."""


def check_prompts(
    model: Path,
    prompts: Prompts,
    *,
    images: Sequence[Path | Video],
    image_sizes: tuple[tuple[int, int], ...] | None,
    chat: bool,
    ctx_len: int,
    max_new_tokens: int | None,
) -> None:
    """Raise what `Program.generate` would raise for this input, with no program built yet.

    `image_sizes` is None for a target whose tower takes any size.
    """
    facts = ModelFacts.read(model)
    grids = image_grids(image_sizes, facts.vision) if facts.vision and image_sizes else None
    reader, codec, asked = PictureReader(model, facts, grids), TextCodec(model), listed(prompts)
    pictures = open_pictures(
        asked, images, reader, codec, facts, chat=chat, ctx_len=ctx_len, max_new_tokens=max_new_tokens
    )
    for prompt, own in zip(asked, pictures, strict=True):
        new_token_budget(len(tokenize(prompt, codec, facts, own, chat=chat)), ctx_len, max_new_tokens)


def listed(
    prompts: Prompts,
    *,
    system: str | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    template_arguments: Mapping[str, Any] | None = None,
) -> list[Prompt]:
    """Return the prompts as a list. With any of the keywords, each text becomes a conversation."""
    if isinstance(prompts, str | Mapping | Conversation) or _is_messages(prompts):
        given: Any = [prompts]
    elif _is_list(prompts) and len(prompts) and not any(isinstance(each, Integral) for each in prompts):
        given = prompts
    else:
        raise InputError(
            f"Cannot read the prompts {reprlib.repr(prompts)}. Give a text, a list of messages, or a list of "
            "prompts, each a text, a list of messages or a list of token ids: [[1, 2, 3]]."
        )
    if system is None and not tools and not template_arguments:
        return [_prompt(each) for each in given]
    return [_extended(_prompt(each), system, tools, template_arguments or {}) for each in given]


def _prompt(given: Any) -> Prompt:
    if isinstance(given, Mapping):
        return Conversation([given])
    if _is_messages(given):
        return Conversation(given)
    if isinstance(given, str | Conversation) or _is_list(given):
        return given
    raise InputError(f"The prompt {reprlib.repr(given)} is neither a text, messages nor a list of token ids.")


def _is_list(given: Any) -> bool:
    is_bytes = isinstance(given, bytes | bytearray | memoryview)
    return not is_bytes and (isinstance(given, Sequence) or getattr(given, "ndim", 0) > 0)


def _is_messages(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping)


def _extended(prompt: Prompt, system: str | None, tools: Any, arguments: Any) -> Conversation:
    if isinstance(prompt, str):
        prompt = Conversation([{"role": "user", "content": prompt}])
    if not isinstance(prompt, Conversation):
        raise InputError("Token ids take no system prompt, tools or template arguments. Give a text.")
    if system is not None and prompt.messages[0]["role"] == "system":
        raise InputError("The messages already start with a system prompt. Give only one.")
    opening = [] if system is None else [{"role": "system", "content": system}]
    given = Conversation([*opening, *prompt.messages], tools or prompt.tools, arguments)
    return replace(given, template_arguments={**given.template_arguments, **prompt.template_arguments})


def images_of(prompt: Prompt, images: Sequence[Any]) -> list[Any]:
    """Return a prompt's images and videos in order: its messages' own, and those shown to every prompt."""
    own = prompt.showing(images).images if isinstance(prompt, Conversation) else list(images)
    if any(image is None for image in own):
        raise InputError('A message has an image part with no image. Give {"type": "image", "image": ...}.')
    if any(isinstance(each, Video) and each.source is None for each in own):
        raise InputError('A message has a video part with no video. Give {"type": "video", "video": ...}.')
    return own


def open_pictures(
    prompts: Sequence[Prompt],
    images: Sequence[Any],
    reader: PictureReader,
    codec: TextCodec,
    facts: ModelFacts,
    *,
    chat: bool,
    ctx_len: int,
    max_new_tokens: int | None,
) -> list[list[Picture]]:
    """Return each prompt's pictures, scaled down if they would leave no room for its text and its answer."""
    is_modest = max_new_tokens is not None and max_new_tokens <= ctx_len // 2
    answer = max_new_tokens if max_new_tokens and is_modest else min(DEFAULT_NEW_TOKENS, ctx_len // 4)
    opened: dict[tuple[Video | int, int | None], Picture] = {}

    def pictures_of(prompt: Prompt) -> list[Picture]:
        sources, limit = images_of(prompt, images), None
        if sources and (vision := facts.vision):
            blanks = [Picture([], [], (0, 0), is_video=isinstance(each, Video)) for each in sources]
            is_text = isinstance(prompt, str | Conversation)
            ids: Any = _encode(prompt, codec, vision, blanks, chat=chat) if is_text else prompt
            marks = sum(token == vision.image_token_id for token in ids)
            videos = sum(blank.is_video for blank in blanks)
            # Otherwise the prompt itself says how many tokens each image and video takes.
            if marks == len(sources) - videos and (is_text or not videos):
                limit = reader.token_limit(sources, ctx_len - answer - (len(ids) - marks), codec.encode)
        keys = [(source if isinstance(source, Video) else id(source), limit) for source in sources]
        for source, key in zip(sources, keys, strict=True):
            if key not in opened:
                opened[key] = reader.open(source, limit)
        return [opened[key] for key in keys]

    return [pictures_of(prompt) for prompt in prompts]


def tokenize(
    prompt: Prompt, codec: TextCodec, facts: ModelFacts, pictures: Sequence[Picture], *, chat: bool
) -> np.ndarray:
    """Return a prompt's token ids, with a placeholder for every token of every image."""
    is_text = isinstance(prompt, str | Conversation)
    ids: Any = _encode(prompt, codec, facts.vision, pictures, chat=chat) if is_text else prompt
    if not len(ids):
        raise InputError("The prompt is empty. Give at least one token.")
    for token in ids:
        if not isinstance(token, Integral) or not 0 <= int(token) < facts.vocab_size:
            raise InputError(
                f"The prompt has the token id {token!r}. This model's are 0 to {facts.vocab_size - 1}."
            )
    tokens = np.asarray(ids, np.int64)
    if not pictures or facts.vision is None:
        return tokens
    tokens = place_pictures(tokens, pictures, facts.vision)
    if facts.vision.attends_across_prompt and len(tokens) > (window := facts.sliding_window or len(tokens)):
        raise InputError(
            f"The prompt has {len(tokens)} tokens that must all attend to each other, which is supported "
            f"only within the sliding window of {window}. Give fewer images, or less text."
        )
    return tokens


def answer_readers(
    prompt: Prompt, token_ids: Sequence[int] | np.ndarray, codec: TextCodec, *, chat: bool
) -> tuple[TextStream, ExpectedReply | None]:
    """Return the decoder of a prompt's answer and, in a chat, what reads the answer as a message.

    The answer starts a text in a chat, and otherwise continues one.
    """
    ids = np.asarray(token_ids).tolist()
    if (turn := _as_conversation(prompt, codec, chat=chat)) is None:
        return codec.stream(ids), None
    reply = ExpectedReply(codec, turn, codec.decode(ids, skip_special_tokens=False))
    return reply.stream(ids if turn.template_arguments.get("continue_final_message") else ()), reply


def _as_conversation(prompt: Prompt, codec: TextCodec, *, chat: bool) -> Conversation | None:
    if isinstance(prompt, str) and chat and codec.has_template:
        return Conversation([{"role": "user", "content": prompt}])
    if isinstance(prompt, Conversation) and not chat:
        raise InputError("Messages, a system prompt and tools need the chat template. Leave out --no-chat.")
    return prompt if isinstance(prompt, Conversation) else None


def _encode(
    prompt: Any, codec: TextCodec, vision: VisionFacts | None, pictures: Sequence[Picture], *, chat: bool
) -> list[int]:
    """Return the tokens of a text or a conversation. Pictures whose places it does not mark come first."""
    if pictures and vision and vision.attends_across_prompt:
        return _encode_prefix(prompt, codec, vision.image_token_id, len(pictures))
    replacements = [picture.replacement for picture in pictures if picture.replacement]
    videos = sum(picture.is_video for picture in pictures)
    if conversation := _as_conversation(prompt, codec, chat=chat):
        own = [each for each in conversation.images if getattr(each, "source", each) is not None]
        own_videos = sum(isinstance(each, Video) for each in own)
        others = [None] * (len(pictures) - videos - len(own) + own_videos)
        others_videos = [Video(None)] * (videos - own_videos)
        ids = codec.encode_chat(conversation.showing([*others, *others_videos]), replacements)
    else:
        marks = "".join(mark for mark, _ in replacements if mark not in prompt)
        ids = codec.encode(replaced(marks + prompt, replacements))
    if vision is None or vision.image_token_id in ids:
        return ids
    start = int(ids[:1] == codec.opening)
    return ids[:start] + vision.enclosed([vision.image_token_id]) * (len(pictures) - videos) + ids[start:]


def _encode_prefix(prompt: Any, codec: TextCodec, image_token: int, images: int) -> list[int]:
    """Return a prompt in the one form that PaliGemma knows: the images, the BOS token, and a line of text."""
    if not isinstance(prompt, str):
        raise InputError("With an image, this model takes a plain text, and no messages or system prompt.")
    ids = codec.encode(f"{prompt}\n", add_special_tokens=False)
    ids = ids if image_token in ids else [image_token] * images + ids
    end, bos = len(ids) - ids[::-1].index(image_token), codec.facts.bos_token_id
    return [*ids[:end], *([] if bos is None else [bos]), *ids[end:]]


def new_token_budget(prompt_tokens: int, ctx_len: int, max_new_tokens: int | None) -> int:
    """Return the most tokens to generate. The default shrinks to the room left; a given number must fit."""
    if max_new_tokens is not None and max_new_tokens < 1:
        raise InputError(f"max-new-tokens is {max_new_tokens}. Give 1 or more.")
    wanted = 1 if max_new_tokens is None or max_new_tokens == ALL_THE_ROOM else max_new_tokens
    if prompt_tokens + wanted > ctx_len:
        raise InputError(
            f"The prompt has {prompt_tokens} tokens, and with {wanted} new that is more than ctx_len, "
            f"{ctx_len}. Build with ctx_len={prompt_tokens + wanted} or more, or ask for less."
        )
    return min(max_new_tokens or DEFAULT_NEW_TOKENS, ctx_len - prompt_tokens)
