"""Runs one of our operators by itself, on each instruction set that this processor has."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from stages.lib.targets.cpu.compilation import INSTRUCTION_SETS, PACKAGE, library_name
from stages.lib.targets.cpu.library import OPERATOR_SET
from stages.lib.targets.shared.host import ort

SANITISED = "PIPELINE_TESTS_SANITISED_KERNELS"
"""This variable names a folder of libraries to test in place of the installed ones."""
FOLDER = Path(os.environ.get(SANITISED, PACKAGE))
_NO_ACCESS = 0


def runs_here(instruction_set):
    library = PACKAGE / library_name(instruction_set)
    return library.exists() and ctypes.CDLL(str(library)).is_supported()


each_instruction_set = pytest.mark.parametrize(
    "instruction_set",
    [
        pytest.param(name, marks=pytest.mark.skipif(not runs_here(name), reason=f"{name} cannot run here"))
        for name in INSTRUCTION_SETS
    ],
)


def at_end_of_page(array):
    """Return a copy after which no byte can be read, as may follow the last tensor of a mapped file."""
    end = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mprotect(
        ctypes.c_void_p(memory.ctypes.data + end), mmap.PAGESIZE, _NO_ACCESS
    )
    copy = memory[end - array.nbytes : end].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run(instruction_set, op_type, inputs, states=(), threads=1, domain=OPERATOR_SET, **attributes):
    """Return the operator's result, and then the new value of each of `states`. None omits an input."""
    # AddressSanitizer watches both ends of what malloc gives.
    place = np.copy if SANITISED in os.environ else at_end_of_page
    placed = {str(id(x)): place(np.ascontiguousarray(x)) for x in inputs if x is not None}
    names = ["", *("" if x is None else str(id(x)) for x in inputs)]
    node = helper.make_node(op_type, names, ["result"], domain=domain, **attributes)
    ports = _ports({name: x.dtype for name, x in placed.items()}), _ports({"result": np.dtype(np.float32)})
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid(domain, 1)]
    model = helper.make_model(helper.make_graph([node], "", *ports), opset_imports=opsets, ir_version=10)
    settings, library = ort.SessionOptions(), str(FOLDER / library_name(instruction_set))
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    settings.enable_cpu_mem_arena = False  # An arena would hide a write past an output's end.
    settings.register_custom_ops_library(library)
    ctypes.CDLL(library).use_threads(threads)
    (result,) = ort.InferenceSession(model.SerializeToString(), settings).run(None, placed)
    return [result, *(placed[str(id(state))] for state in states)] if len(states) else result


def run_on_any_threads(*arguments, **options):
    """Run with one thread and with three, which must agree to the last bit."""
    alone, shared = (run(*arguments, threads=threads, **options) for threads in (1, 3))
    np.testing.assert_equal(shared, alone)
    return alone


def assert_close(actual, expected):
    """Allow float32's rounding, relative to the largest value."""
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-6 * max(1, np.abs(expected).max(initial=0)))


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def sigmoid(x):
    return (1 + np.tanh(x.astype(float) / 2)) / 2


def _ports(types):
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
        for name, dtype in types.items()
    ]
