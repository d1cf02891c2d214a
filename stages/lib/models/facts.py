"""What is known of a model without importing transformers. The load stage writes it."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from stages.errors import InputError
from stages.records import Record

TOKENIZER_FOLDER = "tokenizer"
MIN_IMAGE_TOKENS, MAX_IMAGE_TOKENS = 4, 16384
CHANNELS = 3


@dataclass(frozen=True)
class Tile:
    """The one size of image that a tower takes. The checkpoint's processor fits a picture to such tiles."""

    shape: tuple[int, ...]
    """The shape in which transformers' model takes one tile. It ends in channels, height and width."""
    tokens: int


@dataclass(frozen=True)
class Lookahead:
    """Says which tokens attend to later ones in the language half. A run must take them all together."""

    within: Literal["image", "prompt"]
    """Whether an image's tokens attend to each other, or all the tokens of a prompt that has an image."""
    only_in_windows: bool = False
    """Whether the layers that have no sliding window stay causal."""


@dataclass(frozen=True)
class VisionFacts:
    """How a vision tower cuts an image into patches, and the tokens that stand for it in a prompt."""

    patch_size: int
    temporal_patch_size: int
    merge_size: int
    deepstack_layers: int
    image_token_id: int
    start_token_id: int | None
    end_token_id: int | None
    tile: Tile | None = None
    """This is None for a tower that takes a grid of patches of any size."""
    video_token_id: int | None = None
    """This is None unless the model is built to take video."""
    token_budget: int | None = None
    """Gemma 4's processor scales every image to nearly this many tokens, and its tower pools the patches."""
    lookahead: Lookahead | None = None

    @property
    def fixed_tokens(self) -> int | None:
        """The most tokens that the processor gives one run of the tower, if no image's size can raise it."""
        return self.tile.tokens if self.tile else self.token_budget

    @property
    def attends_across_prompt(self) -> bool:
        """Whether all the tokens of a prompt with an image attend to each other, as in PaliGemma."""
        return self.lookahead is not None and self.lookahead.within == "prompt"

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """Return the patches down and across that the tower takes in one run, for an image of this size."""
        if self.tile:
            return self.tile.shape[-2] // self.patch_size, self.tile.shape[-1] // self.patch_size
        token = self.patch_size * self.merge_size
        rows, columns = (max(1, round(side / token)) * self.merge_size for side in (height, width))
        return rows, columns

    def tokens(self, grid: tuple[int, int]) -> int:
        return self.tile.tokens if self.tile else grid[0] * grid[1] // self.merge_size**2

    def pixel_shape(self, grid: tuple[int, int]) -> tuple[int, ...]:
        """Return the shape of the vision program's input `pixel_values`."""
        if self.tile:
            return (1, *self.tile.shape[-3:])
        return grid[0] * grid[1], CHANNELS * self.temporal_patch_size * self.patch_size**2

    def enclosed(self, run: list[int]) -> list[int]:
        """Return a run of image tokens between the tokens that open and close an image, if there are any."""
        return [token for token in (self.start_token_id, *run, self.end_token_id) if token is not None]


def image_grids(image_sizes: tuple[tuple[int, int], ...], vision: VisionFacts) -> list[tuple[int, int]]:
    """Return the distinct patch grids of the listed resolutions."""
    if not image_sizes:
        raise InputError("image_sizes is empty. List at least one [height,width], or set model.vision=false.")
    for height, width in image_sizes:
        tokens = vision.tokens(vision.grid(height, width))
        if not vision.tile and not MIN_IMAGE_TOKENS <= tokens <= MAX_IMAGE_TOKENS:
            raise InputError(
                f"image_sizes has [{height},{width}], which is {tokens} tokens. An image takes "
                f"{MIN_IMAGE_TOKENS} to {MAX_IMAGE_TOKENS}, one for each square of "
                f"{vision.patch_size * vision.merge_size} pixels."
            )
    return list(dict.fromkeys(vision.grid(*size) for size in image_sizes))


@dataclass(frozen=True)
class Sizes:
    """Element counts, from which memory and disk are estimated."""

    parameters: int
    """The parameters of the language half. A tied matrix is counted once."""
    embedding: int
    tied: bool
    largest_layer: int
    vision_parameters: int
    kv_per_token: int
    """The keys and values of all layers, for one position of one row."""
    recurrent_state: int
    """The convolution and recurrent state of all layers, for one row."""
    head_parameters: int = 0
    """The parameters of the checkpoint's draft head, if it has one that can be built."""


@dataclass(frozen=True)
class LayerSizes:
    """One layer's share of the counts that have these names in `Sizes` and `LayerLayout`."""

    parameters: int
    expert_parameters: int
    kv_per_token: int
    recurrent_state: int
    attention_layers: int
    window_layers: int


@dataclass(frozen=True)
class LayerLayout:
    """The widths and counts of a model's layers. Where layers differ, each is the largest."""

    hidden: int = 0
    widest_product: int = 0
    """The most columns that a token has in any product outside the experts."""
    heads: int = 0
    kv_heads: int = 0
    head_width: int = 0
    attention_layers: int = 0
    window_layers: int = 0
    """The attention layers that see only the sliding window."""
    expert_parameters: int = 0
    """The parameters of all routed experts in all layers."""
    expert_width: int = 0
    """The inner width of one routed expert."""
    experts_per_token: int = 0
    vision_heads: int = 0
    """The attention heads of the vision tower, if the model has one."""


@dataclass(frozen=True)
class ModelFacts(Record):
    """What estimates, probes and the runtime need to know of a model."""

    FILE = "model.json"
    FORMAT = 3

    architecture: str
    """The model's class as the checkpoint names it, such as `Qwen3_5MoeForConditionalGeneration`."""
    family: str
    """The prefix of the export folders' names, such as `Qwen3_5Moe`."""
    model_type: str
    layers: int
    vocab_size: int
    max_context: int | None
    context_limit_reason: str
    """What sets `max_context`, as a phrase for the error that refuses a longer one."""
    sliding_window: int | None
    experts: int
    stop_token_ids: tuple[int, ...]
    sizes: Sizes
    vision: VisionFacts | None
    """This is None unless the vision tower is built."""
    notes: tuple[str, ...] = ()
    """These are shown with every output. They tell of random weights, cut layers or unused tensors."""
    layout: LayerLayout = LayerLayout()
    """All its fields are 0 in format 1."""
    windows: tuple[int, ...] = ()
    """The length of each window, chunk or indexer's budget that confines attention. Format 1 lacks them."""
    original_context: int | None = None
    """With LongRoPE, a sequence of more tokens than this has all of them rotated by the long factors."""
    split_images: bool = True
    """Whether a tower of tiles sees an image in as many as the checkpoint's processor makes, or in one."""
    untrained: str | None = None
    """Why the model is not expected to predict text, as a phrase. It is None for a whole, trained one."""
    use: str = "generate"
    """The name of what the model is built to do. Formats 1 and 2 could only generate."""
    use_settings: dict[str, Any] = field(default_factory=dict, hash=False)
    """What that use read from the checkpoint, such as how its outputs are pooled."""
    layer_sizes: tuple[LayerSizes, ...] = ()
    """Formats 1 and 2 lack them."""

    def of_layers(self, start: int, stop: int) -> Self:
        """Return the facts of a model with only these layers between its embedding and its output matrix.

        The model's other parameters outside the layers go with the first layer.
        """
        own, sizes = self.layer_sizes[start:stop], self.sizes
        outside = sizes.embedding * (1 if sizes.tied else 2)
        if not start:
            outside = sizes.parameters - sum(layer.parameters for layer in self.layer_sizes)
        return replace(
            self,
            layers=len(own),
            layer_sizes=own,
            sizes=replace(
                sizes,
                parameters=outside + sum(layer.parameters for layer in own),
                kv_per_token=sum(layer.kv_per_token for layer in own),
                recurrent_state=sum(layer.recurrent_state for layer in own),
            ),
            layout=replace(
                self.layout,
                attention_layers=sum(layer.attention_layers for layer in own),
                window_layers=sum(layer.window_layers for layer in own),
                expert_parameters=sum(layer.expert_parameters for layer in own),
            ),
        )

    @property
    def of_draft_head(self) -> Self:
        """The facts of the draft head as a model of its own: one attention layer between the two matrices."""
        sizes, layout = self.sizes, self.layout
        return replace(
            self,
            layers=1,
            vision=None,
            sizes=replace(
                sizes,
                parameters=sizes.head_parameters + sizes.embedding * (1 if sizes.tied else 2),
                kv_per_token=sizes.kv_per_token // max(layout.attention_layers, 1),
                recurrent_state=0,
            ),
            layout=replace(
                layout, attention_layers=1, expert_parameters=layout.expert_parameters // self.layers
            ),
        )

    def check_context(self, ctx_len: int | None) -> None:
        """Refuse a context that is longer than the model's own limit."""
        if ctx_len and self.max_context and ctx_len > self.max_context:
            raise InputError(
                f"ctx_len is {ctx_len}, but this model supports {self.max_context} "
                f"({self.context_limit_reason}). Give ctx_len={self.max_context} or less."
            )
