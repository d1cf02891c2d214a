"""The values of the config's `precision`, and all that each of them means."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

Role = Literal["matrix", "experts", "sensitive", "embedding", "control", "vector"]
"""How much rounding a weight can bear. `stages.lib.tracing.operators.products` gives each matrix its role."""


class Precision(StrEnum):
    """How narrowly a program stores its weights. In JSON and in messages it is its lower-case name."""

    FP32 = "fp32"
    INT8 = "int8"
    INT4 = "int4"
    FP16 = "fp16"
    BF16 = "bf16"
    MXFP6 = "mxfp6"

    @property
    def exported_as(self) -> "Precision":
        """The precision that export writes. MXFP6 is a compiler's work, so it shares the fp16 export."""
        return _MEANINGS[self].exported_as

    @property
    def rounds(self) -> bool:
        """Whether any exported weight may differ from the checkpoint's."""
        return bool(_MEANINGS[self].bits)

    @property
    def quantises(self) -> bool:
        """Whether export writes integers in blocks, which calibration can improve."""
        return self.bits("matrix") < 16

    @property
    def keeps_floats(self) -> bool:
        """Whether the program's weights have 16 bits or more."""
        return self.exported_as is self and not self.quantises

    @property
    def bytes_per_weight(self) -> float:
        """An estimate of what one weight takes in the program, scales included."""
        return _MEANINGS[self].bytes_per_weight

    @property
    def kl_budget(self) -> float:
        """The default for `validate.max_kl`, in nats per token."""
        return _MEANINGS[self].kl_budget

    @property
    def halves(self) -> Literal["float16", "bfloat16"]:
        """The type of its floats of 16 bits."""
        return "bfloat16" if self is Precision.BF16 else "float16"

    def bits(self, role: Role) -> int:
        """Return the bits that export gives a weight of this role. 16 and 32 are floats."""
        return _MEANINGS[self].bits.get(role, 32)


@dataclass(frozen=True)
class _Meaning:
    exported_as: Precision
    bits: Mapping[Role, int]
    bytes_per_weight: float
    kl_budget: float


_HALVES: dict[Role, int] = {"matrix": 16, "experts": 16, "sensitive": 16, "embedding": 16, "control": 16}
_BYTES: dict[Role, int] = {"matrix": 8, "experts": 8, "sensitive": 8, "embedding": 8}
_NIBBLES: dict[Role, int] = {"matrix": 4, "experts": 4, "sensitive": 8, "embedding": 8}
QUANTISED_ROLES = frozenset(_BYTES | _NIBBLES)
"""The roles that some precision stores as integers."""
_MEANINGS = {
    Precision.FP32: _Meaning(Precision.FP32, {}, 4, 1e-4),
    Precision.INT8: _Meaning(Precision.INT8, _BYTES, 1.07, 0.05),
    Precision.INT4: _Meaning(Precision.INT4, _NIBBLES, 0.65, 0.5),
    Precision.FP16: _Meaning(Precision.FP16, _HALVES, 2, 0.01),
    Precision.BF16: _Meaning(Precision.BF16, _HALVES, 2, 0.05),
    Precision.MXFP6: _Meaning(Precision.FP16, _HALVES, 0.8, 0.25),
}


@dataclass(frozen=True)
class NarrowFloats:
    """Says that a device computes in a type that is narrower than the float32 of the exact comparison."""

    name: str
    largest: float
    remedy: str
    """A sentence that tells the user what to do about an activation beyond `largest`."""
    waiver: str | None = None
    """A sentence on how the user has provided for such activations. They are then noted, not refused."""
    is_simulated: bool = True
    """Whether, without a card, the host rounds as the device would. If not, an emulator runs the binary."""
    max_drift: float | None = None
    """The KL that this type may add to that of the weights, where every precision computes in it alone."""
