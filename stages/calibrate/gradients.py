"""Runs a model forwards and then backwards over a text, with one layer in memory at a time."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from stages.calibrate.observer import Observer
from stages.calibrate.spill import spilled
from stages.lib.models.wrapping import wrapped
from stages.lib.probes.reference_model import ReferenceModel
from stages.progress import Advance


class Backpropagation:
    """Shows an observer the input of every matrix, and how much the model's predictions hang on its output.

    The model's own forward is called once for each layer's turn. The layers before that one replay what the
    last of them gave, and the call is abandoned after it. The output matrix has the last turn.
    """

    def __init__(self, model: ReferenceModel, batches: Sequence[Tensor], scratch: Path) -> None:
        self._model, self._batches, self._scratch = model, batches, scratch
        self._generator = torch.Generator().manual_seed(0)
        self._turn = 0
        self._given: Any = None
        self._result: Any = None

    @property
    def steps(self) -> int:
        return (2 * len(self._model.layers) + 1) * len(self._batches)

    def run(self, observer: Observer, finish: Callable[[torch.nn.Module], None], advance: Advance) -> None:
        """Call `finish` with each layer once it is observed, last layer first, and then with the model."""
        layers = self._model.layers
        with ExitStack() as stack:
            for index, layer in enumerate(layers):
                stack.enter_context(wrapped(layer, partial(self._layer, index)))
            inputs = self._inputs(advance)
            gradients: list[Any] = [None] * len(self._batches)
            for turn in reversed(range(len(layers) + 1)):
                with ExitStack() as in_turn:
                    if turn < len(layers):
                        in_turn.enter_context(self._model.resident(layers[turn]))
                    for at, given in enumerate(inputs.pop()):
                        gradients[at] = self._backward(
                            turn, self._batches[at], given, gradients[at], observer
                        )
                        observer.end_batch()
                        advance(1)
                    if turn < len(layers):
                        finish(layers[turn])
        finish(self._model.network)

    @torch.no_grad()
    def _inputs(self, advance: Advance) -> list[list[Any]]:
        """Return, for each turn and batch, what the layer before gave."""
        inputs: list[list[Any]] = [[None] * len(self._batches)]
        for turn, layer in enumerate(self._model.layers):
            results = []
            with self._model.resident(layer):
                for batch, given in zip(self._batches, inputs[-1], strict=True):
                    results.append(spilled(self._forward(turn, batch, given), self._scratch))
                    advance(1)
            inputs[-1] = spilled(inputs[-1], self._scratch)  # Reading them has brought them into memory.
            inputs.append(results)
        return inputs

    @torch.enable_grad()
    def _backward(self, turn: int, batch: Tensor, given: Any, gradients: Any, observer: Observer) -> Any:
        """Return the gradients of a turn's inputs, from those of its outputs."""
        inputs = [tensor.requires_grad_() for tensor in _floats(given)]
        with observer:
            outputs = _floats(self._forward(turn, batch, given))
        gradients = gradients or [_fisher_probe(outputs[0].detach(), self._generator)]
        pairs = [pair for pair in zip(outputs, gradients, strict=False) if pair[1] is not None]
        torch.autograd.backward(*zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True))
        return [tensor.grad for tensor in inputs]

    def _forward(self, turn: int, batch: Tensor, given: Any) -> Any:
        self._turn, self._given = turn, given
        with suppress(_TurnIsOver):
            mask = torch.ones_like(batch)
            self._result = self._model.network(input_ids=batch, attention_mask=mask, use_cache=False).logits
        result, self._result, self._given = self._result, None, None
        return result

    def _layer(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if index < self._turn:
            replay = torch.clone if index == self._turn - 1 else torch.detach
            return pytree.tree_map_only(Tensor, replay, self._given)
        self._result = forward(*args, **kwargs)
        raise _TurnIsOver


class _TurnIsOver(Exception):
    """The layer whose turn it was has run, so the rest of the forward pass is not needed."""


def _floats(tensors: Any) -> list[Tensor]:
    return [
        leaf for leaf in pytree.tree_leaves(tensors) if torch.is_tensor(leaf) and leaf.is_floating_point()
    ]


def _fisher_probe(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random gradient g. Moving the logits by d costs a KL of half the mean of (g . d)^2.

    The gradient of a sampled label's loss has the same mean, but a few unlikely labels would swamp it.
    """
    roots = logits.flatten(0, -2).softmax(-1).sqrt_()
    tokens, vocabulary = roots.shape
    signs = torch.randint(2, (tokens + vocabulary - 1,), generator=generator) * 2.0 - 1
    probe = roots * signs.unfold(0, vocabulary, 1)  # Each token takes another stretch of the signs.
    return probe.addcmul_(roots.square_(), probe.sum(-1, keepdim=True), value=-1).view(logits.shape)
