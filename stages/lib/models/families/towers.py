"""Families that join a vision tower to a plain decoder. Qwen3-VL and its successors are among the Qwens."""

from typing import Any

from stages.lib.models.families.family import Family, Processor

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

FAMILIES = {
    "idefics3": _idefics("Idefics3ImageProcessor"),
    "internvl": Family(True, miniature=_tiled(use_qk_norm=True), processor=_INTERNVL_PROCESSOR),
    "llava": Family(True, miniature=_tiled(), processor=_LLAVA_PROCESSOR, encoders=_CLIP_OR_SIGLIP),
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
