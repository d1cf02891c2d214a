"""Every family and pooling mode gives sentence-transformers' or transformers' own outputs, on each target."""

from functools import cache

import numpy as np
import pytest

import pipeline
from tests.support.text_models import MINIATURES, TEXTS
from tests.support.text_oracles import ours, theirs

expected = cache(theirs)


def texts_for(name):
    """In a chat template, we read a special token's name as text, and sentence-transformers does not."""
    return tuple(text for text in TEXTS if "</s>" not in text or name != "rerank/qwen3")


def error(actual, wanted):
    assert actual.shape == wanted.shape
    return np.abs(actual - wanted).max() / max(np.abs(wanted).max(), 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", MINIATURES)
def test_fp32_gives_their_outputs_on_either_kernels(build, text_model, name):
    use, built = name.partition("/")[0], build(f"model={text_model(name)}")
    assert not built.notes
    for kernels in ("auto", "stock"):
        with pipeline.load_program(built.programs["text_qpc_path"], kernels=kernels) as program:
            assert program.facts.use == use
            together = ours(use, program, texts_for(name))
            assert error(together, expected(use, text_model(name), texts_for(name))) < 1e-5
            if "our" in program.runner:
                alone = np.concatenate([ours(use, program, [text]) for text in texts_for(name)])
                np.testing.assert_array_equal(alone, together)


PRECISIONS = {
    "cpu": ("int8", "int4"),
    "ai100": ("fp16", "mxfp6", "int4"),
    "gpu": ("fp32", "fp16", "int8", "int4"),
    "hexagon": ("fp16", "int8", "int4"),
}
TOLERANCES = {"fp32": 1e-5, "fp16": 0.01, "int8": 0.06}
"""With fewer bits a miniature strays far, so only validation judges those, with the same weights."""
IN_CI = [
    ("embed/qwen3", "cpu", "int8"),
    ("rerank/bert", "cpu", "int4"),
    ("embed/mpnet", "ai100", "fp16"),
    ("rerank/bert", "ai100", "fp16"),
    ("embed/modernbert", "gpu", "fp32"),
    ("embed/bert", "hexagon", "fp16"),
]


def cells():
    """Every miniature in each target's first precision, and an encoder and a decoder in the others."""
    for hw, (first, *others) in PRECISIONS.items():
        found = [(name, hw, first) for name in MINIATURES]
        found += [(name, hw, each) for name in ("embed/qwen3", "rerank/bert") for each in others]
        for cell in found:
            yield pytest.param(*cell, marks=pytest.mark.slow if cell in IN_CI else pytest.mark.exhaustive)


@pytest.mark.parametrize(("name", "hw", "precision"), list(cells()))
def test_each_target_and_precision(build, text_model, request, name, hw, precision):
    if needed := {"gpu": "adapter", "hexagon": "compiler"}.get(hw):
        request.getfixturevalue(needed)
    use = name.partition("/")[0]
    built = build(f"model={text_model(name)}", f"hw={hw}", f"precision={precision}", "batch_size=2")
    report = built.validation
    assert "the probe 'an essay'" in report["covered"]
    assert ("cosine" if use == "embed" else "top1") in report["figures"]
    assert not [note for note in report["notes"] if "to the CPU" in note]
    with pipeline.load_program(built.step("compile").path) as program:
        found = error(ours(use, program, texts_for(name)), expected(use, text_model(name), texts_for(name)))
    assert found < TOLERANCES.get(precision, np.inf)
