"""Defines the GPU as a target. A program suits any adapter, so building one needs none."""

from collections.abc import Iterable, Sequence
from importlib.metadata import version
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
from stages.lib.targets.checks import Check
from stages.lib.targets.compile_options import CompileOptions
from stages.lib.targets.gpu import discovery, memory
from stages.lib.targets.gpu.adapter import Adapter
from stages.lib.targets.gpu.options import GpuRunOptions, Hardware, Settings, adapter_number
from stages.lib.targets.inspection import InspectedProgram, Inspection
from stages.lib.targets.protocol import Target
from stages.lib.targets.sizing import Sizing
from stages.progress import Progress
from stages.tasks import Code

if TYPE_CHECKING:
    from stages.lib.ir.scope import Dialect
    from stages.lib.runtime.session import Session


class Gpu(Target[Settings, Hardware]):
    settings = Settings
    precisions = (Precision.FP16, Precision.INT8, Precision.INT4, Precision.FP32)
    static_shapes = False
    graph = f"{BINARY_FOLDER}/{GRAPH_FILE}"
    code = MappingProxyType(
        {
            "export": Code((f"{__package__}.dialect",)),
            "prepare": Code(
                (f"{__package__}.prepare", f"{__package__}.dialect"), ("onnx", "onnx-ir", "numpy")
            ),
            "validate": Code((f"{__package__}.inspecting",), ("onnxruntime", "onnx", "onnx-ir")),
        }
    )
    card_resource = "gpu_adapter"
    lossy_options = ("fp16_kv_cache",)

    def hardware(self, settings: Settings, part: Part) -> Hardware:
        fp16_kv_cache = settings.fp16_kv_cache and part.graph.keeps_state
        return Hardware(fp16_kv_cache, adapter_number(self.run_options(settings)))

    def run_options(self, settings: Settings) -> RunOptions:
        return GpuRunOptions(
            device_ids=tuple(settings.device_ids),
            allow_software=settings.allow_software,
            state_memory=settings.state_memory,
        )

    def card(self, settings: Settings, programs: Sequence[CompileOptions[Hardware]]) -> str | None:
        try:
            adapter = discovery.usable_adapter(self.run_options(settings))
        except InputError:  # Only opening a program needs an adapter, and that raises this again.
            return None
        return f"{adapter.name} with {adapter.driver}, through WebGPU {version('onnxruntime-ep-webgpu')}"

    def runs_at_own_speed(self, settings: Settings, programs: Sequence[CompileOptions[Hardware]]) -> bool:
        if self.card(settings, programs) is None:
            return False
        return discovery.usable_adapter(self.run_options(settings)).kind != "software"

    def runner_version(self, options: RunOptions) -> str:
        if not (discovery.has_provider() and (adapter := _adapter(adapter_number(options)))):
            return ""
        return f"{adapter.driver}, through WebGPU {version('onnxruntime-ep-webgpu')}"

    def checks(self, settings: Settings, scratch: Path) -> Iterable[Check]:
        from stages.lib.targets.gpu.checks import checks

        return checks(self.run_options(settings))

    def sizing(self, facts: ModelFacts, options: CompileOptions[Hardware]) -> Sizing | None:
        adapter = _adapter(options.hardware.adapter)
        return memory.sizing(facts, options, adapter) if adapter else None

    def dialect(self) -> "Dialect":
        from stages.lib.targets.gpu.dialect import DIALECT

        return DIALECT

    def forms(self, facts: ModelFacts, options: CompileOptions[Hardware]) -> Forms:
        if (shapes := options.shapes) is None:
            return Forms()
        context = ContextForms(window_states=True, ctx_len=shapes.ctx_len, guesses=options.part.guesses)
        return Forms(
            positions=shapes.ctx_len,
            rows=shapes.slots,
            longest_chunk=shapes.prefill_seq_len,
            fp16_cache=options.hardware.fp16_kv_cache,
            context=context,
        )

    def prepare(
        self, out: Path, export: Path, spec: ProgramSpec, hardware: Hardware, progress: Progress
    ) -> None:
        from stages.lib.targets.gpu.prepare import prepare

        prepare(out / spec.graph, spec)

    def open_session(self, part: PartFiles, options: RunOptions) -> "Session":
        from stages.lib.targets.gpu.session import GpuSession

        return GpuSession(part.folder, options)

    def open_inspected(
        self, part: PartFiles, options: RunOptions, inspection: Inspection
    ) -> InspectedProgram:
        from stages.lib.targets.gpu.inspecting import open_inspected

        return open_inspected(part, options, inspection)

    def overflow_cause(self, programs: Sequence[CompileOptions[Hardware]]) -> str | None:
        if not any(program.hardware.fp16_kv_cache for program in programs):
            return None
        return "A key or value may be past 65504, where the float16 cache ends. Set hw.fp16_kv_cache=false."


def _adapter(number: int) -> Adapter | None:
    return dict(enumerate(discovery.adapters())).get(number)


TARGET = Gpu()
