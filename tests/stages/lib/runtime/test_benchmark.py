from types import SimpleNamespace

import numpy as np
import pytest

from stages.errors import InputError
from stages.lib.runtime.benchmark import measure
from stages.lib.runtime.options import BenchOptions
from stages.lib.runtime.results import Generation, Metrics, Spread
from stages.progress import Progress


def test_warm_up_is_left_out_of_the_median_and_the_spread():
    times, calls = iter([99, 3, 1, 8, 99, 30, 20, 10]), []

    def generate(prompts, *, max_new_tokens, ignore_stop, reuse_prefix, checkpoint_settings):
        assert not reuse_prefix
        calls.append((np.shape(prompts), max_new_tokens, ignore_stop))
        return Generation([], Metrics(next(times), 5, 6, 7))

    program = SimpleNamespace(ctx_len=512, slots=2, vocab_size=9, generate=generate)
    short, full = measure(program, BenchOptions(), Progress())
    assert calls == [((2, 32), 32, True)] * 4 + [((2, 480), 32, True)] * 4
    assert (short.metrics["ttft_s"], full.metrics["ttft_s"]) == (Spread(3, 1, 8), Spread(20, 10, 30))
    assert list(full.metrics) == ["ttft_s", "decode_tokens_per_s", "total_tokens_per_s", "e2e_s"]


def test_the_default_shrinks_to_a_small_context_and_a_given_length_must_fit():
    assert BenchOptions().lengths(16) == (8, {"short": 8, "full": 8})
    with pytest.raises(InputError, match="no room"):
        BenchOptions(max_new_tokens=16).lengths(16)


@pytest.mark.parametrize("options", [{"repeats": 0}, {"warmup": -1}, {"max_new_tokens": 1}], ids=str)
def test_counts_out_of_range_are_refused(options):
    with pytest.raises(InputError, match="or more"):
        BenchOptions(**options)
