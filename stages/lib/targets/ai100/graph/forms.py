"""Chooses how the kernel ops of one program are lowered, from its shapes and options."""

from stages.lib.ir.forms import Forms
from stages.lib.models.facts import ModelFacts
from stages.lib.targets.ai100.graph.context import choose_context, context_notes
from stages.lib.targets.ai100.graph.experts import choose_experts
from stages.lib.targets.ai100.options import Hardware
from stages.lib.targets.compile_options import CompileOptions

KNOWN_FAMILIES = frozenset(
    {"llama", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"}
    | {"qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"}
)
"""The language graphs of these model types are held to the forms that are known to compile."""


def choose_forms(facts: ModelFacts, options: CompileOptions[Hardware]) -> Forms:
    if options.shapes is None:
        return Forms()
    experts, notes = choose_experts(facts, options)
    context = choose_context(facts, options)
    return Forms(
        chunks=options.chunks,
        positions=options.shapes.ctx_len,
        experts=experts,
        context=context,
        vision_size=options.hardware.vision_size if facts.vision else None,
        known_only=facts.model_type.removesuffix("_text") in KNOWN_FAMILIES,
        notes=(*notes, *context_notes(context, facts, options.part)),
    )
