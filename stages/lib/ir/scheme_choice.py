"""The one place where a weight's scheme is chosen."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stages.errors import InputError, UnsupportedError
from stages.lib.ir.weight_source import WeightSource
from stages.lib.ir.weight_spec import WeightSpec
from stages.lib.quantize.blocks import LARGEST_BLOCK, Blocks
from stages.lib.quantize.precision import Precision, Role
from stages.lib.quantize.schemes import FP32, Floats, Scheme

Holds = Callable[[Role, Blocks], bool]
"""Says whether a target's lowerings can take a weight of this role in these blocks."""

_SMALLEST_BLOCK = 16
_MULTIPLIED: tuple[Role, ...] = ("matrix", "sensitive")
"""The roles of the weights that only a linear layer takes, whose input can be reordered to suit them."""


@dataclass(frozen=True)
class SchemeChooser:
    """Chooses the first of these that applies to a weight.

    1. The scheme that a stage demands. If the target cannot hold it, that is an error.
    2. The scheme that the source is packed in, if the target can hold it and the precision would quantise
       the weight to as many bits or more. The packed rows then pass through unchanged.
    3. The precision's own scheme for the weight's role.
    """

    precision: Precision
    source: WeightSource
    holds: Holds
    floats: Floats = FP32
    """The scheme of the matrices that an integer precision leaves unquantised."""

    def choose(self, specs: Sequence[WeightSpec]) -> Scheme:
        """Return one scheme for a single weight, or for those of one role that an op takes together."""
        demands = {self.source.demanded(spec) for spec in specs}
        if len(demands) > 1:
            raise InputError(f"One kernel op takes {_names(specs)}, so they must be given one scheme.")
        if demanded := demands.pop():
            self._check_demand(specs, demanded)
            return demanded
        bits = self.precision.bits(specs[0].role)
        if self.precision.quantises and bits == 32 and specs[0].role != "vector":
            return self.floats
        if bits in (16, 32):
            return Floats(self.precision.halves) if bits == 16 else FP32
        packed, *others = {self.source.packed_as(spec) for spec in specs}
        if packed and not others and packed.bits <= bits and self.fits(specs, packed):
            return packed
        # The kernels pay for each block, so a row gets the longest that divides it. Blocks get no zero
        # points, which would add bytes to read and a step to every block.
        size = math.gcd(LARGEST_BLOCK, *(spec.shape[-1] for spec in specs))
        if size >= _SMALLEST_BLOCK and self.fits(specs, blocks := Blocks(4 if bits == 4 else 8, size)):
            return blocks
        return self.floats

    def fits(self, specs: Sequence[WeightSpec], blocks: Blocks) -> bool:
        """Return whether the blocks divide these weights' rows, and the target can hold them."""
        if blocks.reordered and specs[0].role not in _MULTIPLIED:
            return False
        return all(spec.shape[-1] % blocks.size == 0 and self.holds(spec.role, blocks) for spec in specs)

    def _check_demand(self, specs: Sequence[WeightSpec], scheme: Scheme) -> None:
        if scheme != FP32 and (specs[0].role == "vector" or not self.precision.rounds):
            raise InputError(
                f"A stage narrows {_names(specs)}, which must stay in float32 at precision={self.precision}. "
                "Leave it out of that stage's output."
            )
        if isinstance(scheme, Blocks) and not self.fits(specs, scheme):
            raise UnsupportedError(
                f"This target cannot hold {_names(specs)}, with rows of {specs[0].shape[-1]}, as {scheme}. "
                "Have the stage that chose this give another scheme."
            )


def copy_for_drafts(scheme: Scheme) -> Blocks | None:
    """An output matrix of 8 bits is stored again in 4, since it is most of what a draft head reads."""
    return Blocks(4, scheme.size) if isinstance(scheme, Blocks) and scheme.bits == 8 else None


def _names(specs: Sequence[WeightSpec]) -> str:
    return " and ".join(name for spec in specs for name in spec.parameters)
