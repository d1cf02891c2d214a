"""Compiles the kernel library, once for each instruction set. The wheel's build hook runs this file alone."""

import hashlib
import os
import shlex
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parent
SOURCES = PACKAGE / "c"

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
INSTRUCTION_SETS = {
    "avx512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"),
    "avx2": _AVX2,
}
"""The compiler's flags for each instruction set, the fastest first."""
# Without contraction, every copy that the compiler makes of a loop rounds alike.
_FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing")
# The library's threads outlive its sessions, so it must never be unloaded.
_AS_LIBRARY = ("-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wl,-z,nodelete", "-Wall")


@cache
def library_name(instruction_set: str) -> str:
    """Return a name that holds the sources' digest, so that a library built from others is never loaded."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))))
    return f"{instruction_set}-{digest.hexdigest()[:16]}.so"


def compile_library(instruction_set: str, folder: Path, flags: Sequence[str] = ()) -> Path:
    """Compile with `$CC`, or raise the `OSError` or `CalledProcessError` of the attempt."""
    library = folder / library_name(instruction_set)
    command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, *_AS_LIBRARY]
    command += [*INSTRUCTION_SETS[instruction_set], *flags]
    subprocess.run([*command, *sorted(SOURCES.glob("*.c")), "-lm", "-o", library], check=True)
    return library
