"""Traces a model that reads whole texts. Tokens meet only in kernel ops, so a target may pack the texts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from stages.lib.models.architecture import first_position
from stages.lib.models.wrapping import wrapped
from stages.lib.tracing.tracer import Tracer
from stages.lib.tracing.wrapper import Outputs, Wrapper
from stages.lib.uses.shared.network import head_of
from stages.lib.uses.shared.settings import (
    ATTENTION_MASK,
    INPUT_IDS,
    POOLING_MASK,
    TOKEN_TYPES,
    Dense,
    PoolingMode,
)

_POOLS: dict[PoolingMode, str] = {
    "cls": "first",
    "lasttoken": "last",
    "max": "max",
    "mean": "mean",
    "mean_sqrt_len_tokens": "root",
    "weightedmean": "mean",
}
_EPSILON = 1e-14
"""It only keeps a vector of zeros from becoming NaN as it is normalised."""


class TextWrapper(Wrapper):
    """Gives one row for each text under the name `output`. `takes_pairs` adds the input of token types."""

    def __init__(self, model: Any, *, output: str, takes_pairs: bool) -> None:
        super().__init__(model)
        self._head, self._output = head_of(model.config), output
        self._types = getattr(model.config, "type_vocab_size", 0)
        self._takes_types = takes_pairs and self._types > 1

    def trace(self, tracer: Tracer) -> Outputs:
        shape = tracer.marker("batch_size"), tracer.marker("seq_len")
        ids, mask = (tracer.input(name, shape, torch.int64) for name in (INPUT_IDS, ATTENTION_MASK))
        inputs = {"position_ids": self._positions(ids, mask)}
        if self._types:
            inputs[TOKEN_TYPES] = (
                tracer.input(TOKEN_TYPES, shape, torch.int64) if self._takes_types else ids * 0
            )
        with _without_pooler(self.model.base_model) as encoder:
            hidden = encoder(ids, attention_mask=mask, use_cache=False, **inputs).last_hidden_state
        if self._head.pooling:
            marks = mask if self._head.pools_prompt else tracer.input(POOLING_MASK, shape, torch.int64)
            return {self._output: self._vectors(hidden, mask, marks)}
        if self._head.tokens:
            rows = torch.nn.functional.embedding(
                torch.tensor([self._head.tokens]), self.model.get_output_embeddings().weight
            )
            direction = rows[:, 0] - rows[:, 1] if len(self._head.tokens) > 1 else rows[:, 0]
            return {self._output: (_pool(hidden, mask, "last") * direction).sum(-1, keepdim=True)}
        return {self._output: self._logits(hidden, ids, mask)}

    def _positions(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Count from 0, or as RoBERTa does: from after the padding token's id, and without that token."""
        if not (first := first_position(self.model)):
            return (_counts(mask) - 1) * mask
        counted = mask * (ids != first - 1).long()
        return _counts(counted) * counted + (first - 1)

    def _vectors(self, hidden: Tensor, mask: Tensor, marks: Tensor) -> Tensor:
        pooled = [
            _pool(hidden, _counts(mask) * marks if mode == "weightedmean" else marks, _POOLS[mode])
            for mode in self._head.pooling
        ]
        x = torch.cat(pooled, -1)
        for step in self._head.steps:
            if isinstance(step, Dense):
                x = self.model.get_submodule(step.folder)(x)
            else:  # Every target has an RMS norm whose squares cannot overflow.
                x = torch.rms_norm(x, x.shape[-1:], None, _EPSILON) * x.shape[-1] ** -0.5
        return x

    def _logits(self, hidden: Tensor, ids: Tensor, mask: Tensor) -> Tensor:
        """Pool as the classifier would, and let its own code go on from a text of that one token."""
        model, config = self.model, self.model.config
        if hasattr(model, "score"):  # A decoder classifies by its last token that is not the padding token.
            marks = mask if config.pad_token_id is None else mask * (ids != config.pad_token_id).long()
            return cast(Tensor, model.score(_pool(hidden, marks, "last")))
        mode = "mean" if getattr(config, "classifier_pooling", None) == "mean" else "first"
        pooled, pooler = _pool(hidden, mask, mode)[:, None], getattr(model.base_model, "pooler", None)
        encoded = BaseModelOutputWithPoolingAndCrossAttentions(pooled, pooler and pooler(pooled))
        with wrapped(model.base_model, lambda *_, **__: encoded):
            return cast(Tensor, model(ids).logits)


@contextmanager
def _without_pooler(encoder: Any) -> Iterator[Any]:
    """BERT's pooler takes each row's first token, so it must wait until the texts have been pooled."""
    pooler, encoder.pooler = getattr(encoder, "pooler", None), None
    try:
        yield encoder
    finally:
        encoder.pooler = pooler


def _counts(marks: Tensor) -> Tensor:
    tracer = Tracer.current()
    return tracer.tensor(tracer.kernel("CountTokens", marks), marks.shape, torch.int64)


def _pool(hidden: Tensor, weights: Tensor, mode: str) -> Tensor:
    tracer = Tracer.current()
    return tracer.tensor(tracer.kernel("Pool", hidden, weights, mode=mode), (len(hidden), hidden.shape[-1]))
