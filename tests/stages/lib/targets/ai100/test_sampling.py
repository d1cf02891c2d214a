"""The stand-in card draws the tokens that the host would, and sends logits only where they are needed."""

import sys

import numpy as np
import pytest

import pipeline
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.sampling.sampler import Sampler, Sampling
from stages.lib.runtime.scheduling.batcher import Batcher
from stages.lib.runtime.spans import Span
from stages.lib.targets.ai100.graph import operators
from stages.lib.targets.ai100.sampling import ports
from tests.stages.lib.runtime.serving import request, serve
from tests.stages.lib.runtime.speculation.test_same_tokens import GRAMMAR, grammars
from tests.stages.lib.targets.ai100.second_compiler import at_static_shapes, run_on_both
from tests.stages.lib.targets.ai100.test_known_forms import inlined
from tests.stages.lib.targets.test_guesses import MODELS

SHAPES = ("hw=ai100", "prefill_seq_len=16", "ctx_len=96", "until=compile")
GUIDED = ("hw.sampler=guided", "full_batch_size=3")
PROMPTS = [[*range(40, 40 + length)] for length in (20, 1, 17, 33)]
GREEDY = [
    Sampling(),
    Sampling(repetition_penalty=0.3),  # This one favours what has been seen, so each of its marks counts.
    Sampling(presence_penalty=-1.0, repetition_penalty=1.3),
    Sampling(no_repeat_ngram_size=1, suppress_tokens=range(100, 400)),
]


@pytest.fixture
def compiled(build, sdk):
    def program(model, *overrides):
        return (
            build(*MODELS[model].split(), *SHAPES, f"hw.sdk_root={sdk.root}", *overrides).step("compile").path
        )

    return program


@pytest.fixture
def load(compiled, sdk):
    sdk.plug_in()
    return lambda *overrides: pipeline.load_program(compiled(*overrides), sdk_root=str(sdk.root))


def crossings(port):
    return sum(any(name.startswith(port) for name in names) for _, names in sys.modules["qaicrt"].transfers)


def two_turns(program, **decoding):
    """The second turns reuse a prefix, of which the card's buffers know nothing."""
    program.sequences.release_all()
    batcher, prompts = Batcher(program.sequences), PROMPTS
    for _ in range(2):
        asked = [request(p, 9, sampling=s, **decoding) for p, s in zip(prompts, GREEDY, strict=True)]
        (constraint,) = grammars(program).constraints(GRAMMAR, 1)
        outputs = serve(batcher, *asked, request([41], 12, constraint=constraint, **decoding))
        prompts = [[*prompt, *each.token_ids, 9] for prompt, each in zip(prompts, outputs, strict=False)][
            ::-1
        ]
    return [*prompts, outputs[-1].token_ids], sum(len(each.seen_logits) for each in asked)


@pytest.mark.parametrize(
    ("model", "overrides", "on_host"),
    [
        ("hybrid", GUIDED, 4),
        pytest.param(
            "dense",
            ("hw.sampler=device", "batch_size=2", "mode=disaggregated"),
            12,
            marks=pytest.mark.exhaustive,
        ),
        pytest.param("windowed", (*GUIDED, "kv_cache_batch_size=5"), 4, marks=pytest.mark.exhaustive),
    ],
    ids=["guided", "no masks, taking turns", "spare slots"],
)
@pytest.mark.slow
def test_greedy_tokens_are_the_hosts_with_penalties_bans_and_a_grammar(load, model, overrides, on_host):
    with load(model, *overrides) as program:
        expected, chosen_on_host = two_turns(program, logprobs=0)
        assert chosen_on_host == 36
        assert two_turns(program) == (expected, on_host)


def test_a_larger_top_k_than_the_card_takes_is_drawn_on_the_host_and_the_cache_stays_mxint8(load):
    with load("dense", *GUIDED, "hw.max_top_k=8", "hw.mxint8_kv_cache=true") as program:
        for top_k, fetched in ((8, 1), (9, 7)):
            program.generate([[5]], max_new_tokens=6, ignore_stop=True, temperature=1, top_k=top_k)
            assert crossings(ports.KEPT_LOGITS) == fetched
        (files,) = program.bundle.programs.values()
        assert "past_key.0\n   Precision: mxint8" in (files.folder / "custom_io.yaml").read_text()


def test_logits_and_buffers_cross_the_bus_once_for_a_request(load):
    with load("dense", *GUIDED) as program:
        program.generate(
            [PROMPTS[0][:9]], max_new_tokens=20, ignore_stop=True, temperature=1, top_k=9, presence_penalty=1
        )
        assert (crossings("next_tokens"), crossings(ports.KEPT_LOGITS), crossings(ports.SEEN)) == (20, 1, 1)
        program.generate([[5]], max_new_tokens=6, ignore_stop=True, temperature=1)
        assert crossings(ports.KEPT_LOGITS) == 7


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0.7, top_k=12),
        Sampling(1.5, 0.6, top_k=40, repetition_penalty=2),
        Sampling(0.3, top_k=512, min_p=0.1),
    ],
    ids=["top-k", "top-p", "min-p"],
)
def test_draws_have_the_hosts_distribution(load, sampling):
    """Evenly spaced numbers stand for the random ones, so each token's count is right to within one."""
    count = 300
    with load("dense", *GUIDED) as program:
        sequences, drawn = program.sequences, []
        (logits,) = sequences.extend(dict.fromkeys(range(3), Span([40, 41, 42])))[0]
        seen = [42, *np.argsort(-logits)[:3]]
        for numbers in ((np.arange(count) + 0.5) / count).reshape(-1, 3):
            draws = [Sampler(sampling, 0, seen).draw_for(sequences.runner.sampler) for _ in numbers]
            for slot, draw in enumerate(draws):
                draw.random = numbers[slot]
                sequences.rewind(slot, 2)
            sequences.extend({slot: Span([42], draw=draw) for slot, draw in enumerate(draws)})
            drawn += [draw.token for draw in draws]
    expected = []
    for number in (np.arange(count) + 0.5) / count:
        host = Sampler(sampling, 0, seen)
        host._random = type("Fixed", (), {"random": lambda self, number=number: number})()
        expected.append(host.choose(logits))
    counts = [np.bincount(each, minlength=len(logits)) for each in (drawn, expected)]
    assert np.count_nonzero(counts[1]) > 3 and np.abs(counts[0] - counts[1]).max() <= 2


def test_logits_that_are_not_finite_fail_their_request(load):
    with load("dense", *GUIDED) as program:
        batcher, served = Batcher(program.sequences), request([40, 41], 5)
        batcher.scheduler.add([served])
        batcher.step()
        sys.modules["qaicrt"].active[0].memory["past_value.0"][:] = np.nan
        batcher.step()
        assert "not finite" in str(served.error) and len(served.token_ids) == 1


@pytest.mark.slow
def test_the_sampler_has_known_operators_and_a_second_compiler_agrees_on_it(compiled):
    folder, random = compiled("dense", *GUIDED), np.random.default_rng(0)
    spec, graph = ProgramSpec.read(folder), inlined(folder)
    assert {node.op_type for node in graph.node} <= operators.KNOWN
    assert "penalty_buffer" not in (folder / "custom_io.yaml").read_text()
    for symbols in spec.specializations:
        feeds = {}
        for port in graph.input:
            tensor = port.type.tensor_type
            values = random.uniform(
                0.3, 0.9, [symbols.get(d.dim_param, d.dim_value) for d in tensor.shape.dim]
            )
            kinds = {1: values.astype("f4"), 6: (values * 50).astype("i4"), 7: (values * 50).astype("i8")}
            feeds[port.name] = kinds.get(tensor.elem_type, values > 0.6)
        feeds["position_ids"][:] = 5 + np.arange(symbols["seq_len"])
        feeds["batch_index"][:, 0] = np.arange(symbols["batch_size"])[::-1]
        theirs, ours, rank = run_on_both(at_static_shapes(folder, spec, symbols), feeds)
        assert rank <= operators.KNOWN_RANK
        for actual, expected in zip(theirs, ours, strict=True):
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), atol=1e-4)


@pytest.mark.exhaustive
def test_a_pack_that_samples_validates_and_runs_on_the_host_too(cli, sdk, tmp_path):
    sdk.plug_in()
    asked = (
        "model=qwen3_vl_moe",
        "model.layers=2",
        "image_sizes=[[64,96]]",
        "hw.fp32_nodes=auto",
        *SHAPES[:-1],
    )
    ran = cli("pack", *asked, *GUIDED, f"hw.sdk_root={sdk.root}", "--out", tmp_path / "pack")
    assert ran.status == 0, ran.stderr
    outputs = []
    for root in (sdk.root, tmp_path):
        with pipeline.load_program(tmp_path / "pack", sdk_root=str(root)) as program:
            outputs.append(program.generate(PROMPTS, max_new_tokens=5).outputs)
            assert ("not a card" in program.runner) == (root == tmp_path)
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("hw=ai100 hw.sampler=device speculation.method=lookup", "cannot be combined"),
        ("hw=ai100 hw.sampler=card", "host"),
        ("hw=ai100 kv_cache_batch_size=4", "Give full_batch_size=4 or less"),
        ("full_batch_size=2 kv_cache_batch_size=4", "not supported on cpu"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name(cli, overrides, message):
    ran = cli("plan", "model=llama", *overrides.split())
    assert ran.status == 2 and message in ran.stderr
