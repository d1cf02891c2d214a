"""Defines the Hexagon NPU as a target. Its compiler comes with an extra, so every build makes binaries."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from stages.lib.ir.forms import ContextForms, Forms
from stages.lib.ir.interface import WEIGHTS_FILES
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.facts import ModelFacts
from stages.lib.parts import Part
from stages.lib.quantize.precision import Precision
from stages.lib.runtime.bundle import BINARY_FOLDER, PartFiles
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.checks import Check
from stages.lib.targets.compile_options import CompileOptions, VendorCall, VendorOptions
from stages.lib.targets.hexagon import installation, options
from stages.lib.targets.hexagon.layout import PIECES_FOLDER, WITH_HOST_BINARIES
from stages.lib.targets.hexagon.options import Hardware, Settings
from stages.lib.targets.inspection import InspectedProgram, Inspection
from stages.lib.targets.protocol import NarrowFloats, Target
from stages.lib.targets.shared.expert_work import GATHERED, PACKED, cheapest_form
from stages.progress import Progress
from stages.tasks import Code

if TYPE_CHECKING:
    from stages.lib.ir.scope import Dialect
    from stages.lib.runtime.session import Session

_COMPILER_COPIES = 13
"""The compiler was measured to take this many times the memory of a binary's weights."""
_EMULATED_WEIGHTS = 15 * 10**8
"""Validation has the emulator go through about this many fp16 weights in all, which takes a few minutes."""
_QUANTISED_SLOWDOWN = 5
_MOST_EMULATED_RUNS = 24


class Hexagon(Target[Settings, Hardware]):
    settings = Settings
    precisions = (Precision.FP16, Precision.INT8, Precision.INT4)
    static_shapes = True
    graph = "program.onnx"
    ships_graph = False
    code = MappingProxyType(
        {
            "export": Code((f"{__package__}.dialect",)),
            "prepare": Code(
                (f"{__package__}.prepare", f"{__package__}.dialect"),
                ("onnxruntime", "onnx", "onnx-ir", "numpy"),
            ),
            "validate": Code(
                (f"{__package__}.session", f"{__package__}.inspecting"), ("onnxruntime", "onnx", "onnx-ir")
            ),
        }
    )
    card_resource = "hexagon_npu"

    def hardware(self, settings: Settings, part: Part) -> Hardware:
        return options.hardware(settings)

    def run_options(self, settings: Settings) -> RunOptions:
        return RunOptions(state_memory=settings.state_memory)

    def card(self, settings: Settings, programs: Sequence[CompileOptions[Hardware]]) -> str | None:
        return installation.runner() if installation.has_npu() else None

    def emulated_runs(self, facts: ModelFacts, programs: Sequence[CompileOptions[Hardware]]) -> int:
        slowdown = _QUANTISED_SLOWDOWN if any(program.precision.quantises for program in programs) else 1
        return min(_EMULATED_WEIGHTS // (facts.sizes.parameters * slowdown), _MOST_EMULATED_RUNS)

    def runner_version(self, options: RunOptions) -> str:
        return installation.compiler_version()

    def checks(self, settings: Settings, scratch: Path) -> Iterable[Check]:
        from stages.lib.targets.hexagon.checks import checks

        return checks(settings, scratch)

    def dialect(self) -> "Dialect":
        from stages.lib.targets.hexagon.dialect import DIALECT

        return DIALECT

    def forms(self, facts: ModelFacts, options: CompileOptions[Hardware]) -> Forms:
        if (shapes := options.shapes) is None:
            return Forms()
        chunk = shapes.prefill_seq_len * (1 if shapes.full_batch_size else shapes.batch_size)
        tokens, k = chunk if options.part.prefills else shapes.rows, facts.layout.experts_per_token or 1
        return Forms(
            chunks=options.chunks,
            positions=shapes.ctx_len,
            # In the dense form the compiler would unpack quantised experts beforehand.
            experts=cheapest_form((GATHERED, *PACKED), tokens, facts.experts or 1, k),
            context=ContextForms(window_states=True, ctx_len=shapes.ctx_len, guesses=options.part.guesses),
        )

    def prepare(
        self, out: Path, export: Path, spec: ProgramSpec, hardware: Hardware, progress: Progress
    ) -> None:
        from stages.lib.targets.hexagon.prepare import prepare

        prepare(out, spec, hardware)

    def vendor_call(self, settings: Settings, options: CompileOptions[Hardware]) -> VendorCall:
        hardware = options.hardware
        argv = (
            f"{{prepared}}/{PIECES_FOLDER}",
            "{export}",
            f"{{out}}/{BINARY_FOLDER}",
            *[WITH_HOST_BINARIES] * hardware.host_binaries,
            *hardware.chip.arguments,
        )
        return VendorCall(
            VendorOptions(options.target, argv, installation.compiler_version()),
            export_files=(WEIGHTS_FILES,),
            prepared_files=(f"{PIECES_FOLDER}/",),
            memory=lambda weights: _COMPILER_COPIES * min(weights, hardware.binary_bytes),
        )

    def compile(self, out: Path, options: VendorOptions, arguments: list[str], progress: Progress) -> None:
        from stages.lib.targets.hexagon.compiler import compile_program

        compile_program(out, options, arguments, progress)

    def open_session(self, part: PartFiles, options: RunOptions) -> "Session":
        from stages.lib.targets.hexagon.session import BinarySession

        return BinarySession(part)

    def open_inspected(
        self, part: PartFiles, options: RunOptions, inspection: Inspection
    ) -> InspectedProgram:
        from stages.lib.targets.hexagon.inspecting import open_inspected

        return open_inspected(part, options, inspection)

    def narrow_floats(self, programs: Sequence[CompileOptions[Hardware]]) -> NarrowFloats:
        remedy = "The NPU has no wider type, so build with hw=cpu."
        return NarrowFloats("fp16", 65504.0, remedy, is_simulated=False, max_drift=Precision.FP16.kl_budget)


TARGET = Hexagon()
