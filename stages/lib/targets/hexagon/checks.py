"""Tells `doctor` whether the compiler is installed, whether there is an NPU, and whether the two work."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from stages.errors import BuildError
from stages.lib.ir.builder import GraphBuilder
from stages.lib.ir.lowering import serialised
from stages.lib.targets.checks import Check
from stages.lib.targets.compile_options import VendorOptions
from stages.lib.targets.hexagon import installation
from stages.lib.targets.hexagon.compiler import compile_program
from stages.lib.targets.hexagon.dialect import DIALECT
from stages.lib.targets.hexagon.layout import Layout
from stages.lib.targets.hexagon.options import Chip, Settings, hardware
from stages.lib.targets.hexagon.provider import load_binary
from stages.progress import Progress

_COMPILER, _NPU, _TRIAL = "Qualcomm's compiler", "The NPU", "A norm of activations of 30,000"
_TOLERANCE = 0.01


def checks(settings: Settings, scratch: Path) -> Iterator[Check]:
    """What is missing is only a warning, since `doctor` also asks those who use other targets."""
    try:
        version = installation.compiler_version()
    except BuildError:
        yield Check(_COMPILER, "warning", f"{installation.PACKAGE} is missing.", installation.INSTALL_EXTRA)
        return
    yield Check(_COMPILER, "ok", f"It is {version}.")
    if installation.has_npu():
        yield Check(_NPU, "ok", "Linux offers its device.")
    else:
        remedy = "Programs run slowly on the emulator here. Pack them, and run them on the chip."
        yield Check(_NPU, "warning", "There is no /dev/fastrpc-cdsp.", remedy)
    chip, runner = hardware(settings).chip, installation.runner()
    remedy = f"Check that hw.chip is this machine's, and install the {installation.PACKAGE} of the extra."
    try:
        error = _error_of_a_norm(chip, version, scratch)
    except Exception as failure:  # ONNX Runtime's errors have no common base.
        yield Check(
            _TRIAL, "failed", f"It does not compile for the {chip.title} and run.", remedy, str(failure)
        )
        return
    if error <= _TOLERANCE:
        yield Check(_TRIAL, "ok", f"It compiles for the {chip.title}, and is right on {runner}.")
    else:
        yield Check(_TRIAL, "failed", f"It is off by {error:.0%} on {runner}.", remedy)


def _error_of_a_norm(chip: Chip, version: str, scratch: Path) -> float:
    """Compile and run it as a program's piece would be. Return its error, as a share of its largest value."""
    x = np.linspace(-1000, 1000, 256, dtype=np.float32).reshape(1, 2, 128)
    x[..., 0] = 30000
    op, port = GraphBuilder(), ir.val("x", ir.DataType.FLOAT, x.shape)
    graph = op.graph([port], [DIALECT.kernels["RmsNorm"](op, port, np.ones(128), epsilon=1e-6)])
    graph.opset_imports[""] = DIALECT.opset
    (scratch / "norm.onnx").write_bytes(serialised(ir.Model(graph, ir_version=11)))
    Layout((), (("norm",),)).write(scratch)
    folder, binaries = str(scratch.absolute()), scratch.absolute() / "binaries"
    arguments = [folder, folder, str(binaries), *chip.arguments]
    compile_program(scratch, VendorOptions("hexagon", (), version), arguments, Progress())
    (session,) = load_binary([binaries / "norm.onnx"], Layout.read(binaries).provider_options)
    expected = x / np.sqrt(np.square(x).mean(-1, keepdims=True))
    return float(np.abs(session.run(None, {"x": x})[0] - expected).max() / np.abs(expected).max())
