"""Declares the options of the two steps of compiling: preparing, which is ours, and the vendor's call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Generic, TypeVar

from stages.lib.ir.forms import Forms
from stages.lib.ir.program_spec import Shapes
from stages.lib.models.facts import ModelFacts, image_grids
from stages.lib.parts import Part
from stages.lib.quantize.precision import Precision

Hardware = TypeVar("Hardware")


@dataclass(frozen=True)
class CompileOptions(Generic[Hardware]):
    """Holds the options for preparing one program. They are the same with and without a vendor's SDK."""

    target: str
    part: Part
    precision: Precision
    hardware: Hardware
    """What `Target.hardware` returned for this part."""
    shapes: Shapes | None = None
    """None for a part without state, such as the vision tower."""
    image_sizes: tuple[tuple[int, int], ...] = ()
    """Heights and widths in pixels. A text-only build has none."""
    comp_ctx_lengths: tuple[int, ...] | None = field(default=None, compare=False)
    """The config's key, as it was given. What a target makes of it counts through `forms`."""
    decode_hardware: Hardware | None = field(default=None, compare=False)
    """For a prefill program, the hardware that it hands its state to. This counts through `forms` too."""
    forms: Forms | None = None
    """What `Target.forms` returned for all of the above."""

    @property
    def chunks(self) -> tuple[int, ...]:
        """The values that `seq_len` takes in the program, the longest first."""
        if self.shapes is None:
            return ()
        return tuple(
            dict.fromkeys([self.shapes.prefill_seq_len] * self.part.prefills + [1] * self.part.decodes)
        )

    def whole_inputs(self, facts: ModelFacts) -> list[tuple[int, int]]:
        """Return the rows, and the tokens or patches in each, of every variant of a part without state."""
        if self.part.graph.is_tower and facts.vision:
            return [(1, down * across) for down, across in image_grids(self.image_sizes, facts.vision)]
        return [(symbols["batch_size"], symbols.get("seq_len", 1)) for symbols in self.part.variants]


@dataclass(frozen=True)
class AttachOptions:
    """Holds the options for adding the adapters to one prepared program."""

    target: str
    is_adapted: bool
    """Whether adapters change this part. A vision tower only learns their names."""
    is_compiled: bool
    """Whether a vendor's compiler made a binary of it."""


@dataclass(frozen=True)
class VendorOptions:
    """Holds the options for one call of a vendor's compiler. They and the bytes that it reads are its key."""

    target: str
    argv: tuple[str, ...]
    """The arguments, as format strings over `{export}`, `{prepared}`, `{graph}`, `{out}` and `{files[NAME]}`.

    `{graph}` is the program's own graph, which lies beside the export's weights while the call lasts.
    """
    sdk_version: str
    sdk_root: str = field(default="", compare=False)

    def arguments(self, files: Mapping[str, Path], **paths: Path) -> list[str]:
        """Return the arguments with an absolute path in place of each placeholder."""
        ours = {name: path.absolute() for name, path in paths.items()}
        own = {name: path.absolute() for name, path in files.items()}
        return [argument.format(**ours, files=own) for argument in self.argv]


@dataclass(frozen=True)
class VendorCall:
    """Describes a call of a vendor's compiler, before any of the files that it reads have been built."""

    options: VendorOptions
    export_files: tuple[str, ...]
    """The names of the export's files that the compiler reads."""
    prepared_files: tuple[str, ...]
    """The names of the prepared folder's files that the compiler reads."""
    files: Mapping[str, Path] = field(default_factory=dict)
    """The user's own files and folders that the arguments name, as absolute paths."""
    resource: str | None = None
    """What a Ray node must declare to be given the call."""
    memory: Callable[[int], int] = field(default=lambda weights: 2 * weights, compare=False)
    """Takes the bytes of the program's weights, and estimates the compiler's memory."""


@contextmanager
def beside_the_weights(graph: Path, export: Path) -> Iterator[Path]:
    """Lend a copy of the graph in the export's folder. ONNX takes no weights from above, or through links."""
    with NamedTemporaryFile(prefix=".compiling-", suffix=".partial.onnx", dir=export) as copy:
        copy.write(graph.read_bytes())
        copy.flush()
        yield Path(copy.name)
