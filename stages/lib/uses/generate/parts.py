"""Lists the programs that generation runs: the language half, whole or as two, and any vision tower."""

from dataclasses import asdict, replace

from stages.lib.ir.interface import (
    COMP_CTX_LENGTHS,
    FEATURES,
    FINAL_HIDDEN,
    HEAD_HIDDEN,
    LOGITS_TO_KEEP,
    LOOKAHEAD,
    LORA_IDS,
    SEQUENCE_LENGTHS,
)
from stages.lib.models.facts import VisionFacts
from stages.lib.parts import Graph, Part, Speculation

_LANGUAGE = Graph(
    "lang",
    f"{__package__}.wrappers:DecoderWrapper",
    inputs=("input_ids", "position_ids"),
    outputs=("logits",),
    optional_ports=(
        *FEATURES,
        "image_idx",
        "image_idx_output",
        "batch_index",
        COMP_CTX_LENGTHS,
        FINAL_HIDDEN,
        HEAD_HIDDEN,
        LOGITS_TO_KEEP,
        LORA_IDS,
        SEQUENCE_LENGTHS,
        LOOKAHEAD,
    ),
    keeps_state=True,
    pack_folder="language",
)
_HEAD = Graph(
    "draft_head",
    f"{__package__}.wrappers:HeadWrapper",
    inputs=("input_ids", "position_ids", HEAD_HIDDEN),
    outputs=("logits",),
    keeps_state=True,
)
_TOWER = Graph(
    "vision",
    f"{__package__}.wrappers:EncoderWrapper",
    inputs=("pixel_values",),
    outputs=FEATURES[:1],
    optional_ports=("image_grid_thw", *FEATURES[1:]),
    is_tower=True,
    is_quantised=False,  # It is small, and sensitive to rounding.
)

LANG = Part("lang", _LANGUAGE, prefills=True, decodes=True)
PREFILL = Part("prefill", _LANGUAGE, prefills=True)
DECODE = Part("decode", _LANGUAGE, decodes=True)
HEAD = Part("head", _LANGUAGE, prefills=True, decodes=True, is_draft_head=True)
VISION = Part("vision", _TOWER)


def generation_parts(
    vision: VisionFacts | None,
    speculation: Speculation = "auto",
    *,
    disaggregated: bool,
    has_head: bool = False,
    head_apart: bool = False,
    guesses: int = 0,
) -> tuple[Part, ...]:
    """Return the language half's parts, and then the tower's if the model is built with one."""
    graph = replace(_LANGUAGE, draft_head=_HEAD if has_head else None)
    if vision is not None:
        lookahead = {"lookahead": asdict(vision.lookahead)} if vision.lookahead else {}
        graph = replace(graph, arguments={"takes_images": True, **lookahead})
    *earlier, last = (
        replace(part, graph=graph, guesses=guesses)
        for part in ((PREFILL, DECODE) if disaggregated else (LANG,))
    )
    language = (*earlier, replace(last, speculation=speculation))
    if has_head and head_apart:
        language += (replace(HEAD, graph=graph, guesses=guesses),)
    return language if vision is None else (*language, tower_part(vision))


def tower_part(vision: VisionFacts) -> Part:
    return replace(VISION, graph=replace(_TOWER, arguments={"tile": vision.tile and vision.tile.shape}))
