"""Each of the forms that `doctor` tries has only known operators, and a second compiler agrees on it."""

import numpy as np
import onnx
import pytest

from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.quantize.precision import Precision
from stages.lib.targets.ai100.doctor.samples import SAMPLES
from stages.lib.targets.ai100.doctor.trying import write_program
from stages.lib.targets.ai100.graph import operators
from stages.lib.targets.shared.host import ort
from tests.stages.lib.targets.ai100.second_compiler import at_static_shapes, compiled, feeds_for
from tests.stages.lib.targets.ai100.standin.compiler import widened
from tests.stages.lib.targets.ai100.test_known_forms import inlined

ALWAYS = ("heads in blocks", "the delta rule with guesses in bf16")


@pytest.mark.parametrize(
    "sample",
    [
        pytest.param(each, id=each.form, marks=() if each.form in ALWAYS else pytest.mark.exhaustive)
        for each in SAMPLES
    ],
)
def test_a_sample_has_known_operators_and_a_second_compiler_agrees_on_it(sample, tmp_path):
    write_program(sample, folder := tmp_path / "program")
    spec, is_bf16 = ProgramSpec.read(folder), sample.precision is Precision.BF16
    known = operators.STANDARD if sample.part.graph.is_tower else operators.KNOWN
    assert {node.op_type for node in inlined(folder).node} <= known
    for symbols in spec.specializations:
        graph = at_static_shapes(folder, spec, symbols)
        run, _ = compiled(graph)
        if sample.hardware.sampler != "host":  # Its own tests give a sampler its settings.
            continue
        feeds = feeds_for(spec, symbols, vocabulary=250)
        on_host = widened(onnx.load_from_string(graph)) if is_bf16 else graph
        expected = ort.InferenceSession(on_host).run(None, feeds)[0]
        tolerance = sample.tolerance if is_bf16 else 1e-4
        np.testing.assert_allclose(run(feeds)[0], expected, atol=tolerance * np.abs(expected).max())
