"""What a program that checks guesses gives the compiler, the card, vLLM and a plan."""

import json
import sys

import numpy as np
import pytest

import pipeline
from stages.lib.probes.statistics import relative_error
from stages.lib.runtime.spans import Span
from tests.stages.lib.targets.ai100.vllm_client import Client
from tests.stages.lib.targets.test_guesses import MODELS, SHAPES, TARGETS

REPEATS = {"max_new_tokens": 20, "logit_bias": {7: 100.0}}


@pytest.fixture
def compiled(build, sdk):
    def program(model, *overrides):
        settings = *MODELS[model].split(), *SHAPES, *TARGETS["ai100"].split(), f"hw.sdk_root={sdk.root}"
        return build(*settings, *overrides).step("compile").path

    return program


def transfers():
    return sys.modules["qaicrt"].transfers


def test_the_specializations_are_qefficients(compiled):
    def listed(*overrides):
        text = (compiled("dense", *overrides) / "specializations.json").read_text()
        names = "batch_size", "seq_len", "num_logits_to_keep", "comp_ctx_lengths"
        return [tuple(int(s[n]) for n in names if n in s) for s in json.loads(text)["specializations"]]

    assert listed() == [(1, 16, 1), (3, 1, 1), (3, 4, 4)]
    assert listed("comp_ctx_lengths=[64]") == [(1, 16, 1, 32), (1, 16, 1, 95), (3, 4, 4, 64), (3, 4, 4, 96)]
    assert listed("ctx_len=8192", "speculation.guesses=1") == [(1, 16, 1), (3, 1, 1), (3, 2, 2)]


def test_guesses_and_scoring_spare_runs_and_state_stays_on_the_card(compiled, sdk):
    sdk.plug_in()
    with pipeline.load_program(compiled("hybrid"), sdk_root=str(sdk.root)) as program:
        (output,) = program.generate([[7] * 10], reuse_prefix=False, **REPEATS).outputs
        assert output.token_ids == [7] * 20 and len(transfers()) == 20 - output.accepted_tokens < 9
        ports = {"input_ids", "position_ids", "batch_index", "num_logits_to_keep", "logits"}
        assert all(names == ports for _, names in transfers())
        transfers().clear()
        tokens = [*range(40, 62)]
        scored = program.sequences.extend({0: Span(tokens)}, "all")[0]
        assert len(transfers()) == 6
        singly = [program.sequences.extend({1: Span([token])})[1] for token in tokens]
        assert relative_error(scored, np.concatenate(singly)).max() < 5e-3


def test_a_client_drops_guesses_from_recurrent_state_by_its_positions_alone(compiled, sdk):
    sdk.plug_in()
    path = compiled("mamba")
    settings = json.loads((path / "vllm.json").read_text())
    assert settings["engine_args"]["speculative_config"] == {"method": "ngram", "num_speculative_tokens": 3}
    assert settings["obstacles"] == []
    client, prompt = Client(sdk.root, path / "qpc", mrope=False, **settings["engine_args"]), [*range(40, 50)]
    (answer,) = client.serve([(prompt, 8)])
    assert client.prefill(1, prompt, 0) == answer[0]
    assert client.check(1, [*answer[:2], 5, 6], 10)[:2] == answer[1:3]
    assert client.check(1, answer[2:5], 12) == answer[3:6]
    assert client.decode([(1, answer[5], 15)]) == answer[6:7]


@pytest.mark.exhaustive
def test_a_draft_runs_beside_the_model_where_the_cores_suffice(compiled, sdk):
    sdk.plug_in()
    drafted = "speculation.model=llama", "speculation.method=auto"
    with pipeline.load_program(compiled("dense", *drafted), sdk_root=str(sdk.root)) as program:
        assert program.speculation == () and "take turns with the model" in program.notes[-1]
    with pipeline.load_program(
        compiled("dense", *drafted, "hw.num_cores=8"), sdk_root=str(sdk.root)
    ) as program:
        assert program.generate([[7] * 10], **REPEATS).outputs[0].draft_tokens
        assert program.speculation == ("draft",) and len(sys.modules["qaicrt"].active) == 2
        assert not any(name.startswith("past_") for _, names in transfers() for name in names)


def test_a_plan_calculates_the_gain(cli):
    def guessing(model):
        ran = cli("plan", f"model={model}", "hw=ai100", "speculation.method=lookup", "--json")
        return ran.json["builds"][0]["sizing"][0]["guessing"]

    dense, mixture = guessing("llama"), guessing("qwen3_moe")
    # Bandwidth bounds a dense step, which reads the same weights. Each token of a mixture reads its experts.
    assert dense["cost"] == pytest.approx(1) and dense["gains"]["50%"] == pytest.approx(1.875)
    assert 1.05 < mixture["cost"] < 4 and mixture["gains"]["100%"] == pytest.approx(4 / mixture["cost"])
    shown = cli("plan", "model=llama", "hw=ai100", "speculation.method=lookup")
    assert "step with guesses" in shown.stdout and "4.00 at 100%" in shown.stdout + shown.stderr
