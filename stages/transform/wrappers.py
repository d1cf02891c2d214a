"""A wrapper declares a program's inputs and outputs around a call of transformers' own model."""

from typing import Any

import torch
from torch import Tensor

from stages.transform.tracer import Tracer

Outputs = dict[str, Tensor]


def text(tracer: Tracer, model: Any, batch: int, length: int) -> Outputs:
    """Trace a language model that takes only tokens."""
    ids = tracer.input("input_ids", (batch, length), torch.int64)
    positions = tracer.input("position_ids", (batch, length), torch.int64)
    inputs = {"input_ids": ids, "position_ids": positions.clamp(min=0), **_unpadded(tracer, batch, length)}
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, args: (_last_token(tracer, args[0]),)):
        if hasattr(model.base_model, "visual"):
            return {"logits": head(model.base_model.language_model(**inputs).last_hidden_state)}
        return {"logits": model(**inputs).logits}


def text_with_images(tracer: Tracer, model: Any, batch: int, length: int) -> Outputs:
    """Trace a language half in which a tower's features take the place of the image tokens."""
    decoder, tower = model.base_model.language_model, model.base_model.visual
    width = decoder.config.hidden_size
    depth = len(getattr(tower, "deepstack_visual_indexes", ()))
    ids = tracer.input("input_ids", (batch, length), torch.int64)
    images = tracer.port("vision_embeds", ("vision_batch_size", "vision_size", width))
    deep = depth and tracer.port("deepstack_features", ("num_feature_layers", *images.shape))
    positions = tracer.input("position_ids", (4, batch, length), torch.int64)
    first = tracer.input("image_idx", (1, 1), torch.int64)

    found = tracer.kernel("ImageRows", ids, first, token=model.config.image_token_id, outputs=3)
    is_image = tracer.tensor(found[0], (batch, length, 1), torch.bool)

    def spread(features: Any) -> Tensor:
        rows = tracer.graph.op.Reshape(features, [-1, width])
        return tracer.tensor(tracer.graph.op.Gather(rows, found[1]), (batch, length, width))

    extra: dict[str, Any] = {}
    if depth:
        decoder._deepstack_process = lambda hidden, mask, features: hidden + torch.where(mask, features, 0.0)
        by_layer = [spread(tracer.graph.op.Gather(deep, layer)) for layer in range(depth)]
        extra = {"visual_pos_masks": is_image, "deepstack_visual_embeds": by_layer}
    if getattr(decoder.config, "ple_layer_ids", None):
        extra["ple_input_ids"] = ids
    hidden = decoder(
        inputs_embeds=torch.where(is_image, spread(images), decoder.embed_tokens(ids)),
        position_ids=positions.clamp(min=0),
        **_unpadded(tracer, batch, length),
        **extra,
    ).last_hidden_state
    return {
        "logits": model.lm_head(_last_token(tracer, hidden)),
        "image_idx_output": tracer.tensor(found[2], (1, 1), torch.int64),
    }


def vision(tracer: Tracer, model: Any, batch: int, length: int) -> Outputs:
    """Trace the tower on one image, which becomes `length` tokens."""
    tower = model.base_model.visual
    patches = length * tower.spatial_merge_unit
    pixels = tracer.input("pixel_values", (patches, tower.patch_embed.proj.weight.shape[1:].numel()))
    grid = tracer.port("image_grid_thw", ("batch_size", "time", "grid_h", "grid_w"), torch.int64)
    positions, corners, corner_weights = tracer.kernel(
        "PatchGrid", grid, merge=tower.spatial_merge_size, side=tower.num_grid_per_side, outputs=3
    )
    result = tower(
        pixels,
        grid_thw=None,
        position_ids=tracer.tensor(positions, (patches, 2), torch.int64),
        interp_indices=tracer.tensor(corners, (patches, 4), torch.int64),
        interp_weights=tracer.tensor(corner_weights, (patches, 4)),
        cu_seqlens=torch.tensor([0, 1]),
    )
    outputs = {"vision_embeds": result.pooler_output[None]}
    if features := getattr(result, "deepstack_features", None):
        outputs["deepstack_features"] = torch.stack(features)[:, None]
    return outputs


def _unpadded(tracer: Tracer, batch: int, length: int) -> dict[str, Any]:
    """Return arguments that tell the model that it has no padding and no cache, which the kernels handle."""
    with tracer.paused():
        return {"attention_mask": torch.ones((), dtype=torch.long).expand(batch, length), "use_cache": False}


def _last_token(tracer: Tracer, hidden: Tensor) -> Tensor:
    return tracer.tensor(tracer.kernel("LastToken", hidden), (len(hidden), 1, hidden.shape[-1]))
