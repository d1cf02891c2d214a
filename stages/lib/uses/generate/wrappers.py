"""These wrappers trace a language model and its vision tower, with the ports that QEfficient gives them."""

from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from stages.lib.ir.interface import HEAD_HIDDEN, LOOKAHEAD
from stages.lib.models.draft_head import HEAD, empty_head
from stages.lib.models.facts import Lookahead
from stages.lib.models.towers import (
    deepstack_layers,
    has_mrope,
    image_features,
    merge_size,
    patch_width,
    pools_grid,
    tower_layers,
    tower_of,
)
from stages.lib.tracing import patches
from stages.lib.tracing.patches import patch_grid, tower_attention
from stages.lib.tracing.patches.attention import Causal
from stages.lib.tracing.trace_graph import UntraceableError
from stages.lib.tracing.tracer import Tracer
from stages.lib.tracing.wrapper import Outputs, Wrapper


class DecoderWrapper(Wrapper):
    """Traces the language half, which gives the logits after each row's last token."""

    def __init__(
        self, model: Any, *, takes_images: bool = False, lookahead: dict[str, Any] | None = None
    ) -> None:
        super().__init__(model)
        self._trace = (
            partial(_text_with_images, lookahead=Lookahead(**lookahead) if lookahead else None)
            if takes_images
            else _text
        )

    def trace(self, tracer: Tracer) -> Outputs:
        return self._trace(tracer, self.model, tracer.marker("batch_size"), tracer.marker("seq_len"))


class HeadWrapper(Wrapper):
    """Traces the draft head. It takes each token with the model's final hidden state for the token before."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._head = empty_head(model)
        model.add_module(HEAD, self._head)
        patches.install(self._head)

    def layers(self) -> torch.nn.ModuleList:
        layers: torch.nn.ModuleList = self._head.layers
        return layers

    def trace(self, tracer: Tracer) -> Outputs:
        head, shape = self._head, (tracer.marker("batch_size"), tracer.marker("seq_len"))
        embeddings = head.embed_tokens(tracer.input("input_ids", shape, torch.int64))
        positions = tracer.input("position_ids", shape, torch.int64).clamp(min=0)
        hidden = head.layers[0](
            embeddings,
            tracer.input(HEAD_HIDDEN, embeddings.shape),
            position_embeddings=head.rotary_emb(embeddings, positions),
            attention_mask=Causal(0),
            position_ids=positions,
            cache=None,
        )
        return {"logits": head.shared_head(_last_token(tracer, hidden))}


class EncoderWrapper(Wrapper):
    """Traces the vision tower. `tile` is the shape of the one size of image that it takes, if it has one."""

    def __init__(self, model: Any, *, tile: tuple[int, ...] | None = None) -> None:
        super().__init__(model)
        self._tile, self.dimensions = tile, () if tile else (None, "vision_size")
        tower_attention.install(tower_of(model))

    def layers(self) -> torch.nn.ModuleList:
        return tower_layers(self.model)

    def trace(self, tracer: Tracer) -> Outputs:
        if self._tile:
            return _tile_tower(tracer, self.model, self._tile)
        return _patch_tower(tracer, self.model, tracer.marker("vision_size"))

    def name_dimensions(self, graph: ir.Graph) -> None:
        """Name those that a specialization fixes. A tower of tiles has only its batch, which is always 1."""
        pixels: list[Any] = ["batch_size", *self._tile[-3:]] if self._tile else ["grid_height", "grid_width"]
        graph.inputs[0].shape = ir.Shape(pixels)
        for value in graph.outputs:
            assert value.shape is not None
            layers = ["num_feature_layers"] * (len(value.shape) - 3)
            tokens = value.shape[-2] if self._tile else "vision_size"
            value.shape = ir.Shape([*layers, "batch_size", tokens, value.shape[-1]])


def _text(tracer: Tracer, model: Any, batch: int, length: int) -> Outputs:
    """Trace a language model that takes only tokens."""
    ids = tracer.input("input_ids", (batch, length), torch.int64)
    positions = tracer.input("position_ids", (batch, length), torch.int64)
    return {"logits": _logits(tracer, model, ids, positions)}


def _text_with_images(
    tracer: Tracer, model: Any, batch: int, length: int, lookahead: Lookahead | None
) -> Outputs:
    """Trace a language half in which a tower's features take the place of the image tokens.

    The model is run on text alone, and the features are put into the embeddings that it hands its decoder.
    """
    decoder, depth = model.get_decoder(), deepstack_layers(model.config)
    width = model.get_input_embeddings().embedding_dim
    ids = tracer.input("input_ids", (batch, length), torch.int64)
    images = tracer.port("vision_embeds", ("vision_batch_size", "vision_size", width))
    deep = depth and tracer.port("deepstack_features", ("num_feature_layers", *images.shape))
    rows = (4,) if has_mrope(model) else ()
    positions = tracer.input("position_ids", (*rows, batch, length), torch.int64)
    first = tracer.input("image_idx", (1, 1), torch.int64)
    if lookahead:
        tracer.input(LOOKAHEAD, (batch, length), torch.int64)

    found = tracer.kernel("ImageRows", ids, first, token=model.config.image_token_id, outputs=3)
    is_image = tracer.tensor(found[0], (batch, length, 1), torch.bool)

    def spread(features: Any) -> Tensor:
        rows = tracer.graph.op.Reshape(features, [-1, width])
        return tracer.tensor(tracer.graph.op.Gather(rows, found[1]), (batch, length, width))

    def add_images(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        kwargs["inputs_embeds"] = torch.where(is_image, spread(images), kwargs["inputs_embeds"])
        if depth:
            by_layer = [spread(tracer.graph.op.Gather(deep, layer)) for layer in range(depth)]
            kwargs |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": by_layer}
        if lookahead:  # A decoder hands its further keywords on to each layer's attention.
            kwargs["lookahead"] = lookahead
        return args, kwargs

    decoder._deepstack_process = lambda hidden, mask, features: hidden + torch.where(mask, features, 0.0)
    with decoder.register_forward_pre_hook(add_images, with_kwargs=True):
        logits = _logits(tracer, model, ids, positions)
    return {"logits": logits, "image_idx_output": tracer.tensor(found[2], (1, 1), torch.int64)}


def _patch_tower(tracer: Tracer, model: Any, length: int) -> Outputs:
    """Trace a tower that takes a grid of patches of any size, on one image that becomes `length` tokens."""
    tower = tower_of(model)
    merge, width = merge_size(tower.config), patch_width(tower.config)
    pixels = tracer.input("pixel_values", (length * merge**2, width))
    tracer.port("image_grid_thw", ("batch_size", "time", "grid_h", "grid_w"), torch.int64)
    if pools_grid(model):
        with patch_grid.pooled_tower(tower, len(pixels)) as positions:
            return _tower_outputs(
                model.base_model.get_image_features(pixels[None], positions, return_dict=True)
            )
    # Kernels read the size from that input. What is left to read from this grid is the number of patches.
    one_column = torch.tensor([[1, length * merge, merge]])
    return _tower_outputs(model.base_model.get_image_features(pixels, one_column, return_dict=True))


def _tile_tower(tracer: Tracer, model: Any, tile: tuple[int, ...]) -> Outputs:
    """Trace a tower that takes one size of image, on one such tile.

    A model may look at its tiles' values, to drop those that only pad a batch. So it is given an example,
    which the graph's input replaces where it reaches the tower.
    """
    pixels = tracer.input("pixel_values", (1, *tile[-3:]))
    with tracer.paused():
        example = torch.linspace(-1, 1, pixels.numel()).view(tile)

    def swap(item: Tensor) -> Tensor:
        with tracer.paused():
            is_example = not item.is_meta and torch.equal(item, example.view(pixels.shape))
        return pixels if is_example else item

    def take_input(_: Any, *arguments: Any) -> Any:
        return pytree.tree_map_only(Tensor, swap, arguments)

    with tower_of(model).register_forward_pre_hook(take_input, with_kwargs=True):
        outputs = _tower_outputs(model.base_model.get_image_features(example, return_dict=True))
    if not tracer.graph.get(pixels).uses():
        raise UntraceableError("it changes the pixels before they reach its vision tower")
    return outputs


def _tower_outputs(result: Any) -> Outputs:
    return {name: features.unsqueeze(-3) for name, features in image_features(result).items()}


def _logits(tracer: Tracer, model: Any, ids: Tensor, positions: Tensor) -> Tensor:
    inputs = {"input_ids": ids, "position_ids": positions.clamp(min=0), **_unpadded(tracer, *ids.shape)}
    head, decoder = model.get_output_embeddings(), model.get_decoder()

    def unmasked(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """PaliGemma makes a causal mask for a decoder that makes its own from what it is given."""
        is_made = isinstance(mask := kwargs.get("attention_mask"), Causal) and mask.window == 0
        return args, kwargs | {"attention_mask": inputs["attention_mask"]} if is_made else kwargs

    with (
        decoder.register_forward_pre_hook(unmasked, with_kwargs=True),
        head.register_forward_pre_hook(lambda _, args: (_last_token(tracer, args[0]),)),
    ):
        return model(**inputs).logits


def _unpadded(tracer: Tracer, batch: int, length: int) -> dict[str, Any]:
    """Return arguments that tell the model that it has no padding and no cache, which the kernels handle."""
    with tracer.paused():
        return {"attention_mask": torch.ones((), dtype=torch.long).expand(batch, length), "use_cache": False}


def _last_token(tracer: Tracer, hidden: Tensor) -> Tensor:
    return tracer.tensor(tracer.kernel("LastToken", hidden), (len(hidden), 1, hidden.shape[-1]))
