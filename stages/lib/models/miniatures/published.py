"""The names, shapes and dtypes under which a model's tensors are published."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from stages.lib.models.architecture import computed_tables, decoder_layers, tied_groups
from stages.lib.models.checkpoints.stored import DTYPES
from stages.lib.models.families.family import PublishedLayout
from stages.lib.models.miniatures.values import Distribution, Normal, distributions, matrix
from stages.lib.quantize.blocks import Shape

_INTEGERS = {torch.int64: "I64", torch.int32: "I32", torch.bool: "BOOL"}


@dataclass(frozen=True)
class Tensor:
    """A tensor to be written, with its values or the distribution that they are drawn from."""

    shape: Shape
    dtype: str
    values: Distribution | np.ndarray

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


def published_tensors(model: PreTrainedModel, layout: PublishedLayout) -> dict[str, Tensor]:
    """Return the tensors that a published checkpoint of the model holds, by their stored names."""
    state = model.state_dict()
    chosen: dict[str, Distribution | np.ndarray] = {**distributions(model), **computed_tables(model)}
    by_tensor = {id(state[name]): values for name, values in chosen.items()}
    # `state` keeps the tied copies alive, or a converted tensor could take the id of one.
    copies = {name for names in tied_groups(model) for name in names[1:]}
    own = {name: tensor for name, tensor in state.items() if name not in copies}
    stored = revert_weight_conversion(model, own) if layout.experts == "converted" else own
    tensors = {}
    for name, tensor in stored.items():
        shape = tuple(tensor.shape)
        # Conversion makes new tensors only by splitting and joining matrices or their biases.
        values = by_tensor.get(id(tensor), matrix(math.prod(shape[1:]) if len(shape) > 1 else 100))
        if layout.experts == "transposed" and ".experts." in name:
            shape = (shape[0], shape[2], shape[1])
        dtype = _INTEGERS.get(tensor.dtype, "F32" if name.endswith(layout.float32) else layout.dtype)
        tensors[name] = Tensor(shape, dtype, values)
    return tensors | (_draft_head(model, tensors, layout) if layout.draft_head else {})


def _draft_head(
    model: PreTrainedModel, tensors: dict[str, Tensor], layout: PublishedLayout
) -> dict[str, Tensor]:
    """Return Qwen's `mtp.*` tensors: a layer like the last, with separate experts, and what feeds it."""
    stack = decoder_layers(model)
    last = next(f"{name}." for name, module in model.named_modules() if module is stack[-1])
    hidden = model.config.get_text_config().hidden_size
    norm = Tensor((hidden,), layout.dtype, Normal(0.0, 0.2))
    head = {f"mtp.{name}.weight": norm for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    head["mtp.fc.weight"] = Tensor((hidden, 2 * hidden), layout.dtype, matrix(2 * hidden))
    for name, tensor in tensors.items():
        if name.startswith(last):
            head |= split_experts(f"mtp.layers.0.{name.removeprefix(last)}", tensor)
    return head


def split_experts(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return a matrix for each projection of each expert in a fused stack, and any other tensor as it is."""
    owner, _, leaf = name.rpartition(".")
    if not owner.endswith(".experts"):
        return {name: tensor}
    parts = leaf.split("_")[:-1]
    experts, rows, columns = tensor.shape
    each = replace(tensor, shape=(rows // len(parts), columns))
    return {f"{owner}.{expert}.{part}_proj.weight": each for expert in range(experts) for part in parts}
