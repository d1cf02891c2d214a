"""The `quantize` section of the config asks for calibration, and says on what text and within what size."""

from dataclasses import dataclass
from pathlib import Path

from stages.errors import InputError
from stages.lib.sizes import parse_size

SELF = "self"
MIN_TOKENS, MAX_TOKENS = 256, 2**22


@dataclass(frozen=True)
class QuantizeSettings:
    calibration: str | None = None
    max_size: str | None = None
    tokens: int = 8192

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
