"""The record that describes a family."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Layout:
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
class Family:
    """What is known of one model type beyond its code in transformers."""

    tower: bool = False
    """Whether its vision tower can be built."""
    layout: Layout = Layout()
    miniature: Mapping[str, Any] = field(default_factory=dict)
    """These config fields, spelt as published, replace the generic choices in its miniature."""
