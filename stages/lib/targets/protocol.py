"""Declares the protocol that every target implements. Importing it, or a target, loads nothing heavy."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, TypeVar

from stages.errors import StageError
from stages.lib.ir.forms import Forms
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.facts import ModelFacts
from stages.lib.parts import Part
from stages.lib.quantize.precision import NarrowFloats, Precision
from stages.lib.runtime.bundle import PartFiles
from stages.lib.runtime.options import RunOptions
from stages.lib.targets.checks import Check
from stages.lib.targets.compile_options import CompileOptions, VendorCall, VendorOptions
from stages.lib.targets.inspection import InspectedProgram, Inspection
from stages.lib.targets.sizing import Sizing
from stages.progress import Progress
from stages.tasks import Code

if TYPE_CHECKING:
    from stages.lib.ir.scope import Dialect
    from stages.lib.runtime.session import Session

Settings = TypeVar("Settings")
VendorSettings = TypeVar("VendorSettings", contravariant=True)
Hardware = TypeVar("Hardware")
Step = Literal["export", "prepare", "validate"]


@dataclass(frozen=True)
class Kernels:
    """Names the kernels that the host runs: a library of ours, or without one the runtime's own."""

    title: str = "its stock operators"
    library: Path | None = None
    note: str | None = None
    """Why the stock operators run although nobody chose them."""

    @property
    def identity(self) -> str:
        """What a key holds of them. A library's name holds the digest of its sources."""
        return self.library.stem if self.library else self.title


class VendorCompiled(Protocol[VendorSettings, Hardware]):
    """Groups the members for a target whose programs a vendor's compiler fixes for one card.

    The defaults suit every other target.
    """

    ships_graph: bool = True
    """Whether a program may run from its graph. If only its binary runs, a pack has no graph or weights."""
    uncompiled_note: str | None = None
    """What the user is told of a program that was prepared, but for which no vendor's compiler ran."""

    def fitted(self, facts: ModelFacts, options: CompileOptions[Hardware]) -> Hardware:
        """Return the program's hardware, with the settings decided that depend on the model's size."""
        return options.hardware

    def check_fit(self, facts: ModelFacts, options: CompileOptions[Hardware]) -> None:
        """Raise an `InputError` if the device cannot hold the program."""
        return

    def tuning_code(self, options: CompileOptions[Hardware]) -> Code | None:
        """Return the code that `tune` runs, or None if this program needs no tuning."""
        return None

    def tune(self, prepared: Path, model: Path, progress: Progress) -> None:
        """Settle the prepared files that depend on running the graph. `model` holds facts and tokenizer."""
        raise StageError(f"{type(self).__name__} asks for tuning, so it must define `tune`.")

    def vendor_call(self, settings: VendorSettings, options: CompileOptions[Hardware]) -> VendorCall | None:
        """Describe the call of the vendor's compiler. None means that there is no compiler to call."""
        return None

    def compile(self, out: Path, options: VendorOptions, arguments: list[str], progress: Progress) -> None:
        """Make the call that `vendor_call` described. It writes only `out/qpc/` and `out/*.log`."""
        raise StageError(f"{options.target} describes a vendor's call, so it must define `compile`.")

    def emulated_runs(self, facts: ModelFacts, programs: Sequence[CompileOptions[Hardware]]) -> int | None:
        """Return about how many runs validation can afford, if without a card an emulator runs the binary."""
        return None

    def narrow_floats(self, programs: Sequence[CompileOptions[Hardware]]) -> NarrowFloats | None:
        """Describe the type that the device computes these programs in. None means float32."""
        return None


class Target(VendorCompiled[Settings, Hardware], Protocol[Settings, Hardware]):
    """Builds and runs programs for one kind of hardware.

    A target subclasses this, and imports whatever is heavy inside the method that needs it.
    """

    settings: type[Settings]
    """The dataclass that the config's `hw` section is checked against. It has a field `target`."""
    precisions: tuple[Precision, ...]
    """The precisions on offer, the default first."""
    static_shapes: bool
    """Whether a program runs only at its compiled shapes, so that its inputs are padded to them."""
    graph: str
    """The ONNX file that the host can run, relative to the prepared folder."""
    code: Mapping[Step, Code]
    """The target's code that each step runs."""
    longest_chunk: int | None = None
    """The most tokens of a row that one run can take. A larger `prefill_seq_len` shrinks to it."""
    runs_draft_head: bool = False
    """Whether it prepares `Graph.draft_head` too, and opens that for `PartFiles.is_draft_head`.

    Elsewhere a draft head is built only on request, as a part of its own.
    """
    takes_adapters: Literal["attached", "compiled"] | None = None
    """Whether `attach` alone gives a program `model.adapters`, or they are compiled into its own graph."""
    card_resource: str | None = None
    """What a Ray node must declare to run programs on the target's card."""
    lossy_options: tuple[str, ...] = ()
    """The settings that, when true, give up some accuracy for speed or memory. `choose` tries each."""

    @property
    def takes_batch_index(self) -> bool:
        """Whether a graph with `full_batch_size` holds every slot's state, and is told each row's slot."""
        return self.static_shapes

    @property
    def scores_whole_cache(self) -> bool:
        """Whether attention holds a score for every place that it reads, even those that are still empty."""
        return self.static_shapes

    def precisions_for(self, settings: Settings) -> tuple[Precision, ...]:
        """Return `precisions`, and after them any that only the chip of these settings has."""
        return self.precisions

    @abstractmethod
    def hardware(self, settings: Settings, part: Part) -> Hardware:
        """Check the settings, and return a frozen dataclass of those that are compiled into this part."""

    def run_options(self, settings: Settings) -> RunOptions:
        """Check and return the settings that say where a program runs. A subclass may carry further ones."""
        return RunOptions()

    def host_kernels(self, options: RunOptions, part: PartFiles | None = None) -> Kernels:
        """Return the kernels that the host would run here, for this program or for a newly built one.

        A verdict and an evaluation are keyed by them.
        """
        return Kernels()

    def runner_version(self, options: RunOptions) -> str:
        """Return the version of whatever computes here that a session's `runner` leaves out, like a driver.

        A program is checked again when it changes.
        """
        library = self.host_kernels(options).library
        return library.stem if library else ""

    def card(self, settings: Settings, programs: Sequence[CompileOptions[Hardware]]) -> str | None:
        """Describe the card and driver that would run these programs here. None means the host."""
        return None

    def runs_at_own_speed(self, settings: Settings, programs: Sequence[CompileOptions[Hardware]]) -> bool:
        """Whether a timing here says how fast these programs are. Without their card, it does not."""
        return self.narrow_floats(programs) is None or self.card(settings, programs) is not None

    def checks(self, settings: Settings, scratch: Path) -> Iterable[Check]:
        """Check this machine for `doctor`, which prints each outcome as it comes. `scratch` is empty."""
        return ()

    def sizing(self, facts: ModelFacts, options: CompileOptions[Hardware]) -> Sizing | None:
        """Calculate a program's memory and work on its devices. None means that it runs on the host."""
        return None

    @abstractmethod
    def dialect(self) -> "Dialect":
        """Return the operators that kernel ops become on this target."""

    def forms(self, facts: ModelFacts, options: CompileOptions[Hardware]) -> Forms | None:
        """Choose how one program's kernel ops are lowered. None means that the export's graph is used.

        With forms, the kernel graph is lowered again into `graph`, before `prepare` is called.
        """
        return None

    @abstractmethod
    def prepare(
        self, out: Path, export: Path, spec: ProgramSpec, hardware: Hardware, progress: Progress
    ) -> None:
        """Write the program's own files into `out`, which lies in `export`, without a vendor's tools."""

    def attach(self, out: Path, adapters: Mapping[str, Path], *, is_compiled: bool) -> None:
        """Add the adapters' files to a prepared program. `is_compiled` says that it has a vendor's binary."""
        return

    @abstractmethod
    def open_session(self, part: PartFiles, options: RunOptions) -> "Session":
        """Open a program as it is shipped."""

    @abstractmethod
    def open_inspected(
        self, part: PartFiles, options: RunOptions, inspection: Inspection
    ) -> InspectedProgram:
        """Open a program for validation, changed only in the ways that the inspection asks for."""

    def overflow_cause(self, programs: Sequence[CompileOptions[Hardware]]) -> str | None:
        """Name what these programs store in a narrow type, and the remedy, for when they give infinities."""
        return None
