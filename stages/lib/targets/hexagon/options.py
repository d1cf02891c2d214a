"""Declares the settings of a Hexagon NPU, and the chips that have one."""

from dataclasses import dataclass, field

from stages.errors import InputError
from stages.lib.sizes import parse_size
from stages.spelling import hint


@dataclass(frozen=True)
class Chip:
    """Holds the numbers by which Qualcomm's compiler knows a chip and the version of its NPU."""

    title: str
    soc_model: int
    htp_arch: int

    @property
    def arguments(self) -> tuple[str, ...]:
        """The options with which the provider compiles for this chip in fp16."""
        return f"soc_model={self.soc_model}", f"htp_arch={self.htp_arch}", "enable_htp_fp16_precision=1"


CHIPS = {
    "sc8380xp": Chip("Snapdragon X Elite", 60, 73),
    "sc8480xp": Chip("Snapdragon X2 Elite", 88, 81),
    "qcs8275": Chip("QCS8275", 82, 75),
    "qcs8550": Chip("QCS8550", 66, 73),
    "qcs9075": Chip("QCS9075", 77, 73),
}
_INTEGERS_ONLY = ("sc8280x", "qcs6490")
"""The compiler takes no node in floats for these chips."""


@dataclass
class Settings:
    """These keys are for the Hexagon NPU of a Qualcomm chip, which needs the `hexagon` extra."""

    target: str = "hexagon"
    """This names the kind of hardware, and each preset sets it.

    A target of your own is named by its importable module.
    """
    chip: str = field(default="sc8380xp", metadata={"choices": tuple(CHIPS)})
    """The program is compiled for this chip. Each has a preset."""
    binary_size: str = "512MiB"
    """One binary holds at most this much of the weights.

    A larger model is cut by layers, and a larger layer gets a binary to itself.
    """
    host_binaries: bool = True
    """True also compiles the binaries that the emulator needs on a machine without the NPU.

    Set it to false when you build on the chip.
    """
    state_memory: str | None = None
    """State and kept prefixes may take at most this much of the host's memory.

    Give a size such as `2GB`. It applies at run time. Null is half of what the weights leave of the machine's
    memory, or of its container's.
    """


@dataclass(frozen=True)
class Hardware:
    """Holds the settings that are compiled into a program."""

    chip: Chip
    binary_bytes: int
    host_binaries: bool


def hardware(settings: Settings) -> Hardware:
    """Check the settings, and return those that are compiled in."""
    name = settings.chip.strip().lower()
    if name in _INTEGERS_ONLY:
        raise InputError(
            f"hw.chip cannot be {settings.chip!r}, since its NPU has no fp16, which every program computes "
            "in. Build for its processor with hw=cpu."
        )
    if name not in CHIPS:
        raise InputError(f"hw.chip cannot be {settings.chip!r}. {hint(name, list(CHIPS))}")
    return Hardware(CHIPS[name], parse_size(settings.binary_size), settings.host_binaries)
