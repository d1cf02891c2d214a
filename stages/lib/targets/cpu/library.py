"""Chooses the kernels that run on this machine. It imports nothing heavy, since keys name them."""

import ctypes
import platform
from functools import cache

from stages.errors import InputError
from stages.lib.runtime.bundle import PartFiles
from stages.lib.targets.cpu.compilation import INSTRUCTION_SETS, PACKAGE, library_name, native_sets
from stages.lib.targets.protocol import Kernels

OPERATOR_SET = "pipeline.cpu.v2"
"""The ONNX domain of our operators. Its number goes up, here and in c/operators.c, whenever a stored graph
would no longer mean the same. Programs with another number then run on the stock operators."""
OWN_GRAPH = f"{OPERATOR_SET}.graph"
"""The graph that runs on our kernels, in a program's folder. It is ONNX, but has another suffix because every
*.onnx file of a pack opens in plain ONNX Runtime, and this one needs our library."""
LAYERED_GRAPH = f"{OPERATOR_SET}.layered.graph"
"""The same graph before its layers were inlined, from which validation makes its edited copies."""
OWN_HEAD, LAYERED_HEAD = f"{OPERATOR_SET}.head.graph", f"{OPERATOR_SET}.head.layered.graph"
"""The same two for a draft head, which runs only on our kernels."""

AUTO, STOCK = "auto", "stock"
_STAND_IN = "ONNX Runtime's stock operators run in place of our faster kernels"


def kernels_for(part: PartFiles, choice: str) -> Kernels:
    """Return the kernels that run this program here. Ours need a graph in today's operator set."""
    kernels = choose_kernels(choice)
    if kernels.library and not (part.folder / OWN_GRAPH).is_file():
        return Kernels(
            note=f"{_STAND_IN}: another release made this program, or a stage edited its graph. To use them, "
            "run the `pack` command with the program's overrides again."
        )
    return kernels


def needs_our_kernels(stock: Kernels) -> str:
    """Return the refusal of a program with adapters, where the stock operators would run it."""
    cause = stock.note or f"hw.kernels is {STOCK}."
    return (
        f"Only our kernels apply the adapters of model.adapters. {cause} For the stock operators, merge "
        "each adapter into a program of its own with model.adapter."
    )


@cache
def choose_kernels(choice: str) -> Kernels:
    """Return the named kernels, or for `auto` the fastest that can run here."""
    if choice == STOCK:
        return Kernels()
    if choice != AUTO and choice not in INSTRUCTION_SETS:
        raise InputError(f"hw.kernels is {choice!r}. Give {', '.join([AUTO, *INSTRUCTION_SETS])} or {STOCK}.")
    obstacle = f"the kernels are for x86-64 and 64-bit Arm, and this processor is {platform.machine()}"
    for name in native_sets() if choice == AUTO else [choice]:
        if not (obstacle := _obstacle(name)):
            return Kernels(f"our {INSTRUCTION_SETS[name].title} kernels", PACKAGE / library_name(name))
    if choice != AUTO:
        raise InputError(f"hw.kernels is {choice}, but {obstacle}. Or set hw.kernels={AUTO}.")
    return Kernels(note=f"{_STAND_IN}: {obstacle}.")


def _obstacle(name: str) -> str:
    """Return what keeps an instruction set's library from running here, if anything does."""
    if name not in native_sets():
        return f"this processor is {platform.machine()}"
    try:  # ctypes never unloads it, which matters because the library's threads outlive its sessions.
        library = ctypes.CDLL(str(PACKAGE / library_name(name)))
    except OSError:
        return "this install has no kernel library. Install the project again where `cc` is a C compiler"
    return (
        "" if library.is_supported() else f"this processor lacks {INSTRUCTION_SETS[name].title} instructions"
    )
