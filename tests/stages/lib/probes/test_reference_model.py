from functools import partial

import numpy as np
import pytest

from stages.lib.probes import attention_blocks, linear_products, lockstep, reference_model
from stages.lib.probes.reference_model import ReferenceModel
from stages.progress import Progress
from tests.support.checkpoints import load, miniature


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss", "qwen3_moe"])
def test_the_ways_of_running_a_large_model_give_the_same_logits(tmp_path, monkeypatch, model_type):
    loaded = load(miniature(model_type, tmp_path), tmp_path)

    def logits(layerwise):
        reference, held = (
            ReferenceModel(loaded.folder, loaded.checkpoint, Progress(), layerwise=layerwise),
            [],
        )

        def count_layers(_):
            held.append(sum(not next(layer.parameters()).is_meta for layer in reference.layers))

        calls = [partial(reference.logits, [range(length)], [length - 1]) for length in (40, 9, 30)]
        return np.concatenate(reference.run(calls, count_layers)), max(held)

    whole, _ = logits(False)
    monkeypatch.setattr(attention_blocks, "_MAX_SCORES", 1000)
    monkeypatch.setattr(reference_model, "_MANY_WEIGHTS", 1000)
    monkeypatch.setattr(linear_products, "_LARGE", 1000)
    monkeypatch.setattr(linear_products, "_PIECE", 20_000)
    monkeypatch.setattr(lockstep, "_ENOUGH_TOKENS", 45)
    pieces, most_held = logits(True)
    assert most_held == 1
    np.testing.assert_allclose(pieces, whole, atol=1e-4)
