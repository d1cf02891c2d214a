"""Finds the parameter that a pair of LoRA factors adds to, and checks that they fit it."""

import math
import re
from dataclasses import dataclass, replace

from transformers import PreTrainedModel
from transformers import core_model_loading as rules
from transformers.pytorch_utils import Conv1D

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints.files import ADAPTER_CONFIG
from stages.lib.models.checkpoints.updates import AddedBias, LowRank, Update
from stages.lib.quantize.blocks import Shape
from stages.load.adapter_config import LoraConfig, misfit
from stages.load.adapter_tensors import LoraModule
from stages.load.names import Renamer, bare


@dataclass(frozen=True)
class _Target:
    """The matrix that a pair of factors adds to, or each matrix of a stack."""

    parameter: str
    shape: Shape
    key: str
    """The name that rank and alpha patterns are matched against."""
    transposed: bool = False
    experts: int | None = None
    """This is set if the factors hold those of a whole stack."""
    expert: int | None = None
    first_row: int = 0

    def factor_shapes(self, rank: int) -> tuple[Shape, Shape]:
        outputs, inputs, *kernel = self.shape[::-1] if self.transposed else self.shape
        rank *= self.experts or 1
        return (rank, inputs, *kernel), (outputs, rank, *[1] * len(kernel))


class LoraTargets:
    """`shapes` are those of the model's parameters, in their order and with the adapter's vocabulary."""

    def __init__(self, model: PreTrainedModel, shapes: dict[str, Shape], config: LoraConfig) -> None:
        self._model, self._shapes, self._config = model, shapes, config
        self._renamer = Renamer(model, shapes)

    def updates(self, modules: list[LoraModule]) -> list[dict[str, Update]]:
        """Return each module's update of each parameter, or nothing if the model has no such module."""
        found = [(module, self._target(module)) for module in modules]
        if stacks := [(module, target) for module, target in found if target and target.experts]:
            transposed = self._transposes_experts(stacks)
            found = [(m, replace(t, transposed=transposed) if t and t.experts else t) for m, t in found]
        return [self._updates(module, target) if target else {} for module, target in found]

    def _transposes_experts(self, stacks: list[tuple[LoraModule, _Target]]) -> bool:
        """Return whether the factors of fused experts multiply to the transposes of their matrices.

        That depends on the releases of peft and transformers that trained them. Any matrix that is not
        square shows it for all. Only if there is none does the version of peft decide.
        """
        for module, target in stacks:
            a, b = module.tensors.get("A"), module.tensors.get("B")
            if a and b and len(set(target.shape)) == 2:
                product = (*b.shape[:1], *a.shape[-1:])
                if product in (target.shape, target.shape[::-1]):
                    return product != target.shape
        transposed = self._config.transposes_experts(self._is_transposed(stacks[0][1].parameter))
        if transposed is None:
            raise UnsupportedError(
                f"The factors of {stacks[0][1].key} could lie either way round, since peft "
                f"{self._config.peft_version:.40} wrote both. Set peft_version in {ADAPTER_CONFIG} to the "
                "release that gives the adapter's right answers, or merge it with the peft that trained it."
            )
        return transposed

    def _updates(self, module: LoraModule, target: _Target) -> dict[str, Update]:
        updates: dict[str, Update] = {target.parameter: _low_rank(module, target, self._config)}
        if bias := module.tensors.get("B.bias"):
            name = f"{target.parameter.removesuffix('.weight')}.bias"
            if self._shapes.get(name) != bias.shape:
                raise UnsupportedError(
                    f"The adapter adds a bias to {module.name} (lora_bias), which has none of that shape to "
                    "merge it into. Train it without lora_bias."
                )
            updates[name] = AddedBias(bias, self._config.scale(target.key))
        return updates

    def _target(self, module: LoraModule) -> _Target | None:
        if targets := self._targeted_parameters(module.name):
            if module.depth >= len(targets):
                raise misfit(f"it has more factors for {module.name} than target_parameters names")
            return targets[-1 - module.depth]
        if module.depth or not (found := self._renamer.find(f"{module.name}.weight")):
            return None
        name, pattern = found
        if pattern and bare(name) != bare(f"{module.name}.weight"):
            return self._one_expert(module.name, name, pattern)
        transposed = isinstance(self._owner(name), Conv1D) or "embedding_A" in module.tensors
        return _Target(name, self._shapes[name], module.name, transposed)

    def _targeted_parameters(self, module: str) -> list[_Target]:
        """Return those of a module's parameters that the config names, in the order that peft wraps them."""
        targets = []
        for leaf in self._config.targeted_parameters(module):
            if found := self._renamer.find(key := f"{module}.{leaf}"):
                name, shape = found[0], self._shapes[found[0]]
                if len(shape) == 3:
                    targets.append(_Target(name, shape[1:], key, experts=shape[0]))
                else:
                    targets.append(_Target(name, shape, key))
        return sorted(targets, key=lambda target: list(self._shapes).index(target.parameter))

    def _one_expert(self, module: str, name: str, pattern: str) -> _Target:
        """Return the rows of fused experts that were a module of their own before transformers 5."""
        rule, number = self._renamer.converters[pattern], re.search(r"\.(\d+)\.\w+$", module)
        match rule.operations:
            case [rules.MergeModulelist(dim=0)] if number and not self._is_transposed(name):
                parts = [pattern]
            case [rules.MergeModulelist(dim=0), rules.Concatenate(dim=1)] if number:
                parts = list(rule.source_patterns)
            case _:
                raise UnsupportedError(
                    f"The adapter changes {module:.200}, which transformers now stores as part of {name}. "
                    "Merge it with the transformers and peft that trained it, and build the result."
                )
        experts, rows, columns = self._shapes[name]
        if (expert := int(number[1])) >= experts:
            raise misfit(f"it changes {module}, and the model has {experts} experts")
        rows //= len(parts)
        return _Target(name, (rows, columns), module, expert=expert, first_row=parts.index(pattern) * rows)

    def _owner(self, parameter: str) -> object:
        return self._model.get_submodule(parameter.rpartition(".")[0])

    def _is_transposed(self, experts: str) -> bool:
        return bool(getattr(self._owner(experts), "is_transposed", False))


def _low_rank(module: LoraModule, target: _Target, config: LoraConfig) -> LowRank:
    tensors = module.tensors
    pair = ("embedding_A", "embedding_B") if "embedding_A" in tensors else ("A", "B")
    needed = {*pair, "magnitude_vector"} if config.use_dora else {*pair}
    if absent := needed - tensors.keys():
        raise InputError(f"The adapter lacks lora_{min(absent)} of {module.name}. Save it again with peft.")
    if extra := tensors.keys() - needed - {"B.bias"}:
        raise InputError(
            f"The adapter has lora_{min(extra)} of {module.name}, which its config does not account for. "
            "Save it again with peft."
        )
    if len(target.shape) < 2 or (len(target.shape) > 2 and target.transposed):
        raise misfit(f"it has factors for {target.parameter}, which is no matrix")
    a, b, rank = tensors[pair[0]], tensors[pair[1]], config.rank(target.key)
    if (a.shape, b.shape) != (expected := target.factor_shapes(rank)):
        raise misfit(
            f"its factors for {target.key} are {list(a.shape)} and {list(b.shape)}, but with rank {rank} "
            f"the model needs {list(expected[0])} and {list(expected[1])}"
        )
    magnitudes = tensors.get("magnitude_vector")
    if magnitudes and (target.experts or math.prod(magnitudes.shape) != b.shape[0]):
        raise misfit(f"its DoRA magnitudes for {target.key} are not one for each output")
    scale = config.scale(target.key)
    return LowRank(a, b, scale, target.transposed, magnitudes, target.expert, target.first_row)
