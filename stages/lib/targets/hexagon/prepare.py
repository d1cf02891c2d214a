"""Prepares a program for Hexagon: suits its graph to the NPU, and writes the pieces that are compiled."""

from pathlib import Path

import onnx_ir as ir

from stages.lib.ir.lowering import serialised
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.targets.hexagon.layout import PIECES_FOLDER
from stages.lib.targets.hexagon.options import Hardware
from stages.lib.targets.hexagon.pieces import write_pieces
from stages.lib.targets.hexagon.rewrites import suit_the_npu


def prepare(out: Path, spec: ProgramSpec, hardware: Hardware) -> None:
    model = ir.load(out / spec.graph)
    suit_the_npu(model)
    (out / spec.graph).write_bytes(serialised(model))
    write_pieces(model, spec, hardware.binary_bytes, out / PIECES_FOLDER)
