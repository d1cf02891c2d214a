"""Published checkpoints build from their Hub ids alone, and give their own libraries' outputs."""

import numpy as np
import pytest

import pipeline
from stages.lib.probes.prose import ESSAY
from tests.support.text_oracles import ours, theirs

TEXTS = [
    "",
    "A fine film.",
    ESSAY * 2,
    "Straße, café, naïve",
    "灯塔在夜里为船只指引方向。",
    "Маяк 🌊 [SEP] <pad>",
    " \n",
]
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "embed",
    "sentence-transformers/all-mpnet-base-v2": "embed",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "embed",
    "intfloat/e5-small-v2": "embed",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "rerank",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "classify",
}


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(model, marks=pytest.mark.exhaustive if at else pytest.mark.slow)
        for at, model in enumerate(MODELS)
    ],
)
def test_fp32_is_within_a_hundred_thousandth(build, model):
    built, use = build(f"model={model}"), MODELS[model]
    assert not built.notes
    with pipeline.load_program(built.programs["text_qpc_path"]) as program:
        found = ours(use, program, TEXTS)
    print(model, np.abs(found - (wanted := theirs(use, model, TEXTS))).max())
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("model", list(MODELS)[1::2])
def test_fewer_bits_pass_validation_with_its_defaults(build, model, precision):
    report = build(f"model={model}", f"precision={precision}").validation
    print(model, precision, figures := report["figures"])
    assert figures.get("cosine", figures.get("top1")) > 0.9
