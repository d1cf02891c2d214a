"""Map a checkpoint's tensors to the parameters of transformers' model.

transformers' own conversion rules come first, applied to pieces instead of tensors. What they leave
unfilled is sought in the other known layouts.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from transformers import PreTrainedModel
from transformers import core_model_loading as rules
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints.packings import Integers
from stages.lib.models.checkpoints.pieces import Piece, Rows, Transposed
from stages.lib.quantize.blocks import Shape
from stages.load.layouts import from_other_layout, joined, orient_experts, stack_experts

# Training wrappers and re-saves put these before a name.
_WRAPPERS = ("model", "language_model", "module", "_orig_mod", "base_model", "transformer")


@dataclass(frozen=True)
class Assignment:
    """What became of a checkpoint's tensors."""

    pieces: dict[str, Piece]
    """The piece that fills each parameter, by the parameter's name."""
    unused: list[str]
    """The stored names that no parameter takes."""


def bare(name: str) -> str:
    """Return a name without the prefixes of wrappers."""
    head, dot, rest = name.partition(".")
    while dot and head in _WRAPPERS:
        name = rest
        head, dot, rest = name.partition(".")
    return name


def assign_tensors(model: PreTrainedModel, tensors: Mapping[str, Piece]) -> Assignment:
    """Give each of the model's parameters the stored tensors that make it up."""
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    renamer = Renamer(model, shapes)
    groups: dict[str, dict[str | None, dict[str, Piece]]] = defaultdict(lambda: defaultdict(dict))
    spare: dict[str, str] = {}
    for name in sorted(tensors, key=rules.dot_natural_key):
        if found := renamer.find(name):
            groups[found[0]][found[1]][name] = tensors[name]
        else:
            spare[name] = bare(name)

    pieces: dict[str, Piece] = {}
    for target, group in groups.items():
        if None not in group:
            pieces |= _convert(target, group, renamer.converters[str(next(iter(group)))], shapes)
        elif len(names := [name for members in group.values() for name in members]) > 1:
            raise InputError(f"The checkpoint stores {target} twice: as {names[0]} and {names[1]}. Keep one.")
        else:
            pieces[target] = tensors[names[0]]

    for name, own in pieces.items():
        # GPT-2 keeps its matrices as [in, out], but a quantiser packs them like any linear layer's.
        if isinstance(own, Integers) and isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D):
            pieces[name] = Transposed(own)

    others = {short: tensors[name] for name, short in spare.items()}
    used: set[str] = set()
    for name in shapes.keys() - pieces.keys():
        if piece := from_other_layout(bare(name), shapes[name], model.config.get_text_config(), others, used):
            pieces[name] = piece
    return Assignment(orient_experts(pieces, shapes), [name for name in spare if spare[name] not in used])


class Renamer:
    """Finds the parameter that a stored name stands for."""

    def __init__(self, model: PreTrainedModel, shapes: dict[str, Shape]) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in transforms if isinstance(rule, rules.WeightRenaming)]
        self._converters = [rule for rule in transforms if isinstance(rule, rules.WeightConverter)]
        self.converters = {pattern: rule for rule in self._converters for pattern in rule.source_patterns}
        self._base, self._shapes = model.base_model_prefix, shapes
        self._prefixes = sorted({name.removesuffix(bare(name)) for name in shapes})

    def find(self, name: str) -> tuple[str, str | None] | None:
        """Return the parameter that a stored tensor goes into, and its converter's pattern if it has one."""
        for spelling in dict.fromkeys([name, *(prefix + bare(name) for prefix in self._prefixes)]):
            target, pattern = rules.rename_source_key(
                spelling, self._renamings, self._converters, self._base, self._shapes
            )
            if target in self._shapes:
                return target, pattern
            if spelling in self._shapes:
                return spelling, None
        return None


def _numbered(target: str, experts: Mapping[str, Piece]) -> list[Piece]:
    for expected, name in enumerate(experts):
        if [part for part in name.split(".") if part.isdecimal()][-1:] != [str(expected)]:
            raise InputError(f"The checkpoint lacks expert {expected} of {target}. Download it again.")
    return list(experts.values())


def _convert(
    target: str, group: Mapping[str | None, dict[str, Piece]], rule: Any, shapes: dict[str, Shape]
) -> dict[str, Piece]:
    sources = [group[pattern] for pattern in rule.source_patterns if pattern in group]
    parts = [piece for source in sources for piece in source.values()]
    match rule.operations:
        case [rules.MergeModulelist(dim=0)] | [rules.MergeModulelist(dim=0), rules.Concatenate(dim=1)]:
            return {target: stack_experts(target, [_numbered(target, source) for source in sources])}
        case [rules.Concatenate(dim=0)]:
            return {target: joined(target, parts)}
        case [rules.Transpose(check_dims=True)] if len(parts) == 1:
            return {target: parts[0]}  # `orient_experts` also gets square matrices right.
        case [rules.Transpose(dim0=first, dim1=second)] if len(parts) == 1 and {first, second} == {
            len(parts[0].shape) - 2,
            len(parts[0].shape) - 1,
        }:
            return {target: Transposed(parts[0])}
        case [rules.Split(dim=0) | rules.Chunk(dim=0, num_shards_attribute=None)] if len(parts) == 1:
            names = [target.replace(rule.target_patterns[0], pattern) for pattern in rule.target_patterns]
            stops = list(accumulate(shapes[name][0] for name in names))
            if parts[0].shape[:1] != (stops[-1],):
                raise InputError(
                    f"The tensor that holds {target} should have {stops[-1]} rows. Check the config."
                )
            spans = zip(names, [0, *stops], stops, strict=False)
            return {name: Rows(parts[0], start, stop) for name, start, stop in spans}
    steps = " and ".join(type(operation).__name__ for operation in rule.operations)
    raise UnsupportedError(
        f"The stored form of {target} needs transformers' {steps}, which cannot be streamed. "
        "Save the model again with save_original_format=False."
    )
