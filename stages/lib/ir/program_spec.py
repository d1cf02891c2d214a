"""Describes a compiled program with all that the runtime needs to drive it."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from stages.errors import InputError
from stages.lib.ir.forms import ContextForms
from stages.lib.ir.interface import Interface
from stages.lib.parts import Part
from stages.lib.quantize.precision import Precision
from stages.records import Record


@dataclass(frozen=True)
class Shapes:
    """Holds the sizes that a language program was built for."""

    batch_size: int
    prefill_seq_len: int
    ctx_len: int
    full_batch_size: int | None = None
    kv_cache_batch_size: int | None = None

    @property
    def rows(self) -> int:
        """Return the number of sequences that a decode step takes."""
        return self.full_batch_size or self.batch_size

    @property
    def slots(self) -> int:
        """Return the number of sequences that a program keeps state for."""
        return self.kv_cache_batch_size or self.rows


@dataclass(frozen=True)
class ProgramNotes(Record):
    """Holds what was found while a program was exported or prepared. Every build that uses it shows it."""

    FILE = "notes.json"
    FORMAT = 2

    notes: tuple[str, ...]


@dataclass(frozen=True)
class ProgramSpec(Record):
    """Describes one program. It is stored in the program's folder, whose parent holds the weights."""

    FILE = "program.json"
    FORMAT = 3

    target: str
    part: Part
    precision: Precision
    shapes: Shapes | None
    """None for a part without state."""
    specializations: tuple[dict[str, int], ...]
    """Values of the graph's symbolic dims, one set per compiled variant."""
    interface: Interface
    graph: str
    """The ONNX file that the host runs, relative to the program's folder."""
    static_shapes: bool
    """Whether the program runs only at its compiled shapes, so that its inputs are padded to them."""
    known_forms_only: bool = False
    """Whether the graph is held to the forms that the vendor's compiler is known to take."""
    context: ContextForms = field(default_factory=ContextForms)
    resizable: bool = False
    """Whether `ctx_len` and the number of slots are only defaults, which `resized` may replace."""
    image_sizes: tuple[tuple[int, int], ...] = ()
    """Where shapes are static, the heights and widths that a tower of grids resizes images to."""

    @classmethod
    def upgrade(cls, fields: dict[str, Any], format: int) -> dict[str, Any]:
        """Format 1 had no kinds of state, and told only by the target's name whether shapes are static."""
        if format == 1:
            interface = Interface.upgrade(fields["interface"], 1)
            fields = fields | {"interface": interface, "static": fields["target"] == "ai100"}
        kept = {name: value for name, value in fields.items() if name != "static"}
        return kept | {"part": _part_of_old_format(fields["part"]), "static_shapes": fields["static"]}

    @property
    def draft_head(self) -> Self:
        """The spec as a runner of the program's draft head needs it."""
        assert self.interface.draft_head is not None
        return replace(self, interface=self.interface.draft_head)

    def resized(self, ctx_len: int | None, slots: int | None) -> Self:
        """Return the spec for another context length or number of slots. None keeps what was built."""
        if (built := self.shapes) is None:
            return self
        shapes = replace(built, ctx_len=ctx_len or built.ctx_len)
        if slots not in (None, built.rows):
            shapes = replace(shapes, batch_size=1, full_batch_size=slots)
        if shapes == built:
            return self
        if not self.resizable:
            raise InputError(
                f"This program runs only with ctx_len={built.ctx_len} and full_batch_size={built.rows}. "
                "Build it again with the sizes that you want. Only a new `cpu` program can be resized."
            )
        shapes = replace(shapes, prefill_seq_len=min(shapes.prefill_seq_len, shapes.ctx_len))
        sizes = {"ctx_len": shapes.ctx_len, "full_batch_size": shapes.slots}
        return replace(self, shapes=shapes, specializations=tuple(s | sizes for s in self.specializations))


def _part_of_old_format(name: str) -> dict[str, Any]:
    """Return the record of one of the four parts that formats 1 and 2 knew by name. None is traced again."""
    if name == "vision":
        graph = {"name": name, "inputs": ["pixel_values"], "outputs": ["vision_embeds"], "is_tower": True}
        return {"name": name, "graph": graph | {"wrapper": "", "is_quantised": False}}
    graph = {"name": "lang", "inputs": ["input_ids", "position_ids"], "outputs": ["logits"]}
    graph |= {"wrapper": "", "keeps_state": True, "pack_folder": "language"}
    return {"name": name, "graph": graph, "prefills": name != "decode", "decodes": name != "prefill"}
