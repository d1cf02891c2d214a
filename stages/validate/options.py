from dataclasses import dataclass, field

from stages.lib.runtime.options import RunOptions


@dataclass(frozen=True)
class ValidateOptions:
    max_kl: float
    card: str | None = None
    """The card and driver that run the programs; None for ONNX Runtime on the host."""
    has_fp32_nodes: bool = False
    """Whether the user keeps some nodes wide. Values beyond fp16 are then reported, and not refused."""
    run: RunOptions = field(default=RunOptions(), compare=False)
