"""Records what transformers' own draft head predicts from the model's final hidden states on one probe."""

from collections.abc import Sequence
from pathlib import Path

import torch

from stages.lib.models.draft_head import HEAD, empty_head
from stages.lib.probes.arrays import save_arrays
from stages.lib.probes.inputs import Probe
from stages.lib.probes.reference_model import ReferenceModel
from stages.lib.uses.generate.outputs import HEAD_LOGITS

_TOKENS = 32
"""The head's logits are compared after this many of the probe's first tokens."""


class HeadReference:
    def __init__(self, reference: ReferenceModel, probes: Sequence[Probe]) -> None:
        self._reference = reference
        text = (probe for probe in probes if not probe.grids and len(probe.token_ids) > _TOKENS)
        self._probe = min(text, key=lambda probe: len(probe.token_ids))
        self._ids = torch.tensor([self._probe.token_ids])

    def run_model(self) -> None:
        """This is a call for `ReferenceModel.run`. It takes the whole probe, to route as the others do."""
        ids, model = self._ids, self._reference.network.base_model
        result = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        self._hidden = result.last_hidden_state[:, :_TOKENS]

    def save(self, out: Path) -> None:
        head, following = empty_head(self._reference.network), self._ids[:, 1 : _TOKENS + 1]
        self._reference.load(head, HEAD)
        with torch.no_grad():
            hidden = head.forward_layer(
                0, self._hidden, torch.arange(_TOKENS)[None], None, input_ids=following
            )
            save_arrays(out, HEAD_LOGITS, {self._probe.name: head.shared_head(hidden)[0].numpy()})
