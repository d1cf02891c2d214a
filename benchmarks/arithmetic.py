"""The speed of prefill that the int8 instructions allow: their rate, over the products that a token needs."""

import math
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.contenders import THREADS, chosen_share, run, scratch
from stages.lib.ir.weight_table import WeightTable
from stages.lib.targets.cpu.compilation import INSTRUCTION_SETS, SOURCES
from stages.lib.targets.cpu.library import AUTO, choose_kernels


def limit(build: dict, checkpoint: Path, peaks: Sequence[float]) -> tuple[str, list[float]]:
    """Count the layers' matrices alone, and so neither attention nor a recurrence."""
    weights = (stored.weight for stored in WeightTable.read(Path(build["onnx_path"]).parent).weights)
    products = sum(
        math.prod(weight.shape) * (chosen_share(checkpoint) if weight.spec.role == "experts" else 1)
        for weight in weights
        if "layers." in weight.name and weight.spec.role != "vector"
    )
    description = f"int8's limit, {products / 1e6:.0f} M products at {median(peaks) / 1e9:.0f} G/s"
    return description, [each / products for each in peaks]


def peak() -> float:
    """Return the products in a second of all threads together."""
    flags = INSTRUCTION_SETS[choose_kernels(AUTO).library.name.partition("-")[0]].flags
    with scratch() as folder, ThreadPoolExecutor(THREADS) as pool:
        run("cc", "-O2", *flags, "-I", SOURCES, Path(__file__).with_name("peak.c"), "-o", folder / "peak")
        return sum(map(float, pool.map(subprocess.check_output, [folder / "peak"] * THREADS)))
