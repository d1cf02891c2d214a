"""A byte-level tokenizer of 512 tokens, with a chat template and an image processor's settings."""

import json
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from stages.lib.models.families import family_of
from stages.lib.models.families.family import Processor

VOCAB_SIZE = 512
_SPECIAL = ("endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad")
SPECIAL_IDS = {name: index for index, name in enumerate(_SPECIAL, VOCAB_SIZE - len(_SPECIAL))}
STOP_TOKEN_IDS = [SPECIAL_IDS["im_end"], SPECIAL_IDS["endoftext"]]

# These are the byte-level space, then English letters by frequency.
_COMMON = "\u0120etaoinshrdlcumw"
_QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
_TEMPLATE = """\
{%- for message in messages -%}
{{ '<|im_start|>' + message.role + '\\n' }}
{%- if message.content is string -%}
{{ message.content }}
{%- else -%}
{%- for part in message.content -%}
{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}
{%- endfor -%}
{%- endif -%}
{{ '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}
{{ '<|im_start|>assistant\\n' }}
{%- endif -%}
"""
_SETTINGS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "eos_token": "<|im_end|>",
    "pad_token": "<|endoftext|>",
}
_QWEN3_VL_IMAGES = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 1024, "longest_edge": 16777216},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}
TOKEN_FIELDS = {
    "eos_token_id": "endoftext",
    "image_token_id": "image_pad",
    "image_token_index": "image_pad",
    "video_token_id": "video_pad",
    "vision_start_token_id": "vision_start",
    "vision_end_token_id": "vision_end",
}
"""The special token that each of these config fields names."""


def write_tokenizer(folder: Path, config: Mapping[str, Any]) -> None:
    """Write the tokenizer's files. Image tokens get the config's ids, so it serves a model of any size."""
    family = family_of(config["model_type"])
    processor = family.processor or Processor(_QWEN3_VL_IMAGES)
    moved = {name: config[key] for key, name in TOKEN_FIELDS.items() if family.tower and key in config}
    spelt = {processor.spellings.get(name, f"<|{name}|>"): at for name, at in (SPECIAL_IDS | moved).items()}
    (folder / "tokenizer.json").write_bytes(_tokenizer(spelt).to_str().encode())
    template = _TEMPLATE.replace(
        _QWEN_IMAGE, processor.mark or processor.spellings.get("image_pad", _QWEN_IMAGE)
    )
    if family.video:
        template = template.replace("part.text", f"'{_QWEN_VIDEO}' if part.type == 'video' else part.text")
    documents = {
        "tokenizer_config.json": {**_SETTINGS, "chat_template": template, **processor.named_tokens},
        "preprocessor_config.json": processor.image if family.tower else {},
        "processor_config.json": processor.settings,
    }
    for name, document in documents.items():
        if document:
            (folder / name).write_bytes(json.dumps(document, indent=1).encode())


def _tokenizer(special: Mapping[str, int]) -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pairs = list(product(_COMMON, _COMMON[1:] + "f"))[: VOCAB_SIZE - len(alphabet) - len(_SPECIAL)]
    vocabulary = {token: index for index, token in enumerate(alphabet + ["".join(pair) for pair in pairs])}
    vocabulary |= special
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return tokenizer
