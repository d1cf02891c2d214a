"""Declares what the reference and validate stages are told about a build. They pass it on to the use."""

from dataclasses import dataclass, field

from stages.lib.quantize.precision import NarrowFloats, Precision
from stages.lib.runtime.options import RunOptions


@dataclass(frozen=True)
class ReferenceOptions:
    use: str
    precision: Precision
    image_sizes: tuple[tuple[int, int], ...] = ()
    """The heights and widths of the images to probe with. A text-only build has none."""
    layerwise: bool = False
    """Whether to hold one layer in memory at a time, and record what passes between layers."""
    boundaries: tuple[int, ...] = ()
    """The positions that a probe must cross, such as the end of a sliding window."""
    is_tiny: bool = False
    """Whether the model is too small to have learnt much, so that a little text will do."""
    has_draft_head: bool = False


@dataclass(frozen=True)
class ValidateOptions:
    use: str
    target: str
    max_kl: float
    is_users_budget: bool = False
    """Whether the user set `max_kl`, so that a cost past it fails the build. Past the default, it warns."""
    boundaries: tuple[tuple[str, int], ...] = ()
    """The description and the position of each window and boundary within the context."""
    may_run_whole: bool = False
    """Whether a model that cannot be cut into layers may be run whole instead."""
    card: str | None = None
    """The card and driver that run the programs. None means the host."""
    emulated_runs: int | None = None
    """About how many runs there is time for, where a vendor's emulator stands in for the card."""
    kernels: str = ""
    """The kernels that the host runs. A verdict on some says nothing of others."""
    narrow_floats: NarrowFloats | None = None
    overflow_cause: str | None = None
    """Sentences on what the program keeps in a narrow type, for when it gives NaN or infinity."""
    random_weights: bool = False
    """Whether the user accepts a model that predicts text no better than chance."""
    remedy: str = ""
    """How to make the build more accurate, if it is past its budget."""
    run: RunOptions = field(default=RunOptions(), compare=False)

    @property
    def simulates(self) -> bool:
        """Whether the host must round as the device would, since there is no card to measure on."""
        return self.narrow_floats is not None and not self.runs_binary

    @property
    def runs_binary(self) -> bool:
        """Whether a device or its emulator runs the shipped program, which it can do only whole."""
        return self.card is not None or self.emulated_runs is not None

    def not_finite(self, runner: str) -> str:
        """Explain infinities in a program that was right when all of its arithmetic was float32."""
        cause = self.overflow_cause or (
            f"It is right with float32 activations, so a narrower type overflows on {runner}. "
            "Choose a wider precision."
        )
        if narrow := self.narrow_floats:
            cause = f"It overflows {narrow.name}. {narrow.remedy}"
        return f"The program gives NaN or infinity. {cause}"
