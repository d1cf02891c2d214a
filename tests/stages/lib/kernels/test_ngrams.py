"""The n-gram hash at Qwen4's published sizes, where a miniature's ids and tables are too small to tell."""

import itertools

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
import torch
from transformers.models.qwen4_moe.modeling_qwen4_moe import Qwen4MoeTextConfig, Qwen4MoeTextNGramEmbedding

from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.lowering import lower, serialised
from stages.lib.ir.scope import GraphOptions
from stages.lib.ir.weight_spec import KERNELS
from stages.lib.targets.ai100.graph.dialect import DIALECT
from stages.lib.targets.shared.host import ort

INT64, EOS = ir.DataType.INT64, 248044


class Rows(torch.nn.Module):
    """An embedding that gives each row's number, in place of a table of 320 million rows."""

    weight = torch.zeros(1)

    def forward(self, rows):
        return rows[..., None]


def session(module):
    op, ids = GraphBuilder(), ir.val("ids")
    settings = {
        "multipliers": module.layer_multipliers.tolist(),
        "orders": [2] * 8 + [3] * 8 + [4] * 8,
        "sizes": module.head_vocab_sizes,
        "separator": EOS,
    }
    body = op.graph([ids], [op.NGramRows(ids, domain=KERNELS, **settings)])
    op, inputs = GraphBuilder(), [ir.val(name, INT64, ["b", "s"]) for name in ("input_ids", "position_ids")]
    rows = op.Identity(op.Layer(inputs[0], domain=KERNELS, kind="Layer0", prefix="", index=0))
    rows.name, rows.dtype = "logits", INT64
    kind = ir.Function(KERNELS, "Layer0", graph=body, attributes=())
    source = ir.Model(op.graph(inputs, [rows]), ir_version=10, functions=[kind])
    return ort.InferenceSession(serialised(lower(source, DIALECT, GraphOptions(None, slots=False))[0]))


def test_rows_are_transformers_own_across_chunks_and_separators_with_the_state_in_bf16():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn, "Embedding", lambda *_: Rows())
        module = Qwen4MoeTextNGramEmbedding(Qwen4MoeTextConfig(ngram_size=4, eos_token_id=EOS), 48, 0)
    ids = np.random.default_rng(0).integers(0, module.unigram_vocab_size, (2, 24))
    ids[0, [3, 9, 10, 14]], ids[1, :3] = EOS, [0, 2047, module.unigram_vocab_size - 1]
    expected = module(torch.tensor(ids), None).numpy()

    hash_chunk, state = session(module), np.full((2, 1, 3, 3), 7, np.float32)
    for start, stop in itertools.pairwise([0, 1, 2, 10, 11, 15, 24]):
        chunk, positions = np.full((2, 2, 9), [[[5]], [[-1]]])
        chunk[:, : stop - start], positions[:, : stop - start] = ids[:, start:stop], range(start, stop)
        feeds = {"input_ids": chunk, "position_ids": positions, "ngram_state.0": state}
        rows, state = hash_chunk.run(None, feeds)
        np.testing.assert_array_equal(rows[:, : stop - start], expected[:, start:stop])
        state = state.astype(ml_dtypes.bfloat16).astype(np.float32)
