"""A request that meets an infinity fails alone. It leaves nothing in its slot that a later one would read."""

from functools import cache

import numpy as np
import pytest

import pipeline
from stages.errors import InputError
from stages.lib.targets.cpu.compilation import native_sets
from stages.lib.targets.cpu.library import choose_kernels
from stages.lib.targets.shared.host import HostSession
from tests.support.checkpoints import edit_config, miniature, read_config, read_tensors, write_tensors

INFINITE = 77
"""The token whose embedding is NaN, as an infinity is after a norm. An export in fp16 would clip one."""
POISON = [5, INFINITE, *range(100, 160)]
SOUND = [list(range(200, 203)), list(range(210, 231))]
"""Both end before the poisoned places do, and one is padded beside the other."""
LAYERS = {"qwen3_5_text": 4, "falcon_h1": 2, "gpt_oss": 2, "lfm2": 3, "qwen4_text": 4}
"""Between them: delta nets, Mamba, convolutions, n-grams, an indexer, and full and window caches."""
RUNNERS = [*(("cpu", name) for name in native_sets()), ("cpu", "stock"), ("ai100", "auto"), ("gpu", "auto")]
FURTHER = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def write(family):
        folder = edit_config(miniature(family, tmp_path_factory.mktemp(family)), tie_word_embeddings=False)
        tensors = read_tensors(folder)
        [embedding] = (x for name, x in tensors.items() if name.endswith("model.embed_tokens.weight"))
        tensors.setdefault("lm_head.weight", embedding.clone())
        embedding[INFINITE] = np.nan
        write_tensors(folder, tensors)
        return (
            f"model={folder}",
            f"model.layers={min(LAYERS[family], read_config(folder)['num_hidden_layers'])}",
        )

    return write


@pytest.mark.parametrize(("target", "kernels"), RUNNERS)
@pytest.mark.parametrize("slots", ["full_batch_size=2", pytest.param("batch_size=2", marks=FURTHER)])
@pytest.mark.parametrize(
    "family", [name if at < 2 else pytest.param(name, marks=FURTHER) for at, name in enumerate(LAYERS)]
)
def test_the_next_request_is_right(build, checkpoint, request, family, slots, target, kernels):
    if target == "gpu":
        request.getfixturevalue("adapter")
    try:
        choose_kernels(kernels)
    except InputError as error:
        pytest.skip(str(error))
    shapes = (slots, "prefill_seq_len=16", "ctx_len=256", "until=compile")
    path = build(*checkpoint(family), f"hw={target}", *shapes).step("compile").path
    with pipeline.load_program(path, kernels=kernels) as program:

        def answers(prompts):
            options = {"max_new_tokens": 3, "ignore_stop": True, "logprobs": 0, "reuse_prefix": False}
            return [output.logprobs for output in program.generate(prompts, **options).outputs]

        both, alone, beside = answers(SOUND), answers(SOUND[:1]), program.logits([SOUND[1], POISON])[0]
        assert np.isfinite(beside).all()
        assert np.isnan(program.logits([POISON, POISON])).all()
        assert answers(SOUND[:1]) == alone
        assert answers(SOUND) == both


def test_an_older_graph_that_clears_by_multiplying_is_given_zeros(build, checkpoint, monkeypatch):
    shapes = ("full_batch_size=2", "prefill_seq_len=16", "ctx_len=256", "until=compile")
    path = build(*checkpoint("falcon_h1"), "hw=cpu", *shapes).step("compile").path
    run, were_zeros = HostSession.run, []

    def watched(session, feeds, **options):
        [state] = session.read_state(["recurrent_state.0"]).values()
        fresh = feeds["batch_index"][feeds["position_ids"][:, :1] == 0]
        were_zeros.extend(not state[row].any() for row in fresh)
        return run(session, feeds, **options)

    with pipeline.load_program(path, kernels="stock") as program:
        assert np.isnan(program.logits([POISON, POISON])).all()
        monkeypatch.setattr(HostSession, "run", watched)
        program.logits(SOUND)
    assert were_zeros == [True, True]
