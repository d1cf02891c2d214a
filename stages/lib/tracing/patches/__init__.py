"""Patches put kernel ops in place of transformers' code, through its interfaces or by standing in for it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from stages.lib.tracing.patches import convolution, indexer, llama4, patch_grid, text_attention
from stages.lib.tracing.patches.attention import Causal, attention, mask
from stages.lib.tracing.patches.delta_net import delta_net
from stages.lib.tracing.patches.experts import experts
from stages.lib.tracing.patches.mamba import mamba2_scan
from stages.lib.tracing.patches.ngrams import ngram_embedding
from stages.lib.tracing.patches.rotary import rotary
from stages.lib.tracing.tracer import Tracer

IMPLEMENTATION = "pipeline_kernels"

_SWAPS: dict[str, Callable[..., Any]] = {
    "GatedDeltaNet": delta_net,
    "Indexer": indexer.indexer,
    "Llama4TextAttention": llama4.attention_by_position,
    "Llama4TextMoe": llama4.moe,
    "MPNetSelfAttention": text_attention.mpnet_attention,
    "NGramEmbedding": ngram_embedding,
    "RotaryEmbedding": rotary,
}
"""The forward to use for a module, by how its class's name ends."""

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "build_attention_mask_from_topk": lambda config, topk_indices, **_: topk_indices,
    "causal_conv1d_fn": convolution.dilated_conv,
    "causal_conv1d_forward": convolution.causal_conv,
    "create_compression_mask": lambda **_: Causal(0),
    "mamba2_scan_forward": mamba2_scan,
    "prepare_compression_groups": indexer.group_tokens,
    "prepare_indexer_keys": lambda keys, *_, **__: keys,
    "select_compression_indices": indexer.select,
    "select_indexer_tokens": indexer.select,
    **patch_grid.FUNCTIONS,
}
"""What stands in for the functions of these names, which transformers repeats in each model's source."""


def install(model: PreTrainedModel) -> None:
    """Make this one model object call kernel ops. Other models in the process are not affected."""
    AttentionInterface.register(IMPLEMENTATION, attention)
    AttentionMaskInterface.register(IMPLEMENTATION, mask)
    ExpertsInterface.register(IMPLEMENTATION, experts)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._attn_implementation = IMPLEMENTATION
            module.config._experts_implementation = IMPLEMENTATION
        for suffix, forward in _SWAPS.items():
            if type(module).__name__.endswith(suffix):
                module.forward = partial(forward, module)
        if type(module).__name__ == "MPNetEncoder":
            vars(module)["compute_position_bias"] = partial(text_attention.mpnet_bias, module)


@contextmanager
def standing_in(model: PreTrainedModel) -> Iterator[None]:
    """Replace functions in the model's source while the context lasts, for code that a tracer runs."""
    with ExitStack() as stack:
        for source in {sys.modules[type(module).__module__] for module in model.modules()}:
            for name in _FUNCTIONS.keys() & vars(source).keys():
                own = vars(source)[name]
                stack.callback(setattr, source, name, own)
                setattr(source, name, partial(_either, _FUNCTIONS[name], own))
        yield


def _either(patch: Callable[..., Any], own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the patch, unless this is another thread that is running a model of the same type."""
    return (patch if Tracer.is_running() else own)(*args, **kwargs)
