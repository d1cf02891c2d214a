"""Checks a config with transformers' own classes, and gives configs of the same graph one spelling."""

import copy
import dataclasses
import difflib
import functools
import inspect
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from stages.errors import InputError, UnsupportedError
from stages.lib.models.architecture import ModelClass, decoder_class, empty_model
from stages.lib.models.families import family_of

# Even a model without weights takes time or memory in proportion to these.
MAX_COUNTS = {
    re.compile(r"(num|n)_\w*layers?|depth"): 2048,
    re.compile(r"(num|n)_\w*experts|\w*head_dim"): 65536,
}

# These keys are bookkeeping. They are dropped before transformers sees them, since some name code to fetch.
_BOOKKEEPING = re.compile(
    r"_?name_or_path|transformers_version|architectures|auto_map|(torch_)?dtype|quantization(_config)?"
    r"|id2label|label2id|_?num_labels|problem_type|return_dict|use_cache|_?(attn|experts)_implementation\w*"
    r"|output_(attentions|hidden_states|router_logits)|chunk_size_feed_forward"
)
_TRAINING_ONLY = re.compile(
    r"initializer_range|\w*dropout(_prob|_rate)?|\w+_pdrop|\w*loss_coef|pretraining_tp"
)
_UNSIGNED = ("rope_theta", "partial_rotary_factor", "rms_norm_eps")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_OTHER_HEADS = re.compile(r"\w*(Classification|QuestionAnswering|MultipleChoice|DoubleHeads)")
_OF_FIXED_LENGTH = re.compile(r"architectures|time_step_limit|(mlp|ssm)_multipliers|\w+_token_ids?|\w+_range")
"""These lists say nothing of layers, even where they happen to have as many entries."""
_SHARED_MODEL_CODE = ("modeling_rope_utils.py", "masking_utils.py")


def parse_config(fields: Mapping[str, Any]) -> PreTrainedConfig:
    """Return transformers' config for a config.json, or refuse a model that cannot be tried."""
    model_type = _model_type(fields)
    _check_numbers(fields)
    for section in sections(fields):
        _check_counts(section)
        _check_rope(section)
    try:
        cleaned = PreTrainedConfig._decode_special_floats(copy.deepcopy(dict(fields)))
        for section in sections(cleaned):
            for key in list(filter(_BOOKKEEPING.fullmatch, section)):
                del section[key]
        config = CONFIG_MAPPING[model_type].from_dict(cleaned)
    except Exception as error:  # Config classes raise whatever a bad value happens to cause.
        raise InputError(f"config.json is not a valid {model_type} config: {one_line(error)}") from error
    return config


def instantiate(config: PreTrainedConfig, model_class: ModelClass = decoder_class) -> PreTrainedModel:
    """Return the model without weights, or say what is wrong with its config."""
    try:
        return empty_model(config, model_class)
    except UnsupportedError:
        raise
    except Exception as error:  # Model classes raise whatever a bad value happens to cause.
        for key, value in _settings(config.to_dict()) if isinstance(error, KeyError) else ():
            if error.args == (value,) and (value or key == "rope_type"):
                raise UnsupportedError(
                    f"config.json has {key}={value!r}, which transformers does not know. Correct it."
                ) from error
        raise InputError(
            f"transformers cannot build a {config.model_type} model from this config: "
            f"{type(error).__name__}: {one_line(error)}"
        ) from error


def normalise(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the config's fields, less those that cannot change what the model computes."""
    fields = _essential(config, config.to_dict(), _words_in_model_code(config))
    if family_of(config.model_type).tower and "tie_word_embeddings" in fields:
        fields["text_config"]["tie_word_embeddings"] = fields["tie_word_embeddings"]
    return fields


def cut_layers(config: PreTrainedConfig, layers: int) -> PreTrainedConfig:
    """Return the config of the model's first layers."""
    text, fields = config.get_text_config(), config.to_dict()
    total = text.num_hidden_layers
    if not 1 <= layers <= total:
        raise InputError(f"model.layers={layers}, but the model has {total} layers. Give 1 to {total}.")
    section = next((fields[key] for key in config.sub_configs if getattr(config, key) is text), fields)
    section |= {key: value[:layers] for key, value in section.items() if _per_layer(key, value, total)}
    section[text.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = layers
    if numbers := section.get("ple_layer_ids"):  # These count from 1.
        section["ple_layer_ids"] = [number for number in numbers if number <= layers]
    # The n-th of these feeds the n-th text layer.
    del (fields.get("vision_config") or {}).get("deepstack_visual_indexes", [])[layers:]
    return parse_config(fields)


def sections(fields: Mapping[str, Any]) -> Iterator[Any]:
    """Yield a config's fields, then those of each config nested in it."""
    yield fields
    for key, value in fields.items():
        if isinstance(value, dict) and key.endswith("_config"):
            yield from sections(value)


def one_line(error: Exception) -> str:
    """Return an error's message, shortened to fit inside one of ours."""
    return " ".join(str(error).split())[:400] or type(error).__name__


def _per_layer(key: str, value: Any, total: int) -> bool:
    return isinstance(value, list) and len(value) == total and not _OF_FIXED_LENGTH.fullmatch(key)


def _model_type(fields: Mapping[str, Any]) -> str:
    model_type = fields.get("model_type")
    if isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        return model_type
    if "auto_map" in fields:
        raise UnsupportedError(
            f"Model type {model_type!r} needs the checkpoint's own remote code, which is never run. "
            "See docs/reference/models.md for the types that build."
        )
    if not isinstance(model_type, str):
        raise InputError("config.json has no model_type. Add it, as in the base model's config.")
    near = difflib.get_close_matches(model_type[:100], modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, 1)
    raise UnsupportedError(
        f"transformers {transformers.__version__} has no model type {model_type[:100]!r}. "
        + (f"Did you mean {near[0]!r}?" if near else "See docs/reference/models.md for the types that build.")
    )


def _check_counts(section: Mapping[str, Any]) -> None:
    for key, value in section.items():
        if key in ("num_hidden_layers", "n_layer") and isinstance(value, int) and value < 1:
            raise InputError(f"config.json has {key}={value}. A model has at least one layer.")
        for pattern, limit in MAX_COUNTS.items():
            if pattern.fullmatch(key) and isinstance(value, int) and value > limit:
                raise InputError(f"config.json has {key}={value}, over the limit of {limit}. Correct it.")


def _settings(fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        yield from _settings(value) if isinstance(value, dict) else [(key, value)]


def _check_numbers(fields: Mapping[str, Any]) -> None:
    """Check numbers that transformers takes unchecked, where a bad one shows as a crash or NaN logits."""
    for key, value in _settings(fields):
        numbers = value if isinstance(value, list) else [] if value is None else [value]
        if key in _UNSIGNED and not all(type(n) in (int, float) and 0 <= n < math.inf for n in numbers):
            raise InputError(f"config.json has {key}={value!r:.100}. Give a finite number, not below 0.")


def _check_rope(section: Mapping[str, Any]) -> None:
    parameters, scaling = section.get("rope_parameters"), section.get("rope_scaling")
    if not (isinstance(parameters, dict) and isinstance(scaling, dict) and scaling):
        return
    if lost := sorted(parameters.keys() - scaling.keys() - section.keys() - {"rope_type", "type"}):
        raise InputError(
            f"config.json has both rope_parameters and rope_scaling, and transformers would drop "
            f"{', '.join(lost)} in favour of defaults. Move the keys of rope_scaling into rope_parameters."
        )


def _essential(config: PreTrainedConfig, fields: dict[str, Any], words: frozenset[str]) -> dict[str, Any]:
    declared = {field.name for field in dataclasses.fields(config)} | set(config.attribute_map.values())
    read = declared | words | {"model_type", "per_layer_config"}
    kept = {}
    for key, value in fields.items():
        if key not in read or _BOOKKEEPING.fullmatch(key) or _TRAINING_ONLY.fullmatch(key):
            continue
        if key in _TOKEN_IDS and key not in words and _accepts_none(config, key):
            value = None
        elif isinstance(nested := vars(config).get(key), PreTrainedConfig):
            value = _essential(nested, value, words)
        elif key == "rope_parameters":
            value = _canonical_rope(value)
        kept[key] = value
    return kept


def _accepts_none(config: PreTrainedConfig, key: str) -> bool:
    return any(field.name == key and "None" in str(field.type) for field in dataclasses.fields(config))


def _canonical_rope(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: float(item)
        if key in ("rope_theta", "factor") and isinstance(item, int)
        else _canonical_rope(item)
        for key, item in value.items()
        if key != "type"
    }


def _words_in_model_code(config: PreTrainedConfig) -> frozenset[str]:
    """Return the words in a model's code. It may read undeclared keys, but none that it never mentions."""
    rotary = bool(getattr(config.get_text_config(), "rope_parameters", None))
    words = _words(Path(inspect.getfile(type(config))).parent, rotary)
    nested = (value for value in vars(config).values() if isinstance(value, PreTrainedConfig))
    return words.union(*map(_words_in_model_code, nested))


@functools.cache
def _words(package: Path, rotary: bool) -> frozenset[str]:
    source = "".join(path.read_text("utf-8") for path in package.glob("modeling_*.py"))
    source = "".join(part for part in source.split("\nclass ") if not _OTHER_HEADS.match(part))
    source = re.sub(r'(?s)""".*?"""|#[^\n]*', "", source)
    if rotary:
        # An embedding's padding index matters only to training, unless learned positions count from it.
        source = re.sub(r"padding_idx ?= ?config.pad_token_id", "", source)
    shared = "".join(
        (Path(transformers.__file__).parent / name).read_text("utf-8") for name in _SHARED_MODEL_CODE
    )
    return frozenset(re.findall(r"\w+", source) + re.findall(r'config(?:\.|, ")(\w+)', shared))
