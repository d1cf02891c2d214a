"""Account for every parameter and every stored tensor."""

import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np
from transformers import PreTrainedModel

from stages.errors import InputError
from stages.lib.models.architecture import computed_tables, tied_groups
from stages.lib.models.checkpoints.pieces import Piece
from stages.lib.models.checkpoints.stored import ReadInto
from stages.lib.models.draft_head import HEAD
from stages.load.names import bare

# These are masks and tables that older releases of transformers saved, and that models now compute.
_COMPUTED = r"(rotary_emb\.inv_freq|position_ids|\.(attn|attention)\.(masked_bias|bias|causal_mask))$"
_ADDED_TERM = re.compile(r"(.+?)\.(bias|lora_.+)")
_COMPARED_ELEMENTS = 1 << 22


def breaks_ties(model: PreTrainedModel, pieces: Mapping[str, Piece], read_into: ReadInto) -> bool:
    """Return whether the checkpoint stores different values for parameters that the config ties."""
    stored = ([pieces[name] for name in names if name in pieces] for names in tied_groups(model))
    return any(not _equal(group[0], other, read_into) for group in stored for other in group[1:])


def complete(
    model: PreTrainedModel, pieces: Mapping[str, Piece], optional: Collection[str]
) -> dict[str, Piece]:
    """Return a piece of the right shape for every parameter. Only those in `optional` may be absent."""
    whole = dict(pieces)
    for names in tied_groups(model):
        if stored := [pieces[name] for name in names if name in pieces]:
            whole |= dict.fromkeys(names, stored[0])
    expected = model.state_dict()
    if absent := [name for name in expected if name not in whole and name not in optional]:
        raise InputError(
            f"The checkpoint lacks {summary(absent)} that {type(model).__name__} needs. "
            "Check that config.json belongs to these weights."
        )
    for name, piece in whole.items():
        if piece.shape != (shape := tuple(expected[name].shape)):
            raise InputError(
                f"{name} is stored as {list(piece.shape)}, but the config implies {list(shape)}. "
                "Check that config.json belongs to these weights."
            )
    return whole


def check_computed_tables(model: PreTrainedModel, pieces: Mapping[str, Piece], read_into: ReadInto) -> None:
    """Refuse a checkpoint that stores other values than the config gives, since a graph takes the latter."""
    for name, table in computed_tables(model).items():
        if not np.array_equal(pieces[name].read(read_into), table.astype(np.float32)):
            raise InputError(
                f"The stored {name} is not the one that the config implies. "
                "Check that config.json belongs to these weights."
            )


def refuse_lost_terms(model: PreTrainedModel, unused: Mapping[str, Piece], read_into: ReadInto) -> None:
    """Refuse a bias or a LoRA factor that no parameter took, if it belongs to one of the model's modules.

    The model that was saved added these terms, so without them this would be another model. Zeros add
    nothing, and AutoGPTQ stores them as the bias of every layer.
    """
    modules = {bare(name).removesuffix(".weight") for name in model.state_dict()}
    lost = [
        name
        for name, piece in unused.items()
        if (term := _ADDED_TERM.fullmatch(bare(name))) and term[1] in modules and piece.read(read_into).any()
    ]
    if lost:
        raise InputError(
            f"The checkpoint has {summary(lost)} that {type(model).__name__} would leave out, which changes "
            "its answers. For a bias, turn on its setting in config.json, such as attention_bias. "
            "For LoRA's factors, merge them first, or save them as an adapter."
        )


def leftover_notes(model: PreTrainedModel, unused: Iterable[str], layers: int | None) -> list[str]:
    """Return notes on the stored tensors that no parameter took. `layers` is set if the model was cut."""
    computed = re.compile("|".join([_COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())]))
    left = [
        name
        for name in unused
        if not (bare(name).startswith(f"{HEAD}.") or computed.search(name) or is_of_cut_layer(name, layers))
    ]
    return [f"Left over in the checkpoint, and not used: {summary(left)}."] if left else []


def duplicate_notes(names: list[str]) -> list[str]:
    note = f"Stored in more than one shard, and read from the one that the index names: {summary(names)}."
    return [note] if names else []


def is_of_cut_layer(name: str, layers: int | None) -> bool:
    """Return whether a tensor belongs to a layer past the first `layers`, which are all that is kept."""
    index = re.search(r"\.(\d+)\.", name)
    return bool(layers and index and int(index[1]) >= layers)


def summary(names: list[str]) -> str:
    """Return how many tensors there are, with the first few names."""
    shown = ", ".join(name[:200] if name.isprintable() else ascii(name[:200]) for name in names[:3])
    return f"{len(names)} tensor{'s' * (len(names) > 1)} ({shown}{', ...' * (len(names) > 3)})"


def _equal(first: Piece, second: Piece, read_into: ReadInto) -> bool:
    if first == second or first.shape != second.shape:
        return first == second
    step = max(1, _COMPARED_ELEMENTS // int(np.prod(first.shape[1:])))
    return all(
        np.array_equal(first.read(read_into, row, row + step), second.read(read_into, row, row + step))
        for row in range(0, first.shape[0] if first.shape else 1, step)
    )
