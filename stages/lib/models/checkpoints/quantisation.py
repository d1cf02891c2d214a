"""Reads what a checkpoint's config says of its quantisation, and refuses by name what cannot be read."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints.quantisation_keys import KEYS, unknown_settings

_GPTQ_BITS = (2, 3, 4, 8)
_COMPRESSED_FORMATS = (
    "dense",
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)
_MODELOPT_ALGORITHMS = (
    None,  # Only the cache is quantised.
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MXFP8",
    "NVFP4",
    "W4A16_NVFP4",
    "MIXED_PRECISION",
)
Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Quantisation:
    """What the stored tensors cannot tell of themselves. Their names and shapes say which are quantised."""

    method: str | None = None
    fp8_blocks: tuple[tuple[int, int], ...] = ((128, 128),)
    """The sizes that a block of FP8 values with one scale may have, beside a row and a whole matrix."""
    bits: tuple[int, ...] = ()
    """The widths that compressed-tensors' packed integers may have."""
    group_sizes: tuple[int, ...] = ()
    """These matter only where the last group of a row is short."""
    symmetric: bool = False
    reordered: bool = False
    scales_divide: bool = False
    """Whether FP8 values are divided by their `weight_scale_inv`. Most writers mean it as a factor."""


def read_quantisation(config: Settings, modelopt: Settings) -> Quantisation:
    """Read config.json's section on quantisation, or else ModelOpt's own file."""
    settings = config.get("quantization_config") or config.get("quantization")
    settings = settings or _section(config, "text_config").get("quantization_config")
    if not settings and (older := _section(config, "compression_config")).get("config_groups"):
        settings = {**older, "quant_method": "compressed-tensors"}
    if settings and not isinstance(settings, dict):
        raise refusal(str(settings))
    sections = [_flattened(settings)] if settings else []
    if modelopt:
        # ModelOpt's file decides. Its section in config.json says the same, under several names of method.
        sections = [own if _method(own) in KEYS else {**own, "quant_method": "modelopt"} for own in sections]
        sections.append({**_flattened(modelopt), "quant_method": "modelopt"})
    if not sections:
        return Quantisation()
    quantisation = _read(sections[-1])
    for section in sections:
        _check_keys(section)
    return quantisation


def _flattened(settings: Settings) -> Settings:
    """Return the settings, with any that ModelOpt or transformers put one level down."""
    nested = ("quantization", "quantization_config")
    outer = {key: value for key, value in settings.items() if not (key in nested and isinstance(value, dict))}
    return {**_section(settings, nested[0]), **_section(settings, nested[1]), **outer}


def _method(settings: Settings) -> str:
    return str(settings.get("quant_method", "an unnamed method")).lower()


def _read(settings: Settings) -> Quantisation:
    match method := _method(settings):
        case "gptq":
            return _gptq(settings)
        case "awq":
            return _awq(settings)
        case "compressed-tensors":
            return _compressed_tensors(settings)
        case "modelopt":
            return _modelopt(settings)
        case "fp8":
            return _fp8(settings)
        case "fbgemm_fp8" | "mxfp4":
            return Quantisation(method)
    raise refusal(method)


def _check_keys(settings: Settings) -> None:
    method = _method(settings)
    if unknown := [f"{name}: {json.dumps(x):.60}" for name, x in unknown_settings(settings, KEYS[method])]:
        raise UnsupportedError(
            f"The checkpoint is quantised with {method} and {', '.join(unknown):.300}, which is not "
            "supported and may change what its weights mean. Use the model's unquantised release. If you "
            "know that a key only records how the weights were made, delete it from the checkpoint's config."
        )


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The checkpoint is quantised with {what[:300]}, which is not supported. Use the model's unquantised "
        "release, or one in a format that docs/reference/checkpoints.md lists."
    )


def _gptq(settings: Settings) -> Quantisation:
    every = _for_each_module(settings)
    layout = "marlin" if settings.get("is_marlin_format") else _layout(every, "gptq")
    if layout not in ("gptq", "gptq_v2"):
        raise refusal(f"GPTQ in the layout {layout}")
    for own in every:
        if own.get("bits", 4) not in _GPTQ_BITS:
            raise refusal(f"GPTQ at {own['bits']} bits")
        if own.get("rotation"):
            raise refusal(f"GPTQ and a rotation ({own['rotation']}) of activations as the model runs")
    # Only a promise that all modules keep is trusted.
    return Quantisation(
        layout,
        group_sizes=_counts(every, "group_size"),
        symmetric=all(own.get("sym") is True for own in every),
        reordered=any(own.get("desc_act", True) and not own.get("static_groups") for own in every),
    )


def _awq(settings: Settings) -> Quantisation:
    every = _for_each_module(settings)
    layout = "llm-awq" if settings.get("backend") == "llm-awq" else _layout(every, "gemm", "version")
    if layout != "gemm":
        raise refusal(f"AWQ in the layout {layout}")
    for own in every:
        if own.get("bits", 4) != 4:
            raise refusal(f"AWQ at {own['bits']} bits")
    return Quantisation("awq", group_sizes=_counts(every, "group_size"))


def _fp8(settings: Settings) -> Quantisation:
    every = _for_each_module(settings)
    blocks = tuple(_block(own.get("weight_block_size") or (128, 128)) for own in every)
    # Only GPTQModel writes these keys. It takes the semantics to be "inverse" even where they are not given.
    divides = any(settings.get(key) for key in ("weight_scale_semantics", "weight_scale_method"))
    if not divides and any(own.get("weight_scale_semantics") for own in every):
        raise refusal("FP8 whose weight_scale_semantics differ between modules")
    return Quantisation("fp8", tuple(dict.fromkeys(blocks)), scales_divide=divides)


def _for_each_module(settings: Settings) -> list[Settings]:
    """Return the settings as they are, and as each rule that overrides them for some modules has them."""
    overrides = ({}, *_sections(settings, "dynamic"), *_sections(settings, "extra_config"))
    every: list[Settings] = [{**settings, **own} for own in overrides]
    if any(own.get("adapter") for own in every):
        raise refusal("a low-rank correction (its config names an adapter)")
    return every


def _layout(every: list[Settings], default: str, *synonyms: str) -> str:
    """Return the name of the tensors' layout. Keys that contradict each other give a name that none has."""
    keys = ("checkpoint_format", "format", *synonyms)
    names = {str(own[key]).lower() for own in every for key in keys if own.get(key)}
    return " and also ".join(sorted(names)) or default


def _compressed_tensors(settings: Settings) -> Quantisation:
    groups = list(_sections(settings, "config_groups"))
    for section in (settings, *groups):
        if (layout := section.get("format") or "dense") not in _COMPRESSED_FORMATS:
            raise refusal(f"compressed-tensors in the format {layout}")
    if (layout := _section(settings, "sparsity_config").get("format", "dense")) != "dense":
        raise refusal(f"compressed-tensors in the format {layout}")
    for transform in _sections(_section(settings, "transform_config"), "config_groups"):
        for use in _sections(transform, "apply"):
            if use.get("location") not in ("weight_input", "weight_output"):
                raise refusal("compressed-tensors with transforms that rotate activations as the model runs")
    weights = [_section(group, "weights") for group in groups]
    integers = [own for own in weights if own.get("type", "int") == "int"]
    if any(own.get("symmetric") is False for own in weights if own not in integers):
        raise refusal("compressed-tensors with zero points on floats")
    sizes = _counts(weights, "group_size")
    blocks = [_block(own["block_structure"]) for own in weights if own.get("block_structure")]
    return Quantisation(
        "compressed-tensors",
        fp8_blocks=(*blocks, *((1, size) for size in sizes)),
        bits=_counts(integers, "num_bits"),
        group_sizes=sizes,
    )


def _modelopt(settings: Settings) -> Quantisation:
    for section in (settings, *_sections(settings, "quantized_layers")):
        if section.get("quant_algo") not in _MODELOPT_ALGORITHMS:
            raise refusal(f"modelopt ({section['quant_algo']})")
    return Quantisation("modelopt", fp8_blocks=((128, 128), (1, 32)))


def _block(size: Any) -> tuple[int, int]:
    match size:
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise InputError(f"quantization_config gives blocks of {size!r:.80}. Give two positive integers.")


def _section(settings: Settings, key: str) -> Settings:
    return section if isinstance(section := settings.get(key), dict) else {}


def _sections(settings: Settings, key: str) -> Iterator[Settings]:
    """Yield the sections that a setting lists, or holds by name."""
    listed = held if isinstance(held := settings.get(key), list) else _section(settings, key).values()
    return (section for section in listed if isinstance(section, dict))


def _counts(sections: list[Any], key: str) -> tuple[int, ...]:
    """Return the positive integers that any of the sections gives a setting."""
    given = (section.get(key) for section in sections)
    return tuple(sorted({value for value in given if type(value) is int and value > 0}))
