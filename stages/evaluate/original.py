"""Runs transformers with the original weights on the windows, once for all precisions and targets."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from stages.errors import UnsupportedError
from stages.evaluate.predictions import STATE_TYPE, STATES_FILE, Head
from stages.evaluate.windows import TextWindow, TextWindows
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.probes.reference_model import ReferenceModel
from stages.lib.thread_pools import considerate_threads
from stages.progress import Progress

BATCH_TOKENS = 16384
"""Each layer is loaded once for about this many tokens, whose hidden states are in memory together."""
_SMALL, _HUGE = 2.0**-20, 2.0**60
"""What a model makes of these two products tells how it scales its logits, and where it caps them."""


@considerate_threads()
def run(
    out: Path, options: None, progress: Progress, *, model: Path, text: Path, checkpoint: Checkpoint
) -> None:
    windows = TextWindows.read(text).windows
    with progress.task("Loading transformers' model"):
        reference = ReferenceModel(model, checkpoint, progress, layerwise=True)
    recorder, turns = _Recorder(reference.network), len(windows) * len(reference.layers)
    with (
        progress.task("Running transformers with the original weights", turns) as advance,
        (out / STATES_FILE).open("wb") as file,
    ):
        for batch in _batches(windows):
            for states in reference.run([partial(recorder.states, window) for window in batch], advance):
                file.write(states.astype(STATE_TYPE).tobytes())
    assert recorder.head is not None
    recorder.head.write(out)


class _Recorder:
    """Records what enters a model's output matrix, and finds out what the model does after it."""

    def __init__(self, network: torch.nn.Module) -> None:
        self.head: Head | None = None
        self._network = network
        matrix = network.get_output_embeddings()  # type: ignore[operator]
        names = {id(tensor): name for name, tensor in network.named_parameters()}
        self._names = names[id(matrix.weight)], names.get(id(matrix.bias))
        matrix.register_forward_pre_hook(self._before)
        matrix.register_forward_hook(self._after)

    def states(self, window: TextWindow) -> np.ndarray:
        """Return the hidden state from which each scored token is predicted."""
        token_ids = torch.tensor([[*window.context, *window.scored[:-1]]])
        output = self._network(
            input_ids=token_ids, attention_mask=torch.ones_like(token_ids), use_cache=False
        )
        probed, real = output.logits[0].numpy()
        small, huge = probed[:2].tolist()
        self.head = Head(*self._names, scale=small / _SMALL, cap=huge if huge < _HUGE**0.5 else None)
        if not np.allclose(self.head.finish(self._products), real, rtol=1e-4, atol=1e-4, equal_nan=True):
            raise UnsupportedError(
                f"{type(self._network).__name__} does more to its logits than to scale and cap them, so "
                "evaluate.data cannot compare with it. evaluate.tasks works."
            )
        return self._states[len(window.context) - 1 :]

    def _before(self, _: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        """Let only two rows through: one for the probes, and one that checks what they tell."""
        self._states: np.ndarray = inputs[0][0].numpy()
        return inputs[0][:, [-1, -1]]

    def _after(self, _: torch.nn.Module, inputs: object, products: torch.Tensor) -> None:
        self._products: np.ndarray = products[0, 1].numpy().copy()
        products[0, 0, :2] = torch.tensor([_SMALL, _HUGE])


def _batches(windows: Sequence[TextWindow]) -> Iterator[list[TextWindow]]:
    batch, tokens = [], 0
    for window in windows:
        batch.append(window)
        if (tokens := tokens + len(window.scored)) >= BATCH_TOKENS:
            yield batch
            batch, tokens = [], 0
    yield batch
