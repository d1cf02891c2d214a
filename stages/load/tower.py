"""Finds out whether a checkpoint's vision tower can be built, and what it takes and gives."""

import inspect
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL import Image
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PreTrainedConfig, PreTrainedModel

from stages.errors import InputError
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.models.config import one_line
from stages.lib.models.facts import TOKENIZER_FOLDER, Tile, VisionFacts
from stages.lib.models.families import family_of
from stages.lib.models.image_processors import TileProcessor, Tiles
from stages.lib.models.towers import deepstack_layers, image_features, merge_size, pools_grid, takes_grid
from stages.load.tokenizer import image_settings, write_tokenizer
from stages.progress import Progress

_TRIAL_SIZES = ((96, 32), (32, 64))
_TOKEN_BUDGET = 280
"""This is the default of Gemma 4's processor."""


class NoTowerError(Exception):
    """The tower cannot be built. The message is a clause that says why."""


def tower_facts(
    model: PreTrainedModel,
    checkpoint: Checkpoint,
    published: dict[str, Any],
    progress: Progress,
    *,
    is_stored: bool,
    is_demanded: bool,
) -> VisionFacts:
    """Return the facts of the model's tower. One that is not known to validate is tried only on demand."""
    config: Any = model.config
    name = f"the vision tower of {config.model_type}"
    if (tower := getattr(config, "vision_config", None)) is None:
        raise NoTowerError("the model has no vision tower")
    if not hasattr(model.base_model, "get_image_features") or not hasattr(config, "image_token_id"):
        raise NoTowerError(f"{name} is not supported: its features do not take the place of image tokens")
    family, text = family_of(config.model_type), config.get_text_config()
    if not family.lookahead and "block_sequence_ids" in inspect.getsource(
        inspect.getmodule(model) or type(model)
    ):
        raise NoTowerError(f"{name} is not supported: image tokens attend to later ones in the language half")
    is_known = family.tower and (not family.encoders or tower.model_type in family.encoders)
    if not is_known and not is_demanded:
        raise NoTowerError(
            f"{name} ({tower.model_type}) is not known to validate. model.vision=true tries it"
        )
    if not (settings := image_settings(checkpoint, progress)):
        raise NoTowerError("the checkpoint has no preprocessor_config.json")
    if not is_stored:
        raise NoTowerError("the checkpoint lacks weights of its vision tower")
    tile = (
        None
        if takes_grid(model) or pools_grid(model)
        else _tile(model, _trials(config, checkpoint, published, progress))
    )
    if tile and not is_demanded and tile.shape[-1] != _side(tower.image_size):
        raise NoTowerError("the checkpoint's processor makes tiles that are not of its tower's image_size")
    lookahead, window = (
        family.lookahead(text) if family.lookahead else None,
        getattr(text, "sliding_window", None),
    )
    if lookahead and lookahead.within == "prompt" and tile and window and tile.tokens >= window:
        raise NoTowerError(f"{name} is not supported: an image has more tokens than the sliding window")
    try:
        return VisionFacts(
            patch_size=_side(tower.patch_size),
            temporal_patch_size=1 if tile else getattr(tower, "temporal_patch_size", 1),
            merge_size=1 if tile else merge_size(tower),
            deepstack_layers=deepstack_layers(config),
            image_token_id=config.image_token_id,
            start_token_id=getattr(config, "vision_start_token_id", None),
            end_token_id=getattr(config, "vision_end_token_id", None),
            tile=tile,
            video_token_id=config.video_token_id if family.video else None,
            token_budget=(settings.get("max_soft_tokens") or _TOKEN_BUDGET) if pools_grid(model) else None,
            lookahead=lookahead,
        )
    except AttributeError as error:
        raise NoTowerError(f"{name} is not supported: its config has no {error.name}") from error


def _side(size: Any) -> int:
    return int(size if isinstance(size, int) else size[0])


def _trials(
    config: PreTrainedConfig, checkpoint: Checkpoint, published: dict[str, Any], progress: Progress
) -> list[Tiles]:
    """Return the tokens and pixels that the checkpoint's processor makes of images of two shapes."""
    with TemporaryDirectory() as scratch:
        write_tokenizer(folder := Path(scratch, TOKENIZER_FOLDER), checkpoint, published, progress)
        try:
            processor = TileProcessor(folder, config, split=False)
            return [processor(Image.new("RGB", size, "red")) for size in _TRIAL_SIZES]
        except InputError as error:
            sentence = str(error).replace(str(folder), folder.name)
            raise NoTowerError(sentence[0].lower() + sentence[1:].rstrip(".")) from error


def _tile(model: Any, trials: list[Tiles]) -> Tile:
    """Return the tile, if the processor and the tower agree on it."""
    (ids, pixels, _), (_, other, _) = trials
    if pixels.shape != other.shape or pixels.ndim < 4 or set(pixels.shape[:-3]) != {1}:
        raise NoTowerError("the checkpoint's processor gives neither a grid of patches nor tiles of one size")
    try:
        with _ShapesOnly():
            result = model.base_model.get_image_features(torch.from_numpy(pixels), return_dict=True)
        tokens = len(image_features(result)["vision_embeds"])
    except Exception as error:  # A model raises whatever an input that does not suit it happens to cause.
        raise NoTowerError(
            f"its vision tower does not take the processor's tile ({one_line(error)})"
        ) from error
    if (given := ids.count(model.config.image_token_id)) != tokens:
        raise NoTowerError(
            f"the checkpoint's processor gives a tile {given} image tokens, but its tower {tokens}"
        )
    if max(ids) >= model.get_input_embeddings().num_embeddings:
        raise NoTowerError("the checkpoint's processor marks an image with a token that the model lacks")
    return Tile(pixels.shape, tokens)


class _ShapesOnly(TorchDispatchMode):
    """Lets a model without weights take real inputs. Whatever meets a weight keeps only its shape."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = (args, kwargs or {})
        if pytree.tree_any_only(torch.Tensor, lambda tensor: tensor.is_meta, arguments):
            arguments = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), arguments)
        else:  # A mask that is moved to the weights' device keeps its values.
            arguments = pytree.tree_map_only(torch.device, lambda _: torch.device("cpu"), arguments)
        return func(*arguments[0], **arguments[1])
