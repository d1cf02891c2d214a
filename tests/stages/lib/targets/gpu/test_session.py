"""A program runs on the adapter, with its state there, through our runtime and without it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

import pipeline
from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.interface import RETAINED, Port
from stages.lib.ir.lowering import serialised
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.probes.statistics import relative_error
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.spans import Span
from stages.lib.targets.gpu import discovery, provider
from stages.lib.targets.gpu.options import cache_length
from stages.lib.targets.gpu.origins import ELEMENTWISE
from stages.lib.targets.gpu.session import GpuSession
from stages.lib.targets.gpu.states import DeviceStates
from stages.lib.targets.shared.host import ort
from tests.pipeline.server.running import in_thread

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("adapter")]
SHAPES = ("hw=gpu", "prefill_seq_len=16", "ctx_len=256")
HYBRID = ("model=qwen3_5_moe", *SHAPES, "full_batch_size=2", "image_sizes=[[64,96]]")
"""The suite that every target passes validates this build."""
PROMPT = list(range(30, 50))
ON_SHAPES = {"Shape", "Cast", "Gather", "Concat", "Reshape", "ReduceProd", "Squeeze", *ELEMENTWISE}


@pytest.fixture(scope="module")
def hybrid(build):
    return build(*HYBRID, "until=compile").step("compile", "lang").path


@pytest.fixture(scope="module")
def pack(cli, tmp_path_factory):
    """A validated pack, with the default length of a chunk."""
    folder = tmp_path_factory.mktemp("gpu") / "pack"
    ran = cli("pack", "model=llama", "model.layers=1", "hw=gpu", "ctx_len=256", "--out", folder)
    assert ran.status == 0, ran.stderr
    return folder


def test_a_decode_step_is_replayed_with_no_product_on_the_cpu_and_only_logits_come_back(hybrid, monkeypatch):
    with closing(GpuSession(hybrid, RunOptions())) as session:
        sequences = Sequences(ProgramSpec.read(hybrid), session, session)
        for spans in ({0: Span(PROMPT), 1: Span(PROMPT[:3])}, {0: Span([5]), 1: Span([6])}, {0: Span([5])}):
            sequences.extend(spans)
        copy, copied = ort.copy_tensors, []
        monkeypatch.setattr(ort, "copy_tensors", lambda a, b: (copied.append(a[0].shape()), copy(a, b)))
        monkeypatch.setattr(session, "_run_once", None)
        (logits,) = sequences.extend({1: Span([7])}).values()

        assert copied == [[1, 1, logits.shape[-1]]]
        # ONNX Runtime refuses to capture a graph that copies, and to replay on tensors of the host.
        assert session._session._sess.is_webgpu_graph_capture_enabled()
        assert {state.device_name() for state in session.device_rows.leading(0, 1).values()} == {"webgpu"}
        on_cpu = {kind for _, kind in provider.nodes_on_cpu(session._session)}
        assert on_cpu <= ON_SHAPES
        assert session.notes == ()


def test_a_step_is_captured_although_the_model_reads_the_shape_of_a_transposed_tensor(build):
    built = build("model.miniature=lfm2", *SHAPES, "batch_size=2", "until=compile")
    with closing(GpuSession(built.step("compile", "lang").path, RunOptions())) as session:
        assert session.captures


def test_capturing_a_step_does_not_advance_a_recurrent_state(hybrid):
    with closing(GpuSession(hybrid, RunOptions())) as session:
        logits = []
        for session.captures in (False, True):
            sequences = Sequences(ProgramSpec.read(hybrid), session, session)
            logits.append([sequences.extend({0: Span(ids)})[0] for ids in (PROMPT[:3], [5], [6], [7])])
    np.testing.assert_array_equal(*logits)


def test_a_snapshot_moves_a_sequence_to_another_slot_and_never_leaves_the_device(hybrid, monkeypatch):
    with closing(GpuSession(hybrid, RunOptions())) as session:
        monkeypatch.setattr(session, "read_state", None)
        sequences = Sequences(ProgramSpec.read(hybrid), session, session)
        sequences.extend({0: Span(PROMPT)})
        sequences.restore(1, snapshot := sequences.snapshot(0))
        for token in (5, 6, 7):
            np.testing.assert_array_equal(*sequences.extend({0: Span([token]), 1: Span([token])}).values())
        kept = sequences.allocator.snapshots[snapshot].fixed.states
        assert {copy.device_name() for copy in kept.values()} == {"webgpu"}


@pytest.mark.parametrize(
    ("bank_rows", "runs"), [(5, [3, 1, 2, 4, 3]), (2, [1, 1, 1, 1, 1, 1, 2, 2, 1, 1, 1])]
)
def test_a_run_takes_only_busy_slots_also_where_no_binding_holds_them_all(
    build, adapter, monkeypatch, bank_rows, runs
):
    """The keys and values are fp16, and so few steps are kept that one is captured twice."""
    built = build(
        "model=llama",
        "model.layers=1",
        *SHAPES,
        "full_batch_size=5",
        "hw.fp16_kv_cache=true",
        "until=compile",
    )
    spec = ProgramSpec.read(folder := built.step("compile").path)
    _, heads, _, width = (keys := spec.interface.states[0]).shape
    assert keys.dtype == "float16"
    binding = bank_rows * heads * cache_length(spec.shapes) * width * 2
    monkeypatch.setattr(discovery, "adapters", lambda: (replace(adapter, binding_bytes=binding),))
    monkeypatch.setattr("stages.lib.targets.gpu.session._KEPT_STEPS", 2)
    prompts, taken = {slot: PROMPT[slot : 2 * slot + 3] for slot in range(5)}, []
    with closing(GpuSession(folder, RunOptions())) as session:
        sequences, run = Sequences(spec, session, session), session.run
        sequences.extend({slot: Span(prompt) for slot, prompt in prompts.items()})
        monkeypatch.setattr(
            session, "run", lambda feeds, **_: taken.append(len(feeds["input_ids"])) or run(feeds)
        )
        last = {}
        for token, busy in enumerate(([0, 2, 4], [3], [1, 4], [0, 1, 2, 3], [1, 3, 4])):
            last |= sequences.extend({slot: Span([token]) for slot in busy})
            prompts |= {slot: [*prompts[slot], token] for slot in busy}
        assert taken == runs
        for slot, prompt in prompts.items():
            sequences.release_all()
            assert relative_error(last[slot], sequences.extend({0: Span(prompt)})[0]).max() < 1e-2


def test_a_node_that_falls_back_is_named_and_the_program_still_runs(pack):
    (folder,) = (file.parent for file in pack.glob(f"*/*/{ProgramSpec.FILE}"))
    model = ir.load(folder / (spec := ProgramSpec.read(folder)).graph)
    (layer,), op = model.functions.values(), GraphBuilder("lacking/")
    layer.outputs[0] = op.Shrink(layer.outputs[0], lambd=0.0)
    layer.graph.extend(op.nodes)
    with closing(GpuSession(folder, RunOptions(), serialised(model))) as session:
        assert "leaves Shrink to the CPU" in session.notes[0] and "cannot capture" in session.notes[1]
        sequences = Sequences(spec, session, session)
        *_, actual = [
            sequences.extend({0: Span(ids)})[0] for ids in (PROMPT[:-2], PROMPT[-2:-1], PROMPT[-1:])
        ]
    with pipeline.load_program(pack) as program:
        assert relative_error(actual, program.logits([PROMPT])).max() < 1e-2


def test_an_adapter_without_fp16_computes_in_float32(pack, adapter, build, monkeypatch):
    on_cpu = build("model=llama", "model.layers=1", "until=compile").step("compile").path
    monkeypatch.setattr(discovery, "adapters", lambda: (replace(adapter, has_fp16=False),))
    with pipeline.load_program(pack) as program, pipeline.load_program(on_cpu) as reference:
        assert program.runner.endswith("in fp32 since it lacks fp16")
        assert relative_error(program.logits([PROMPT]), reference.logits([PROMPT])).max() < 1e-4


def test_two_programs_can_run_on_two_threads(pack):
    def logits_of(program):
        return np.stack([program.logits([PROMPT[:length]]) for length in range(1, 13)])

    with pipeline.load_program(pack) as first, pipeline.load_program(pack) as second:
        alone = logits_of(first)
        with ThreadPoolExecutor(2) as pool:
            for together in pool.map(logits_of, (first, second)):
                np.testing.assert_allclose(together, alone, atol=1e-2)


def test_a_pack_answers_through_the_server(pack):
    with pipeline.load_program(pack) as program, in_thread(program) as server:
        (expected,) = program.generate(["Hello"], max_new_tokens=5, chat=False).outputs
        request = {"model": "tiny", "prompt": "Hello", "max_tokens": 5, "temperature": 0}
        status, answer = server.fetch("/v1/completions", request)
    assert (status, answer["choices"][0]["text"]) == (200, expected.text)
    assert answer["usage"]["completion_tokens"] == 5


def test_a_pack_runs_in_plain_onnx_runtime(pack, adapter):
    prompt = list(range(30, 180))  # This is longer than the chunks that the pack was built for.
    with pipeline.load_program(pack) as program:
        expected = program.logits([prompt])
        assert adapter.name in program.runner
        assert ("timings say nothing about a GPU" in program.runner) == (adapter.kind == "software")
    options = ort.SessionOptions()
    devices = [device for device in ort.get_ep_devices() if device.ep_name == "WebGpuExecutionProvider"]
    options.add_provider_for_devices(devices[:1], {"enableInt64": "1"})
    session = ort.InferenceSession(pack / "language" / "lang.onnx", options, enable_fallback=False)
    states = [port for port in session.get_inputs() if port.name.startswith("past_")]
    state = {port.name: np.zeros((1, *port.shape[1:]), np.float32) for port in states}
    for positions in (np.arange(149), np.arange(149, 150)):
        tokens = {"input_ids": np.take(prompt, positions)[None], "position_ids": positions[None]}
        logits, *retained = session.run(["logits", *(name + RETAINED for name in state)], tokens | state)
        state = dict(zip(state, retained, strict=True))
    assert relative_error(logits[0], expected).max() < 1e-2


def test_lookup_is_off_unless_it_is_asked_for_and_then_gives_the_same_tokens(pack):
    outputs = []
    for method in (None, "lookup"):
        with pipeline.load_program(pack, speculation=method) as program:
            settings = {"max_new_tokens": 24, "logit_bias": {30: 100.0, 31: 100.0}, "logprobs": 0}
            outputs += program.generate([[30] * 9 + [31] * 9], **settings).outputs
    plain, guessed = outputs
    assert guessed.token_ids == plain.token_ids
    assert guessed.accepted_tokens > plain.draft_tokens == 0
    actual, expected = ([each.logprob for each in output.logprobs] for output in (guessed, plain))
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_a_run_on_the_first_rows_leaves_the_others_alone_whatever_their_size(adapter):
    session = provider.load(provider.tiny_graph({"x": np.float32}, lambda op, x: [op.Neg(x)]))
    for width in (1, 6):
        states = DeviceStates(session, [Port("state", "float32", (1, width), "recurrent")], 5, adapter, 0)
        states.write({"state": np.full((5, 1, width), 7, np.float32)})
        with states.sparing_others(0, 1):
            provider.run(session, [np.ones((1, 1, width), np.float32)], [states.leading(0, 1)["state"]])
        assert [set(row.flat) for row in states.read(["state"])["state"]] == [{-1}, {7}, {7}, {7}, {7}]
