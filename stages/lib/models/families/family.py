"""The record that describes a family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from stages.lib.models.facts import Lookahead


@dataclass(frozen=True)
class PublishedLayout:
    """How a family's checkpoints are published."""

    experts: Literal["converted", "fused", "transposed"] = "converted"
    """`converted` is whatever transformers' conversion rules save. The others keep the module's names."""
    dtype: str = "BF16"
    float32: tuple[str, ...] = ()
    """Tensors whose names have these endings are stored in float32, whatever `dtype` is."""
    draft_head: bool = False
    """Whether `mtp.*` tensors lie beside the model's."""
    shard_name: str = "model-{index:05}-of-{count:05}.safetensors"


@dataclass(frozen=True)
class Processor:
    """How a miniature with a vision tower prepares images."""

    image: Mapping[str, Any] = field(default_factory=dict)
    """The fields of its preprocessor_config.json."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The fields of its processor_config.json."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """The text of each special token that is not spelt as Qwen's."""
    named_tokens: Mapping[str, str] = field(default_factory=dict)
    """The special tokens that the processor asks the tokenizer for, by name."""
    mark: str | None = None
    """What the chat template writes for an image, if that is not the image token."""


@dataclass(frozen=True)
class Family:
    """What is known of one model type beyond its code in transformers."""

    tower: bool = False
    """Whether its vision tower is known to validate, and so is built without being asked for."""
    layout: PublishedLayout = PublishedLayout()
    miniature: Mapping[str, Any] = field(default_factory=dict)
    """These config fields, spelt as published, replace the generic choices in its miniature."""
    processor: Processor | None = None
    """Its miniature's processor, if it has a tower and that is not Qwen3-VL's."""
    encoders: tuple[str, ...] = ()
    """The types of tower that `tower` holds for, where a config may name any."""
    video: bool = False
    """Whether it reads a video as Qwen3-VL does: as pairs of frames, each like an image after its time."""
    lookahead: Callable[[Any], Lookahead | None] | None = None
    """Takes the text config, if some of the family's models have tokens that attend to later ones."""
