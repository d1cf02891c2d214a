"""An exported graph chooses LongRoPE's factors as transformers does, without being told the lengths."""

import numpy as np
import onnxruntime as ort
import pytest

from stages.lib.ir.interface import Interface
from tests.support.checkpoints import one_pass, pretrained, resized


@pytest.mark.slow
def test_plain_onnx_runtime_gets_transformers_logits_on_both_sides_of_the_original_context(build, tmp_path):
    folder = resized("phi3", tmp_path, num_hidden_layers=2, original_max_position_embeddings=20)
    export, model = build(f"model={folder}", "until=export").step("export").path, pretrained(folder)
    session, ports = ort.InferenceSession(export / "model.onnx"), Interface.read(export).states
    for length in (20, 21):
        ids = np.arange(100, 100 + length)
        state = {
            port.name: np.zeros(port.sized({"batch_size": 1, "ctx_len": 32}), port.dtype) for port in ports
        }
        feeds = {"input_ids": ids[None], "position_ids": np.arange(length)[None], **state}
        (logits,) = session.run(["logits"], feeds)
        np.testing.assert_allclose(logits[0, -1], one_pass(model, ids)[-1], atol=1e-4)
