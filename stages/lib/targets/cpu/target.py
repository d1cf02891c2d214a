"""Defines the CPU as a target. It refuses no model for its size, since another machine may run it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from stages.errors import InputError
from stages.lib.ir.forms import ContextForms, Forms
from stages.lib.ir.interface import GRAPH_FILE
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.facts import ModelFacts
from stages.lib.parts import Part
from stages.lib.quantize.precision import Precision
from stages.lib.runtime.bundle import BINARY_FOLDER, PartFiles
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.compile_options import CompileOptions
from stages.lib.targets.cpu.compilation import INSTRUCTION_SETS
from stages.lib.targets.cpu.library import AUTO, STOCK, choose_kernels, kernels_for
from stages.lib.targets.inspection import InspectedProgram, Inspection
from stages.lib.targets.protocol import Kernels, Target
from stages.progress import Progress
from stages.tasks import Code

if TYPE_CHECKING:
    from stages.lib.ir.scope import Dialect
    from stages.lib.runtime.session import Session

MAX_THREADS = 4096


@dataclass
class Settings:
    """These keys are for this machine's processor."""

    target: str = "cpu"
    """This names the kind of hardware, and each preset sets it.

    A target of your own is named by its importable module.
    """
    threads: int | None = None
    """A program runs on this many threads, from 1 to 4096.

    It applies at run time. Null is one for each physical core that the process may run on, within its
    container's quota and `$PIPELINE_THREADS`.
    """
    kernels: str = field(default=AUTO, metadata={"choices": (AUTO, *INSTRUCTION_SETS, STOCK)})
    """This chooses the machine code that runs a program.

    `auto` takes the fastest of our kernels that this processor can run, and `stock` is ONNX Runtime's own
    operators. It applies at run time.
    """
    fp16_kv_cache: bool = False
    """True keeps attention's keys and values in float16, which halves their memory.

    It also speeds up long contexts, and is compiled in. The stock operators then round attention's queries
    and results to float16 too.
    """
    state_memory: str | None = None
    """State, which is what a model remembers of its sequences, may take at most this much memory.

    Give a size such as `2GB`. It applies at run time. Null is half of what the weights leave of the machine's
    memory, or of its container's.
    """


@dataclass(frozen=True)
class Hardware:
    """Holds the settings that are compiled in. None of them ties a program to a processor."""

    fp16_kv_cache: bool = False


class Cpu(Target[Settings, Hardware]):
    settings = Settings
    precisions = (Precision.FP32, Precision.INT8, Precision.INT4)
    static_shapes = False
    runs_draft_head = True
    takes_adapters = "attached"
    lossy_options = ("fp16_kv_cache",)
    graph = f"{BINARY_FOLDER}/{GRAPH_FILE}"
    code = MappingProxyType(
        {
            "export": Code((f"{__package__}.stock",)),
            "prepare": Code((f"{__package__}.prepare", f"{__package__}.stock"), ("onnx", "onnx-ir")),
            "validate": Code((f"{__package__}.inspecting",), ("onnxruntime", "onnx", "onnx-ir")),
        }
    )

    def hardware(self, settings: Settings, part: Part) -> Hardware:
        return Hardware(settings.fp16_kv_cache)

    def run_options(self, settings: Settings) -> RunOptions:
        if settings.threads is not None and not 1 <= settings.threads <= MAX_THREADS:
            raise InputError(
                f"hw.threads is {settings.threads}. Give 1 to {MAX_THREADS}, or null for every core."
            )
        return RunOptions(
            threads=settings.threads, kernels=settings.kernels, state_memory=settings.state_memory
        )

    def host_kernels(self, options: RunOptions, part: PartFiles | None = None) -> Kernels:
        return kernels_for(part, options.kernels) if part else choose_kernels(options.kernels)

    def overflow_cause(self, programs: Sequence[CompileOptions[Hardware]]) -> str | None:
        if any(program.hardware.fp16_kv_cache for program in programs):
            return "A key or value is past 65504, where the float16 cache ends. Set hw.fp16_kv_cache=false."
        return None

    def dialect(self) -> "Dialect":
        from stages.lib.targets.cpu.stock import DIALECT

        return DIALECT

    def forms(self, facts: ModelFacts, options: CompileOptions[Hardware]) -> Forms | None:
        """The plain graph is the export's, unless its state must be able to drop guesses."""
        return Forms(context=ContextForms(guesses=options.part.guesses)) if options.part.guesses else None

    def prepare(
        self, out: Path, export: Path, spec: ProgramSpec, hardware: Hardware, progress: Progress
    ) -> None:
        from stages.lib.targets.cpu.prepare import prepare

        prepare(out, export, spec, fp16_cache=hardware.fp16_kv_cache)

    def attach(self, out: Path, adapters: Mapping[str, Path], *, is_compiled: bool) -> None:
        from stages.lib.targets.cpu.attaching import attach

        attach(out, adapters)

    def open_session(self, part: PartFiles, options: RunOptions) -> "Session":
        from stages.lib.targets.cpu.session import CpuSession

        return CpuSession(part, options)

    def open_inspected(
        self, part: PartFiles, options: RunOptions, inspection: Inspection
    ) -> InspectedProgram:
        from stages.lib.targets.cpu.inspecting import open_inspected

        return open_inspected(part, options, inspection)


TARGET = Cpu()
