"""Reads peft's adapter_config.json, and refuses every adapter that is not a plain change of weights."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Self

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints.files import ADAPTER_CONFIG
from stages.records import RecordError, decode

_MERGE_YOURSELF = "Merge it with peft's merge_and_unload() if peft can, and build the result."
_OTHER_KINDS = {
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
    "megatron_config": "Megatron's layers",
    "monteclora_config": "MonteCLoRA",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QA-LoRA",
    "velora_config": "VeLoRA",
}
# These mattered only in training, or say what the tensors themselves show.
_IRRELEVANT = re.compile(
    r"peft_type|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode"
    r"|init_lora_weights|(loftq|eva|corda|astra|lora_ga|runtime)_config|lora_dropout|bias|lora_bias"
    r"|fan_in_fan_out|megatron_core|qalora_group_size|layers_pattern|ensure_weight_tying|merge_weights"
    r"|(target_)?modules_to_tie"
)
_NEWEST_PEFT = (0, 22)
"""The keys above and those of `LoraConfig` are all that peft has, up to this release."""
_OF_A_TRAINER = "unsloth_"
_LEAVE_THE_BASE_ALONE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
"""These are the initialisations after which an adapter still adds to the published weights."""


@dataclass(frozen=True)
class LoraConfig:
    """The settings that say how an adapter's tensors apply, with peft's names and defaults."""

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    target_modules: tuple[str, ...] | str = ()
    target_parameters: tuple[str, ...] = ()
    exclude_modules: tuple[str, ...] | str = ()
    layers_to_transform: tuple[int, ...] | int = ()
    modules_to_save: tuple[str, ...] = ()
    trainable_token_indices: tuple[int, ...] | dict[str, tuple[int, ...]] = ()
    peft_version: str = "0.17.0"
    """peft has recorded its version since 0.18."""

    @classmethod
    def parse(cls, document: Mapping[str, Any]) -> Self:
        _refuse_other_kinds(document)
        given = {
            each.name: document[each.name] for each in fields(cls) if document.get(each.name) is not None
        }
        for key, value in given.items():
            try:
                decode(cls, {key: value})
            except RecordError as error:
                raise InputError(f"Correct {key} in {ADAPTER_CONFIG}: {error}.") from error
        config = decode(cls, given)
        config._refuse_newer_settings(document)
        ranks, alphas = (
            (config.r, *config.rank_pattern.values()),
            (config.lora_alpha, *config.alpha_pattern.values()),
        )
        if min(ranks) < 1 or not all(abs(alpha) < 1e30 for alpha in alphas):
            raise InputError(
                f"{ADAPTER_CONFIG} has a rank below 1, or an alpha that is not finite. Correct it."
            )
        return config

    def rank(self, target: str) -> int:
        """Return the rank of a module, or of a targeted parameter, by the name that the adapter gives it."""
        return next((rank for pattern, rank in self._ranks if pattern.match(target)), self.r)

    def scale(self, target: str) -> float:
        alpha = next((alpha for pattern, alpha in self._alphas if pattern.match(target)), self.lora_alpha)
        return alpha / (math.sqrt(self.rank(target)) if self.use_rslora else self.rank(target))

    def saves_module_of(self, tensor: str) -> bool:
        """Return whether the tensor lies in one of `modules_to_save`, each of which is a copy of its own."""
        return any(f"{module}." in tensor for module in self.modules_to_save)

    def token_indices(self, module: str) -> tuple[int, ...]:
        indices = self.trainable_token_indices
        if isinstance(indices, dict):
            return next((each for name, each in indices.items() if module.endswith(name)), ())
        return indices

    def targeted_parameters(self, module: str) -> set[str]:
        """Return the names that `target_parameters` would match, if the module had such parameters."""
        leaves = {target: target.rpartition(".")[2] for target in self.target_parameters}
        return {leaf for target, leaf in leaves.items() if f".{module}.{leaf}".endswith(f".{target}")}

    def surely_targets(self, module: str) -> bool:
        """Return whether a plain list of targets names the module. A narrower rule gives False."""
        if isinstance(self.target_modules, str) or self.exclude_modules or self.layers_to_transform != ():
            return False
        return any(f".{module}".endswith(f".{target}") for target in self.target_modules)

    def transposes_experts(self, are_transposed: bool) -> bool | None:
        """Return whether the adapter's peft took fused experts to be [in, out], or None if that is unknown.

        `are_transposed` says whether they really are. Up to 0.18, peft took all of them to be so, and 0.19.0
        took each kind for the other. Both changes came in the middle of a development version.
        """
        match self._version:
            case None | (0, 19, 1, True):
                return None
            case (0, 18, 2, True):
                return None if are_transposed else True
            case (0, 19, 0, _):
                return not are_transposed
            case version:
                return are_transposed or version < (0, 19)

    @cached_property
    def _version(self) -> tuple[int, int, int, bool] | None:
        """peft's three numbers, and whether this was a development version that led up to them."""
        found = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", self.peft_version)
        return (int(found[1]), int(found[2]), int(found[3]), "dev" in self.peft_version) if found else None

    def _refuse_newer_settings(self, document: Mapping[str, Any]) -> None:
        """Refuse a key that a newer peft may have applied.

        In any other adapter, an unknown key is a trainer's own. peft ignored it, so it changed nothing.
        """
        # A development version has the number of a patch, but may hold the next release's features.
        if self._version and (*self._version[:2], self._version[3]) <= (*_NEWEST_PEFT, False):
            return
        known = {*_OTHER_KINDS, *(each.name for each in fields(self))}
        for key, value in document.items():
            if value and not (key in known or _IRRELEVANT.fullmatch(key) or key.startswith(_OF_A_TRAINER)):
                raise UnsupportedError(
                    f"{ADAPTER_CONFIG} sets {key!r:.100}, which may be a new setting of peft "
                    f"{self.peft_version:.40}. If it does not change what the adapter computes, remove it. "
                    f"{_MERGE_YOURSELF}"
                )

    @cached_property
    def _ranks(self) -> list[tuple[re.Pattern[str], int]]:
        return [(_compiled(key), rank) for key, rank in self.rank_pattern.items()]

    @cached_property
    def _alphas(self) -> list[tuple[re.Pattern[str], float]]:
        return [(_compiled(key), alpha) for key, alpha in self.alpha_pattern.items()]


def misfit(reason: str) -> InputError:
    """Return the refusal of an adapter that was made for another base."""
    return InputError(
        f"The adapter does not fit its base: {reason}. Give the base that it was trained on, which is "
        f"base_model_name_or_path in its {ADAPTER_CONFIG}."
    )


def _compiled(key: str) -> re.Pattern[str]:
    """A key of a pattern is a regular expression for the last parts of a name."""
    try:
        return re.compile(rf"(?:.*\.)?(?:{key})$")
    except re.error as error:
        raise InputError(
            f"{ADAPTER_CONFIG} has the pattern {key!r:.100}, which is no regular expression. Correct it."
        ) from error


def _refuse_other_kinds(document: Mapping[str, Any]) -> None:
    if not (kind := document.get("peft_type")):
        raise InputError(f"{ADAPTER_CONFIG} has no peft_type, so peft did not write it. Save it with peft.")
    if kind != "LORA":
        raise UnsupportedError(
            f"The adapter is of the kind {kind!s:.40}, and only LORA is supported. {_MERGE_YOURSELF}"
        )
    if (start := document.get("init_lora_weights")) not in _LEAVE_THE_BASE_ALONE:
        raise UnsupportedError(
            f"The adapter has init_lora_weights={start!s:.40}, so it was trained over changed base weights. "
            "Save it as plain LoRA, with path_initial_model_for_weight_conversion in peft's save_pretrained. "
            "If the base already holds the changed weights, set init_lora_weights to true."
        )
    for key, value in document.items():
        if value and key in _OTHER_KINDS:
            raise UnsupportedError(
                f"The adapter uses {_OTHER_KINDS[key]} ({key}), which is not supported. {_MERGE_YOURSELF}"
            )
