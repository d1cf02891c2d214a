"""Runs one of our operators by itself, on each instruction set that this processor has."""

import ctypes
import mmap
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from onnx import helper

from stages.lib.targets.cpu.compilation import PACKAGE, library_name, native_sets
from stages.lib.targets.cpu.library import OPERATOR_SET
from stages.lib.targets.cpu.own.plans import join_into_plans
from stages.lib.targets.shared.host import ort

SANITISED = "PIPELINE_TESTS_SANITISED_KERNELS"
"""This variable names a folder of libraries to test in place of the installed ones."""
THOROUGH = "PIPELINE_TESTS_THOROUGH_KERNELS"
"""If this variable is set, a test takes all of its examples, and each with every number of `THREADS`."""
EMULATED = "PIPELINE_TESTS_EMULATED_KERNELS"
"""If this one is set, a test takes a fifth of the examples that it otherwise would."""
THREADS = 3, 16, 64
FOLDER = Path(os.environ.get(SANITISED, PACKAGE))
_NO_ACCESS = 0


def runs_here(instruction_set):
    library = PACKAGE / library_name(instruction_set)
    return library.exists() and ctypes.CDLL(str(library)).is_supported()


each_instruction_set = pytest.mark.parametrize(
    "instruction_set",
    [
        pytest.param(name, marks=pytest.mark.skipif(not runs_here(name), reason=f"{name} cannot run here"))
        for name in native_sets()
    ],
)
FASTEST = next(filter(runs_here, native_sets()), None)
needs_our_kernels = pytest.mark.skipif(not FASTEST, reason="our kernels cannot run here")


def examples(count):
    share = (1 if THOROUGH in os.environ else 3) * (5 if EMULATED in os.environ else 1)
    return settings(max_examples=max(count // share, 1))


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
    (result,) = run_nodes(instruction_set, [node], placed, {"result": np.float32}, threads)
    return [result, *(placed[str(id(state))] for state in states)] if len(states) else result


def run_nodes(instruction_set, nodes, feeds, outputs, threads=1):
    """Run nodes as a program would, in plans. `outputs` gives the type of each by its name."""
    graph = helper.make_graph(
        nodes, "", _ports({name: x.dtype for name, x in feeds.items()}), _ports(outputs)
    )
    join_into_plans(graph)
    opsets = [helper.make_opsetid(domain, 1 if domain else 23) for domain in {"", *(n.domain for n in nodes)}]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options, library = ort.SessionOptions(), str(FOLDER / library_name(instruction_set))
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = False  # An arena would hide a write past an output's end.
    options.register_custom_ops_library(library)
    ctypes.CDLL(library).use_threads(threads)
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def run_on_any_threads(instruction_set, op_type, inputs, *arguments, **options):
    """Run with one thread and with several, which must agree to the last bit."""
    on = partial(run, instruction_set, op_type, inputs, *arguments, **options)
    alone, turn = on(threads=1), sum(x.size for x in inputs if x is not None) % len(THREADS)
    for threads in THREADS if THOROUGH in os.environ else [THREADS[turn]]:
        np.testing.assert_equal(on(threads=threads), alone)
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
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)
        for name, dtype in types.items()
    ]
