"""Whatever an earlier sequence left in a slot must not reach the next one, on the stock operators."""

from contextlib import closing

import numpy as np
import pytest

from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.cpu.target import TARGET

FEEDS = {
    "input_ids": np.array([[5, 6, 7], [8, 9, 0]]),
    "position_ids": np.array([[0, 1, 2], [0, 1, -1]]),
}


@pytest.mark.parametrize("model", ["qwen3_next", "mamba2"])
def test_an_infinity_in_a_state_does_not_outlive_its_sequence(build, model):
    built = build(f"model={model}", "seq=short", "batch_size=2", "until=compile")
    folder = built.programs["lang_qpc_path"].parent
    names = [port.name for port in ProgramSpec.read(folder).interface.states]
    with closing(TARGET.open_session(PartFiles.at(folder), RunOptions(kernels="stock"))) as session:
        expected = session.run(FEEDS)["logits"].copy()
        for state in session.read_state(names).values():
            state[...] = np.inf
        assert np.isfinite(expected).all()
        np.testing.assert_array_equal(session.run(FEEDS)["logits"], expected)
