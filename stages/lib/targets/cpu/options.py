"""Settings under `hw` for the CPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stages.errors import InputError
from stages.lib.models.facts import ModelFacts
from stages.lib.runtime.options import RunOptions
from stages.lib.targets import Target
from stages.lib.targets.compile_options import CompileOptions

TARGET = Target(precisions=("fp32", "int8", "int4"), static_shapes=False)
MAX_THREADS = 4096


@dataclass
class Settings:
    """The schema of the `hw` node."""

    target: str = "cpu"
    threads: int | None = None
    """None uses every core that the process may run on."""


@dataclass(frozen=True)
class Hardware:
    """A CPU program runs on any processor, so nothing about one is compiled in."""


def resolve(hw: Mapping[str, Any], part: str) -> Hardware:
    run_options(hw)
    return Hardware()


def run_options(hw: Mapping[str, Any]) -> RunOptions:
    threads = hw.get("threads")
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"hw.threads is {threads}. Give 1 to {MAX_THREADS}, or null for every core.")
    return RunOptions(threads=threads)


def card(hw: Mapping[str, Any]) -> str | None:
    return None


def check_fit(facts: ModelFacts, options: CompileOptions) -> None:
    """Every model is accepted: the machine that builds a CPU program need not be the one to run it."""
