"""Maps a checkpoint's `mtp.*` tensors to the parameters of transformers' draft head."""

from collections.abc import Mapping

from transformers import PreTrainedModel

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints.pieces import Piece
from stages.lib.models.draft_head import HEAD, empty_head, one_layer_model
from stages.lib.models.families import family_of
from stages.load.names import assign_tensors, bare

_AROUND_THE_LAYER = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "post_norm",
}
_LAYER = "layers.0."


def head_pieces(
    model: PreTrainedModel, unused: Mapping[str, Piece], *, is_cut: bool
) -> tuple[dict[str, Piece], list[str]]:
    """Return the head's parameters, or else a note on why it is set aside. It is never a reason to fail."""
    stored = {
        bare(name).removeprefix(f"{HEAD}."): piece
        for name, piece in unused.items()
        if bare(name).startswith(f"{HEAD}.")
    }
    if not stored:
        return {}, []
    reason = (
        "model.layers has cut the model" if is_cut else "its form is not supported for this type of model"
    )
    if not is_cut and family_of(model.config.model_type).layout.draft_head:
        try:
            return _assigned(model, stored), []
        except (InputError, UnsupportedError):
            reason = "it lacks a tensor, or has one of another shape than the config implies"
    return {}, [f"Set aside the draft head for speculative decoding ({len(stored)} mtp.* tensors): {reason}."]


def _assigned(model: PreTrainedModel, stored: Mapping[str, Piece]) -> dict[str, Piece]:
    """The layer is read as a model's own would be, so its experts may be fused or not."""
    layer = {f"model.{name}": piece for name, piece in stored.items() if name.startswith(_LAYER)}
    assigned = assign_tensors(one_layer_model(model), layer).pieces
    found = {f"mtp_block.{bare(name).removeprefix(_LAYER)}": piece for name, piece in assigned.items()}
    for published, own in _AROUND_THE_LAYER.items():
        if piece := stored.get(f"{published}.weight"):
            found[f"{own}.weight"] = piece
    expected = {
        name: tuple(tensor.shape) for name, tensor in empty_head(model).layers[0].state_dict().items()
    }
    if {name: piece.shape for name, piece in found.items()} != expected:
        raise InputError("The draft head is not whole.")
    return {f"{HEAD}.{_LAYER}{name}": piece for name, piece in found.items()}
