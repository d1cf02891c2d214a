"""Long contexts: what is chosen for them, and that every form gives transformers' logits."""

from types import SimpleNamespace

import numpy as np
import pytest

import pipeline
from stages.lib.ir.forms import ContextForms
from stages.lib.ir.program_spec import ProgramSpec, Shapes
from stages.lib.models.facts import LayerLayout
from stages.lib.probes.statistics import TOLERANCE, relative_error
from stages.lib.quantize.precision import Precision
from stages.lib.runtime.spans import Span
from stages.lib.targets.ai100.graph.context import choose_context, comp_ctx_lengths, kv_copies
from stages.lib.targets.ai100.options import Hardware
from stages.lib.targets.compile_options import CompileOptions
from tests.support.checkpoints import miniature, one_pass, pretrained, short_hybrid
from tests.support.parts import PARTS

WINDOW = 24
"""This is the sliding window of every miniature that has one."""


def compiled(build, folder, *overrides):
    built = build(f"model={folder}", "model.vision=false", "hw=ai100", "until=compile", *overrides)
    return [step.path for step in built.stages if step.stage == "compile"]


def reference(folder, length):
    ids = np.random.default_rng(0).integers(20, 400, length)
    return ids, one_pass(pretrained(folder), ids)


def assert_continues_like(sequences, ids, expected, prompt):
    """Prefill a prompt over a slot full of NaN, and decode all the tokens after it."""
    sequences.release_all()
    session = sequences.runner._holder
    states = session.read_state([port.name for port in sequences.runner._spec.interface.states])
    session.write_state({name: np.full_like(state, np.nan) for name, state in states.items()})
    spans = [ids[:prompt], *ids[prompt:, None]]
    logits = np.concatenate([sequences.extend({0: Span(span)})[0] for span in spans])
    np.testing.assert_array_less(relative_error(logits, expected[prompt - 1 : len(ids)]), TOLERANCE)


def test_the_hybrid_generates_across_every_length_and_block(build, tmp_path, monkeypatch):
    folder = short_hybrid(tmp_path)
    ids, expected = reference(folder, 255)
    shapes = ("prefill_seq_len=32", "ctx_len=256", "comp_ctx_lengths=[64,128,256]")
    (path,) = compiled(build, folder, *shapes, "hw.attention_block_size=100")
    entries = [(each["seq_len"], each["comp_ctx_lengths"]) for each in ProgramSpec.read(path).specializations]
    assert entries == [(32, 32), (32, 96), (32, 255), (1, 64), (1, 128), (1, 256)]
    with pipeline.load_program(path, threads=1) as program:
        session, read = program._sequences.runner._holder, []

        def run(feeds, run=session.run, **options):
            read.append(len(feeds["comp_ctx_lengths"]))
            return run(feeds, **options)

        monkeypatch.setattr(session, "run", run)
        assert_continues_like(program._sequences, ids, expected, prompt=10)
        assert read == [32] + [64] * 54 + [128] * 64 + [256] * 127
        read.clear()
        assert_continues_like(program._sequences, ids, expected, prompt=255)
        assert read == [32, 96, 96] + [255] * 5


@pytest.mark.parametrize(
    ("model", "overrides", "lengths"),
    [
        ("gpt_oss", "prefill_seq_len=7 hw.attention_block_size=16 comp_ctx_lengths=[40]", {WINDOW, 96}),
        ("mistral", "prefill_seq_len=64 full_batch_size=2 comp_ctx_lengths=[40]", {WINDOW}),
        ("mistral", "prefill_seq_len=64 full_batch_size=2 hw.retain_full_kv=true", {96}),
    ],
    ids=["sinks and blocks", "a chunk of more than two windows", "the full cache"],
)
def test_a_sliding_layer_keeps_its_window_and_goes_around_it(build, tmp_path, model, overrides, lengths):
    folder = miniature(model, tmp_path)
    ids, expected = reference(folder, 95)
    (path,) = compiled(build, folder, "ctx_len=96", *overrides.split())
    spec = ProgramSpec.read(path)
    assert {port.sized(spec.specializations[0])[2] for port in spec.interface.states} == lengths
    assert bool(spec.context.comp_ctx_lengths) == ("comp_ctx_lengths" in spec.interface.names)
    with pipeline.load_program(path, threads=1) as program:
        assert_continues_like(program._sequences, ids[: 3 + 2 * WINDOW + 1], expected, prompt=3)
        assert_continues_like(program._sequences, ids, expected, prompt=90)


def test_both_programs_replicate_kv_heads_for_the_devices_that_decode(build, tmp_path):
    folder = miniature("llama", tmp_path)
    shapes = ("prefill_seq_len=8", "ctx_len=32", "mode=disaggregated", "hw.decode.num_devices=4")

    def heads(paths):
        return {port.shape[1] for path in paths for port in ProgramSpec.read(path).interface.states}

    assert heads(compiled(build, folder, *shapes, "hw.replicate_kv_heads=false")) == {2}
    paths = compiled(build, folder, *shapes)
    assert heads(paths) == {4}
    with pipeline.load_program(paths[0], threads=1) as program:
        assert_continues_like(program._sequences, *reference(folder, 20), prompt=11)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "devices", "copies"),
    [(16, 2, 4, 2), (16, 2, 2, 1), (32, 8, 4, 1), (32, 4, 6, 1), (14, 2, 4, 1), (9, 1, 3, 3), (0, 0, 4, 1)],
)
def test_kv_heads_are_copied_only_where_devices_and_query_heads_then_divide(heads, kv_heads, devices, copies):
    assert kv_copies(heads, kv_heads, devices) == copies


@pytest.mark.parametrize(
    ("part", "shapes", "block"),
    [
        ("lang", Shapes(1, 128, 4096), None),
        ("prefill", Shapes(1, 128, 32768), 1024),
        ("decode", Shapes(1, 128, 32768), 2048),
        ("lang", Shapes(1, 128, 32768, full_batch_size=4), 512),
        ("lang", Shapes(1, 128, 262144), 4096),
    ],
)
def test_the_blocks_of_qwen3_5_35b_on_an_ultra(part, shapes, block):
    facts = SimpleNamespace(layout=LayerLayout(heads=16, kv_heads=2, head_width=256), sliding_window=None)
    options = CompileOptions("ai100", PARTS[part], Precision.MXFP6, Hardware(num_devices=4), shapes)
    assert choose_context(facts, options).attention_block == block


@pytest.mark.parametrize(
    ("given", "ctx_len", "lengths"),
    [
        (None, 4096, ()),
        (None, 10000, (4096, 8192, 10000)),
        (None, 262144, (16384, 32768, 65536, 131072, 262144)),
        ([], 32768, ()),
        ([128, 64, 64, 511, 9000], 512, (64, 128, 512)),
    ],
)
def test_the_lengths_ascend_to_the_context(given, ctx_len, lengths):
    assert comp_ctx_lengths(given, ctx_len) == lengths


@pytest.mark.parametrize("lengths", [(8, 10), (32, 64, 96, 98), (33, 50, 4096)])
def test_prefill_shares_no_length_with_decode_and_reaches_the_last_token(lengths):
    prefill = ContextForms(lengths).read_lengths(PARTS["lang"], 128)
    assert not {0, *lengths} & {*prefill} and prefill[-1] == lengths[-1] - 1


@pytest.mark.parametrize(
    "override", ["comp_ctx_lengths=[0]", "hw.attention_block_size=1", "hw.state_tag=a_b"]
)
def test_a_bad_setting_is_refused_by_name(cli, override):
    ran = cli("plan", "model=llama", "hw=ai100", override)
    assert ran.status == 2 and override.partition("=")[0] in ran.stderr
