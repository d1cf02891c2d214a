"""Compiles the kernel library, once for each instruction set. The wheel's build hook runs this file alone."""

import hashlib
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

PACKAGE = Path(__file__).parent
SOURCES = PACKAGE / "c"


class InstructionSet(NamedTuple):
    title: str
    machines: tuple[str, ...]
    """What Linux and macOS call the processors that may have it."""
    flags: tuple[str, ...]


_X86, _ARM = ("x86_64",), ("aarch64", "arm64")
_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mprfchw")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni")
INSTRUCTION_SETS = {
    "avx512": InstructionSet("AVX-512 VNNI", _X86, _AVX512),
    "avx2": InstructionSet("AVX2", _X86, _AVX2),
    "i8mm": InstructionSet("Arm int8 matrix", _ARM, ("-march=armv8.2-a+dotprod+i8mm",)),
    "neon": InstructionSet("NEON dot product", _ARM, ("-march=armv8.2-a+dotprod",)),
}
"""The faster of a machine's two comes first."""
# Without contraction, every copy that the compiler makes of a loop rounds alike.
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
_AS_LIBRARY = ("-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wall")


def native_sets() -> list[str]:
    """Return the instruction sets that this kind of machine may have, the fastest first."""
    return [name for name, each in INSTRUCTION_SETS.items() if platform.machine() in each.machines]


@cache
def library_name(instruction_set: str) -> str:
    """Return a name that holds the sources' digest, so that a library built from others is never loaded."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))))
    return f"{instruction_set}-{digest.hexdigest()[:16]}.so"


def compile_library(instruction_set: str, folder: Path, flags: Sequence[str] = ()) -> Path:
    """Compile with `$CC`, or raise the `OSError` or `CalledProcessError` of the attempt."""
    library = folder / library_name(instruction_set)
    command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, *_AS_LIBRARY]
    command += [*INSTRUCTION_SETS[instruction_set].flags, *flags]
    subprocess.run([*command, *sorted(SOURCES.glob("*.c")), "-lm", "-o", library], check=True)
    return library
