from dataclasses import dataclass, field

from stages.runtime.options import RunOptions


@dataclass(frozen=True)
class ValidateOptions:
    max_kl: float
    card: str | None = None
    """The card and driver that run the programs; None for ONNX Runtime on the host."""
    run: RunOptions = field(default=RunOptions(), compare=False)
