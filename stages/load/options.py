"""What the load stage is told about a build."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LoadOptions:
    layers: int | None = None
    """If set, only this many layers are kept, from the first on."""
    vision: bool | None = None
    """Whether to build the vision tower. None builds it if the checkpoint has one and an image processor."""
    split_images: bool = True
    """Whether the checkpoint's processor may cut an image into several tiles."""
    use: str | None = None
    """The name of the use. None infers it from the checkpoint."""


@dataclass(frozen=True)
class AdapterOptions:
    name: str
    graph: str
    """The name of the graph that the adapter changes."""
    dtype: str
    """The type in which its factors are stored."""
    layers: int | None
    base_tokenizer: bool
    """Whether the user accepts the base's tokenizer in place of one that the adapter has."""
