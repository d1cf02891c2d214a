"""Requests join, leave, share prefixes, drop their last tokens and run short of memory, on every target."""

from functools import cache

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import pipeline
from stages.lib.runtime.scheduling.batcher import Batcher
from stages.lib.runtime.scheduling.scheduler import RequestScheduler
from stages.lib.runtime.state.pages import PageAllocator
from tests.stages.lib.runtime.serving import TURN_END, request, serve, traffic
from tests.support.checkpoints import resized, short_hybrid

CTX_LEN = 128
MODELS = {
    "dense": lambda folder: resized("llama", folder, num_hidden_layers=1),
    "windowed": lambda folder: resized(
        "gemma2", folder, num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"]
    ),
    "hybrid": lambda folder: short_hybrid(folder, "qwen3_5"),
}
TARGETS = ["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("stock", "ai100", "gpu"))]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda kind: MODELS[kind](tmp_path_factory.mktemp(kind)))


@pytest.fixture
def opened(build, checkpoint, sdk, request):
    """Opens a miniature with little more memory for state than it has to have."""

    def load(kind, target):
        hw = {"ai100": ["hw=ai100", f"hw.sdk_root={sdk.root}"], "gpu": ["hw=gpu", "precision=fp32"]}
        if target == "gpu":
            request.getfixturevalue("adapter")
        shapes = ("full_batch_size=3", "prefill_seq_len=16", f"ctx_len={CTX_LEN}", "until=compile")
        built = build(f"model={checkpoint(kind)}", "model.vision=false", *shapes, *hw.get(target, ()))
        sdk.plug_in()
        options = {
            "threads": 1,
            "sdk_root": str(sdk.root),
            "kernels": "stock" if target == "stock" else "auto",
        }
        with pipeline.load_program(built.step("compile").path, **options) as program:
            allocator = program.sequences.allocator
            before = allocator.used_bytes
            program.generate([[9] * (CTX_LEN - 1)], max_new_tokens=1)
            if not allocator.copies_cheaply:  # Another prompt sends this one's state to the host.
                program.sequences.restore(1, next(iter(allocator.snapshots)))
            # Pages get room for one whole request, slots for two, and a device for a few kept prefixes.
            budget = before * 3 // 4 or 5 * max(allocator.used_bytes, 1 << 15) // 4
        return pipeline.load_program(built.step("compile").path, state_memory=budget, **options)

    return load


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", MODELS)
def test_each_request_gets_what_it_gets_alone(opened, monkeypatch, kind, target):
    set_aside, served = [], []
    original = RequestScheduler._set_aside
    monkeypatch.setattr(
        RequestScheduler,
        "_set_aside",
        lambda *given, keep=True: set_aside.append(keep) or original(*given, keep=keep),
    )

    @settings(
        max_examples=3 if target == "cpu" or kind == "dense" else 1,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(seed=st.integers(0, 2**16))
    def check(seed):
        batcher = Batcher(sequences, [TURN_END])
        served.extend(
            completions := traffic(batcher, sequences, seed, 14, is_exact, within_budget, longest=40)
        )
        for each in completions:
            decoding = {"sampling": each.decoding.sampling, "reuse_prefix": False}
            serve(batcher, alone := request(each.prompt, each.max_new_tokens, each.index, **decoding))
            count = len(each.token_ids) if each.finish_reason == "cancelled" else None
            assert each.wait().token_ids == alone.token_ids[:count]
            if is_exact:
                np.testing.assert_array_equal(each.seen_logits, alone.seen_logits[:count])

    def within_budget():
        assert sequences.allocator.used_bytes <= sequences.allocator.budget

    with opened(kind, target) as program:
        assert ("on the CPU" in program.runner) == (target in ("cpu", "stock"))
        sequences = program.sequences
        is_exact = isinstance(sequences.allocator, PageAllocator)
        assert is_exact == ("with our" in program.runner)
        check()
    assert any(each.finish_reason == "cancelled" for each in served)
    assert any(each.cached_tokens for each in served)
    # A device's slots are always there, so only its kept prefixes can run short of memory.
    assert any(set_aside) or target in ("ai100", "gpu")
