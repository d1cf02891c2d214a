"""Families that join a vision tower to a plain decoder. Qwen3-VL and its successors are among the Qwens."""

from typing import Any

from stages.lib.models.facts import Lookahead
from stages.lib.models.families.family import Family, Processor
from stages.lib.models.families.others import GEMMA4

_QWEN2 = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0, "mrope_section": [4, 6, 6]},
    "num_hidden_layers": 2,
}
_QWEN2_PROCESSOR = Processor(
    image={"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 784, "max_pixels": 12845056}
)
# A window is 4 patches wide, so that a small image has several, and those at its edges are not whole.
_QWEN2_5_TOWER = {
    "hidden_size": 64,
    "out_hidden_size": 128,
    "window_size": 56,
    "fullatt_block_indexes": [1, 3],
}


def _tiled(**tower: Any) -> dict[str, Any]:
    """Return the fields of a miniature whose tile has 6 by 6 patches, and a tower narrower than its text."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 3, "image_size": 84, "patch_size": 14}
    return {"vision_config": sizes | tower, "text_config": {"num_hidden_layers": 2, "rope_theta": 50000.0}}


def _idefics(image_processor: str) -> Family:
    edges = {"size": {"longest_edge": 168}, "max_image_size": {"longest_edge": 84}}
    spellings = {
        "image_pad": "<image>",
        "vision_start": "<fake_token_around_image>",
        "vision_end": "<global-img>",
        "video_pad": "<end_of_utterance>",
    }
    processor = Processor({"image_processor_type": image_processor, **edges}, {"image_seq_len": 9}, spellings)
    return Family(True, miniature=_tiled(), processor=processor)


_LLAVA_PROCESSOR = Processor(
    image={"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 84}, "crop_size": 84},
    settings={
        "patch_size": 14,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    },
    spellings={"image_pad": "<image>"},
)
_INTERNVL_PROCESSOR = Processor(
    image={"image_processor_type": "GotOcr2ImageProcessor", "size": 84, "max_patches": 4},
    settings={"image_seq_length": 9},
    spellings={"image_pad": "<IMG_CONTEXT>", "vision_start": "<img>", "vision_end": "</img>"},
    named_tokens={
        "context_image_token": "<IMG_CONTEXT>",
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "video_token": "<|video_pad|>",
    },
)
_CLIP_OR_SIGLIP = ("clip_vision_model", "siglip_vision_model")


def _gemma_processor(image: dict[str, Any], tokens: tuple[str, str, str], **fields: Any) -> Processor:
    """`tokens` are those that open an image, fill it and close it."""
    spellings = dict(zip(("vision_start", "image_pad", "vision_end"), tokens, strict=True))
    named = dict(zip(("boi_token", "image_token", "eoi_token"), tokens, strict=True))
    return Processor(
        image, spellings=spellings, named_tokens=named | {"bos_token": "<|endoftext|>"}, **fields
    )


def _gemma4_lookahead(text: Any) -> Lookahead | None:
    return Lookahead("image", only_in_windows=True) if text.use_bidirectional_attention == "vision" else None


# In these miniatures an image has more tokens than a sliding window.
_GEMMA3 = Family(
    True,
    miniature={
        "vision_config": _tiled(image_size=168)["vision_config"],
        "text_config": {"num_hidden_layers": 2, "sliding_window_pattern": 2},
        "mm_tokens_per_image": 36,
    },
    processor=_gemma_processor(
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 168, "width": 168}},
        ("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
        settings={"image_seq_length": 36},
        mark="<start_of_image>",
    ),
    lookahead=lambda _: Lookahead("image"),
)
_GEMMA4_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "position_embedding_size": 256,
    "use_clipped_linears": True,
    "standardize": True,
}
_GEMMA4 = Family(
    True,
    miniature={
        "text_config": GEMMA4 | {"use_bidirectional_attention": "vision"},
        "vision_config": _GEMMA4_TOWER,
    },
    processor=_gemma_processor(
        {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70},
        ("<|image>", "<|image|>", "<image|>"),
    ),
    lookahead=_gemma4_lookahead,
)
_PALIGEMMA = Family(
    True,
    miniature=_tiled() | {"projection_dim": 128},
    processor=Processor(
        {
            "image_processor_type": "SiglipImageProcessor",
            "size": {"height": 84, "width": 84},
            "image_seq_length": 36,
        },
        spellings={"image_pad": "<image>"},
        named_tokens={"bos_token": "<|im_start|>"},
    ),
    lookahead=lambda _: Lookahead("prompt"),
)

FAMILIES = {
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4,
    "idefics3": _idefics("Idefics3ImageProcessor"),
    "internvl": Family(True, miniature=_tiled(use_qk_norm=True), processor=_INTERNVL_PROCESSOR),
    "llava": Family(True, miniature=_tiled(), processor=_LLAVA_PROCESSOR, encoders=_CLIP_OR_SIGLIP),
    "paligemma": _PALIGEMMA,
    "qwen2_5_vl": Family(
        True, miniature={"text_config": _QWEN2, "vision_config": _QWEN2_5_TOWER}, processor=_QWEN2_PROCESSOR
    ),
    "qwen2_vl": Family(
        True,
        miniature={"text_config": _QWEN2, "vision_config": {"embed_dim": 64, "depth": 2}},
        processor=_QWEN2_PROCESSOR,
    ),
    "smolvlm": _idefics("SmolVLMImageProcessor"),
    "vipllava": Family(
        True,
        miniature=_tiled() | {"vision_feature_layer": [-2, 1]},
        processor=_LLAVA_PROCESSOR,
        encoders=_CLIP_OR_SIGLIP,
    ),
}
