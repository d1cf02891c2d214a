"""Built programs on the stand-in card, whose memory starts as NaN and whose bus carries fp16."""

import sys

import numpy as np
import pytest
from PIL import Image

import pipeline
from stages.lib.runtime.spans import Span

SHAPES = ("hw=ai100", "prefill_seq_len=16", "ctx_len=256", "image_sizes=[[64,96],[128,64]]", "until=compile")
HYBRID = ("model=qwen3_5_moe", "model.layers=3", "model.vision=false")
PROMPTS = [np.random.default_rng(length).integers(0, 500, length).tolist() for length in (37, 1, 20)]


@pytest.fixture
def load(build, sdk):
    def load(*overrides, **options):
        path = build(*SHAPES, f"hw.sdk_root={sdk.root}", *overrides).step("compile").path
        return pipeline.load_program(path, sdk_root=str(sdk.root), **options)

    return load


def tokens(program, prompts=PROMPTS, **options):
    with program:
        generation = program.generate(prompts, max_new_tokens=5, ignore_stop=True, **options)
    return [output.token_ids for output in generation.outputs]


def transfers():
    return sys.modules["qaicrt"].transfers


@pytest.mark.parametrize(
    ("devices", "overrides", "runner"),
    [
        (1, [], "device 0"),
        (1, ["batch_size=2"], "device 0"),
        (2, ["full_batch_size=2", "hw.num_devices=2"], "device 0, 1"),
        (2, ["mode=disaggregated"], "device 1"),
        (1, ["mode=disaggregated", "full_batch_size=2"], "device 0"),
    ],
    ids=["plain", "batch", "slots on two devices", "a device each", "taking turns"],
)
@pytest.mark.slow
def test_the_card_gives_the_tokens_of_the_host(load, sdk, devices, overrides, runner):
    on_host = load(*HYBRID, *overrides)
    sdk.plug_in(devices)
    on_card = load(*HYBRID, *overrides)
    assert "not a card: no Cloud AI 100 card is ready" in on_host.runner
    assert on_card.runner == f"Cloud AI 100 ({runner})"
    assert tokens(on_card) == tokens(on_host)
    assert not sys.modules["qaicrt"].active


def test_state_stays_on_the_named_device(load, sdk):
    sdk.behave("prefixed names")
    sdk.plug_in(3)
    tokens(load(*HYBRID, device_ids=[2]))
    assert {(*ids, *sorted(names)) for ids, names in transfers()} == {
        (2, "input_ids", "logits", "position_ids")
    }


def test_spare_slots_keep_more_conversations_on_the_card_than_run_at_once(load, sdk):
    def second_turns(*overrides):
        with load(*HYBRID, "full_batch_size=2", *overrides) as program:
            asked = [[*range(start, start + 20)] for start in (40, 70, 100, 130)]
            for _ in range(2):
                outputs = program.generate(asked, max_new_tokens=3, ignore_stop=True).outputs
                asked = [[*prompt, *each.token_ids, 9] for prompt, each in zip(asked, outputs, strict=True)]
            assert program.slots == 2
            return asked, [each.cached_tokens for each in outputs]

    sdk.plug_in()
    kept, cached = second_turns("kv_cache_batch_size=4")
    assert cached == [22] * 4 and not any("past_key" in name for _, names in transfers() for name in names)
    expected, cached = second_turns()
    assert kept == expected and 0 in cached


def test_an_mxint8_cache_crosses_the_host_once_and_unchanged(load, sdk):
    sdk.plug_in(2)
    combined = tokens(load(*HYBRID, "hw.mxint8_kv_cache=true"), PROMPTS[:1])
    transfers().clear()
    assert tokens(load(*HYBRID, "hw.mxint8_kv_cache=true", "mode=disaggregated"), PROMPTS[:1]) == combined
    crossed = [any(name.startswith("past_key") for name in names) for _, names in transfers()]
    assert crossed == [False, False, True, True, False, False, False]


def test_state_goes_through_the_host_where_the_qpc_lets_no_buffer_be_skipped(load, sdk):
    sdk.install("1.21.0.0")
    sdk.behave("no partial buffers")
    expected = tokens(load(*HYBRID))
    sdk.plug_in()
    assert tokens(load(*HYBRID)) == expected


def test_three_programs_share_one_device_to_answer_about_a_photo(load, sdk, tmp_path):
    Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 50).save(photo := tmp_path / "photo.png")
    overrides = ("model=qwen3_vl_moe", "model.layers=2", "mode=disaggregated")
    expected = tokens(load(*overrides), ["What?", "Where is it?"], images=[photo])
    sdk.plug_in()
    assert tokens(load(*overrides), ["What?", "Where is it?"], images=[photo]) == expected
    assert ["pixel_values" in names for _, names in transfers()].count(True) == 1


@pytest.mark.parametrize("overrides", [[], ["full_batch_size=2", "hw.mxint8_kv_cache=true"]], ids=str)
def test_a_sequence_outlives_another_program_s_turn_on_its_device(load, sdk, overrides):
    sdk.plug_in()
    with load(*HYBRID, *overrides) as program:
        sequences = program._sequences
        sequences.extend({0: Span(PROMPTS[0])})
        snapshot = sequences.snapshot(0)
        expected = sequences.extend({0: Span([7])})[0]
        sequences.restore(0, snapshot)
        tokens(load(*HYBRID, *overrides))
        np.testing.assert_array_equal(sequences.extend({0: Span([7])})[0], expected)


def test_a_program_for_more_devices_than_there_are_runs_on_the_host_and_says_so(load, sdk):
    sdk.plug_in()
    with load(*HYBRID, "full_batch_size=2", "hw.num_devices=2") as program:
        assert "not a card: this machine does not have 2 devices of 16 cores" in program.runner


def test_prefill_and_decode_are_not_split_between_the_host_and_a_card(load, sdk):
    sdk.plug_in()
    with pytest.raises(pipeline.InputError, match="does not have 2 devices"):
        load(*HYBRID, "mode=disaggregated", "hw.prefill.num_devices=2")
    assert not sys.modules["qaicrt"].active


def test_a_card_without_its_python_runtime_is_an_error(load, sdk):
    sdk.plug_in()
    next(sdk.root.rglob("qaicrt.py")).unlink()
    with pytest.raises(pipeline.StageError, match="qaicrt does not import"):
        load(*HYBRID)
