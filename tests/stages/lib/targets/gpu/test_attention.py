"""Attention is right at any length of chunk, and no tensor of it outgrows a binding unnoticed."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import pipeline
from stages.errors import InputError, StageError
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.probes.statistics import relative_error
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Span
from stages.lib.targets.gpu import discovery, options, provider
from stages.lib.targets.gpu.lowerings.attention import patch_attention
from stages.lib.targets.gpu.session import GpuSession

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("adapter")]
WIDTH = 32
PROMPT = list(range(30, 200))


def logits(folder):
    """Return those after prompts that end on either side of the fused operator's limit, and of a chunk's."""
    with pipeline.load_program(folder) as program:
        return np.concatenate([program.logits([PROMPT[:n]]) for n in (31, 32, 97, 170)])


@pytest.mark.parametrize(
    "model",
    ["llama", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("gpt_oss", "gemma3_text"))],
)
def test_a_small_binding_splits_the_cache_and_the_scores(build, adapter, monkeypatch, tmp_path, model):
    """gpt_oss has sinks and a window, which takes the portable lowering."""
    sizes = f"model.miniature={model}", "model.layers=2", "precision=fp32", "until=compile"
    expected = logits(build(*sizes).step("compile").path)
    monkeypatch.setattr(options, "SMALLEST_BINDING", 2**16)
    # No other test builds with this context, so the smaller binding reaches no cache entry of theirs.
    folder = build(*sizes, "hw=gpu", "prefill_seq_len=96", "ctx_len=300").step("compile").path
    assert any("_part1" in port.name for port in ProgramSpec.read(folder).interface.states)
    assert relative_error(logits(folder), expected).max() < 1e-4


def test_a_tensor_past_one_binding_fails_the_run(build, adapter, monkeypatch):
    built = build("model=llama", "model.layers=1", "hw=gpu", "ctx_len=256", "until=compile")
    folder = built.step("compile").path
    monkeypatch.setattr(discovery, "adapters", lambda: (replace(adapter, binding_bytes=2**17),))
    with closing(GpuSession(folder, RunOptions())) as session:
        sequences = Sequences(ProgramSpec.read(folder), session, session)
        sequences.extend({0: Span(PROMPT[:40])})
        with pytest.raises(StageError, match=r"larger than the adapter can bind. Lower prefill_seq_len"):
            sequences.extend({0: Span(PROMPT)})
    monkeypatch.setattr(discovery, "adapters", lambda: (replace(adapter, binding_bytes=2**12),))
    with pytest.raises(InputError, match=r"One sequence has .* of state in one tensor"):
        GpuSession(folder, RunOptions())


def test_an_image_may_have_more_patches_than_the_fused_operator_takes():
    query, key, value = np.random.default_rng(0).standard_normal((3, 70, 16, WIDTH), np.float32)
    feeds = {"query": query, "key": key, "value": value}
    graph = provider.tiny_graph(
        dict.fromkeys(feeds, np.float32),
        lambda *given: [patch_attention(*given, heads=16, scale=WIDTH**-0.5)],
    )
    powers = np.exp(np.einsum("qhw,khw->hqk", query, key) * WIDTH**-0.5)
    expected = np.einsum("hqk,khw->qhw", powers / powers.sum(-1, keepdims=True), value)
    assert relative_error(provider.load(graph).run(None, feeds)[0], expected.reshape(70, -1)).max() < 1e-5
