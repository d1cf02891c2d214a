"""Traces Qwen4's n-gram embedding as the NGramRows kernel op, and a look-up in the module's own table."""

from typing import Any

import torch
from torch import Tensor

from stages.lib.tracing.tracer import Tracer


def ngram_embedding(module: Any, input_ids: Tensor, *_: Any, **__: Any) -> Tensor:
    """Stand in for the module's forward, with the constants of its own hash."""
    tracer = Tracer.current()
    rows = tracer.kernel(
        "NGramRows",
        input_ids,
        multipliers=module.layer_multipliers.tolist(),
        orders=[2 + head // module.heads_per_ngram for head in range(module.ngram_heads)],
        sizes=module.ngram_heads_vocab_sizes.tolist(),
        separator=module.eos_token_id,
    )
    rows = tracer.tensor(rows, (*input_ids.shape, module.ngram_heads), torch.int64)
    return module.ngram_embedding(rows).flatten(2)
