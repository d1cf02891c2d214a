"""Every family and pooling mode gives sentence-transformers' or transformers' own outputs, on each target."""

from functools import cache

import numpy as np
import pytest

import pipeline
from tests.stages.lib.uses.texts.oracles import ours, theirs
from tests.support.text_models import MINIATURES, TEXTS

expected = cache(theirs)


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
            assert error(together := ours(use, program), expected(use, text_model(name))) < 1e-5
            if "our" in program.runner:
                alone = np.concatenate([ours(use, program, [text]) for text in TEXTS])
                np.testing.assert_array_equal(alone, together)
