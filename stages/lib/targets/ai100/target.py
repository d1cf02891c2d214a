"""Defines Cloud AI 100 as a target. The AI 200 takes the same SDK, so it is only another `hw.chip`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from stages.lib.ir.forms import Forms
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.facts import ModelFacts
from stages.lib.parts import Part
from stages.lib.quantize.precision import NarrowFloats, Precision
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.ai100 import options
from stages.lib.targets.ai100.compiler import arguments, inputs
from stages.lib.targets.ai100.device import sdk
from stages.lib.targets.ai100.graph.forms import choose_forms
from stages.lib.targets.ai100.graph.operators import BF16_MAX, FP16_MAX
from stages.lib.targets.ai100.options import Hardware, Settings
from stages.lib.targets.ai100.sizing import devices, memory
from stages.lib.targets.checks import Check
from stages.lib.targets.compile_options import CompileOptions, VendorCall, VendorOptions
from stages.lib.targets.inspection import InspectedProgram, Inspection
from stages.lib.targets.protocol import Target
from stages.lib.targets.sizing import Sizing
from stages.progress import Progress
from stages.tasks import Code

if TYPE_CHECKING:
    from stages.lib.ir.scope import Dialect
    from stages.lib.runtime.session import Session


class Ai100(Target[Settings, Hardware]):
    settings = Settings
    precisions = (Precision.FP16, Precision.MXFP6, Precision.INT4)
    static_shapes = True
    takes_adapters = "compiled"
    graph = inputs.GRAPH
    code = MappingProxyType(
        {
            "export": Code((f"{__package__}.graph.dialect",)),
            "prepare": Code(
                (f"{__package__}.prepare", f"{__package__}.graph.dialect"), ("onnx", "onnx-ir", "numpy")
            ),
            "validate": Code(
                (f"{__package__}.session", f"{__package__}.inspecting"),
                ("onnxruntime", "onnx", "onnx-ir"),
            ),
        }
    )
    card_resource = "ai100_card"
    lossy_options = ("mxint8_kv_cache",)
    uncompiled_note = (
        "No QPC was built, because no Cloud AI SDK was found; the compiler's inputs were. To get one, build "
        "where the SDK is installed (hw.sdk_root), or `pack --out DIR` and run DIR/compile.sh there."
    )

    def precisions_for(self, settings: Settings) -> tuple[Precision, ...]:
        return self.precisions + (Precision.BF16,) * (settings.chip == "ai200")

    def hardware(self, settings: Settings, part: Part) -> Hardware:
        return options.hardware(settings, part)

    def run_options(self, settings: Settings) -> RunOptions:
        return options.run_options(settings)

    def card(self, settings: Settings, programs: Sequence[CompileOptions[Hardware]]) -> str | None:
        return options.card(settings, [program.hardware for program in programs])

    def runner_version(self, options: RunOptions) -> str:
        return sdk.driver_version(options.sdk_root or sdk.DEFAULT_ROOT) or ""

    def checks(self, settings: Settings, scratch: Path) -> Iterable[Check]:
        from stages.lib.targets.ai100.doctor.checks import checks

        return checks(settings, scratch)

    def fitted(self, facts: ModelFacts, options: CompileOptions[Hardware]) -> Hardware:
        return devices.fitted(facts, options)

    def sizing(self, facts: ModelFacts, options: CompileOptions[Hardware]) -> Sizing:
        return memory.sizing(facts, options)

    def check_fit(self, facts: ModelFacts, options: CompileOptions[Hardware]) -> None:
        devices.check_fit(facts, options)

    def dialect(self) -> "Dialect":
        from stages.lib.targets.ai100.graph.dialect import DIALECT

        return DIALECT

    def forms(self, facts: ModelFacts, options: CompileOptions[Hardware]) -> Forms:
        return choose_forms(facts, options)

    def prepare(
        self, out: Path, export: Path, spec: ProgramSpec, hardware: Hardware, progress: Progress
    ) -> None:
        from stages.lib.targets.ai100.prepare import prepare

        prepare(out, export, spec, hardware, progress)

    def attach(self, out: Path, adapters: Mapping[str, Path], *, is_compiled: bool) -> None:
        from stages.lib.targets.ai100.vllm import write_adapter_ids

        write_adapter_ids(out, sorted(adapters), is_compiled=is_compiled)

    def tuning_code(self, options: CompileOptions[Hardware]) -> Code | None:
        code = Code((f"{__package__}.precision.tuning",), ("onnxruntime", "tokenizers", "transformers"))
        return code if options.hardware.finds_fp32_nodes else None

    def tune(self, prepared: Path, model: Path, progress: Progress) -> None:
        from stages.lib.targets.ai100.precision.tuning import keep_lossy_nodes_in_fp32

        keep_lossy_nodes_in_fp32(prepared, model, progress)

    def vendor_call(self, settings: Settings, options: CompileOptions[Hardware]) -> VendorCall | None:
        return arguments.vendor_call(settings, options)

    def compile(self, out: Path, options: VendorOptions, arguments: list[str], progress: Progress) -> None:
        from stages.lib.targets.ai100.compiler.running import compile_program

        compile_program(out, options, arguments, progress)

    def open_session(self, part: PartFiles, options: RunOptions) -> "Session":
        from stages.lib.targets.ai100.session import open_session

        return open_session(part, replace(options, sdk_root=options.sdk_root or sdk.DEFAULT_ROOT))

    def open_inspected(
        self, part: PartFiles, options: RunOptions, inspection: Inspection
    ) -> InspectedProgram:
        from stages.lib.targets.ai100.inspecting import open_inspected

        return open_inspected(part, options, inspection)

    def narrow_floats(self, programs: Sequence[CompileOptions[Hardware]]) -> NarrowFloats:
        if any(program.precision is Precision.BF16 for program in programs):
            return NarrowFloats("bf16", BF16_MAX, remedy="Build with hw=cpu.")
        has_fp32_nodes = any(program.hardware.has_fp32_nodes for program in programs)
        has_searched = any(program.hardware.finds_fp32_nodes for program in programs)
        advice = (
            "Add the nodes at fault to hw.fp32_nodes"
            if has_searched
            else "Keep the nodes at fault in fp32 with hw.fp32_nodes=auto"
        )
        return NarrowFloats(
            name="fp16",
            largest=FP16_MAX,
            remedy=f"{advice}, or build with hw=cpu.",
            waiver="hw.fp32_nodes keeps nodes in fp32 to hold them." if has_fp32_nodes else None,
        )


TARGET = Ai100()
