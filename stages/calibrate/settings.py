"""The `quantize` section of the config asks for calibration, and says on what text and within what size."""

from dataclasses import dataclass
from pathlib import Path

from stages.errors import InputError
from stages.lib.sizes import parse_size

SELF = "self"
MIN_TOKENS, MAX_TOKENS = 256, 2**22


@dataclass(frozen=True)
class QuantizeSettings:
    """These keys ask for calibration.

    It rounds `int4` and `int8` weights so that they lose least on a sample of text, and gives more bits to
    the weights that need them.
    """

    calibration: str | None = None
    """This is the text to calibrate on: `self`, with which the model writes its own, or a file.

    The file is read as `evaluate.data` is. Write `./self` for a file of that name. Null does not calibrate,
    unless `quantize.max_size` is given.
    """
    max_size: str | None = None
    """The weight files may take at most this much, such as `92MB`.

    That includes a vision tower's. `MB` is 10^6 bytes, and `MiB` is 2^20. Alone, it implies
    `quantize.calibration=self`. Null is about what `precision` takes uncalibrated.
    """
    tokens: int = 8192
    """The model writes this many tokens to calibrate on, or at most so many are drawn from the file.

    Give 256 to 2^22. A model with many experts needs more than the default.
    """

    def __post_init__(self) -> None:
        if not MIN_TOKENS <= self.tokens <= MAX_TOKENS:
            raise InputError(f"quantize.tokens is {self.tokens}. Give {MIN_TOKENS} to {MAX_TOKENS}.")
        _ = self.max_bytes

    @property
    def calibrates(self) -> bool:
        """Whether the stage runs. A size alone calibrates on the model's own text."""
        return bool(self.calibration or self.max_size)

    @property
    def file(self) -> Path | None:
        """The user's text, or None if the model samples its own."""
        if self.calibration is None or self.calibration.strip().lower() == SELF:
            return None
        return Path(self.calibration).expanduser()

    @property
    def max_bytes(self) -> int | None:
        try:
            return parse_size(self.max_size) if self.max_size else None
        except InputError as error:
            raise InputError(f"quantize.max_size: {error}") from error
