"""A CPU program's context and slots are defaults, which whoever opens it may replace."""

import pytest

import pipeline
from tests.pipeline.server.running import as_command
from tests.support.checkpoints import short_hybrid

PROMPTS = [list(range(100, 100 + length)) for length in (70, 3, 41)]


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    folder = short_hybrid(tmp_path_factory.mktemp("resizing"), "qwen3_5")
    return f"model={folder}", "model.vision=false", "prefill_seq_len=16", "validate.random_weights=true"


@pytest.fixture(scope="module")
def pack(cli, overrides, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resizing") / "pack"
    assert cli("pack", *overrides, "ctx_len=48", "--out", folder).status == 0
    return folder


def tokens(program):
    return [each.token_ids for each in program.generate(PROMPTS, max_new_tokens=9, ignore_stop=True).outputs]


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_a_resized_pack_answers_as_a_build_of_those_sizes_does(build, overrides, pack, kernels):
    built = build(*overrides, "ctx_len=96", "full_batch_size=3", "until=compile").step("compile").path
    with pipeline.load_program(built, kernels=kernels) as program:
        expected = tokens(program)
    with pipeline.load_program(pack, kernels=kernels, ctx_len=96, full_batch_size=3) as program:
        assert (program.ctx_len, program.slots, program.token_capacity) == (96, 3, 3 * 96)
        assert tokens(program) == expected


def test_a_context_shorter_than_the_pack_s_probe_is_checked_and_opens(pack, tmp_path, monkeypatch):
    monkeypatch.setenv("PIPELINE_CACHE", str(tmp_path))
    with pipeline.load_program(pack, kernels="stock", ctx_len=8) as program:
        assert len(program.generate([[5, 6]], ignore_stop=True).outputs[0].token_ids) == 6


@pytest.mark.parametrize("sizes", [{"ctx_len": 32}, {"full_batch_size": 2}], ids=str)
def test_fixed_shapes_refuse_other_sizes_by_name(build, sizes):
    built = build(
        "model=llama", "model.layers=1", "hw=ai100", "ctx_len=64", "prefill_seq_len=8", "until=compile"
    )
    with pytest.raises(pipeline.InputError, match="only with ctx_len=64 and full_batch_size=1"):
        pipeline.load_program(built.step("compile").path, **sizes)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ((), "768 tokens fit, in 16 slots."),
        (("ctx_len=100", "full_batch_size=1"), "100 tokens fit, in 1 slot."),
    ],
)
def test_the_server_takes_several_slots_unless_told_and_says_how_many_tokens_fit(pack, words, said):
    with as_command("serve", "--program", pack, *words) as server:
        assert server.banner.strip().endswith(said)
