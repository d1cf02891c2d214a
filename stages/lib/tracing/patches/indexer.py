"""Traces the indexers of sparse attention, as in Qwen4 and DeepSeek-V3.2.

An indexer scores *candidates*, each a run of one or more earlier tokens, and a token attends to the best. The
indexer's own code makes the keys and the scores. Only what it asks of transformers' cache, and of the
functions that group and choose tokens, becomes kernel ops.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from stages.lib.ir.states import INDEX_GROUP
from stages.lib.tracing.markers import CANDIDATES
from stages.lib.tracing.patches.convolution import look_back
from stages.lib.tracing.trace_graph import MIXES_TOKENS, UntraceableError
from stages.lib.tracing.tracer import Tracer


@dataclass(frozen=True)
class Selection:
    """Takes the place of the chosen tokens' indices, and of the mask that is made from them."""

    dropped: Tensor
    """Whether a token must not attend to a candidate, as [batch, seq, candidates]."""
    group: int


pytree.register_dataclass(Selection)


class _Cache:
    """Takes the place of transformers' cache, in the calls that an indexer makes."""

    def get_compression_tail(self, _layer: Any) -> None:
        """Give nothing, since `group_tokens` keeps the unfinished group itself."""

    def update_compressed_states(self, keys: Tensor, *_: Any, group_size: int = 1, **__: Any) -> Tensor:
        """Store each token's key, and return the keys of all candidates."""
        tracer, (batch, _length, width) = Tracer.current(), keys.shape
        found = tracer.kernel("IndexKeys", keys, width=width, group=group_size)
        return tracer.tensor(found, (batch, tracer.marker(CANDIDATES), width))

    def __getattr__(self, name: str) -> Any:
        raise UntraceableError(MIXES_TOKENS)


def indexer(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the module's own forward, with the kernel ops as its cache."""
    return type(module).forward(module, *args, **kwargs | {"cache": _Cache()})


def group_tokens(states: Tensor, _mask: Any, group_size: int, **_: Any) -> tuple[Tensor, None]:
    """Give every token the group that ends at it. Only those that end a candidate are ever read."""
    return look_back(states, INDEX_GROUP, range(group_size - 1, -1, -1)), None


def select(
    scores: Tensor, _mask: Any, budget: int, group_size: int = 1, include_tail: bool = True, **_: Any
) -> Selection:
    """Emit the kernel op that keeps the best candidates, of `budget` tokens in all."""
    if not include_tail:
        raise UntraceableError("its indexer hides the tokens of an unfinished group")
    tracer = Tracer.current()
    dropped = tracer.kernel("DropCandidates", scores, k=budget // group_size, group=group_size)
    return Selection(tracer.tensor(dropped, scores.shape, torch.bool), group_size)
