"""The precisions that weights can be shipped in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    exported_as: str
    """What export writes. MXFP6 is the compiler's work, so it shares the fp16 export."""
    vision: str
    """The vision tower is small and sensitive, so it is never quantised."""
    bytes_per_weight: float
    """In the program, scales included; for estimates."""
    kl_budget: float
    """The default for `validate.max_kl`, in nats per token."""


PRECISIONS = {
    "fp32": Precision("fp32", "fp32", 4, 1e-4),
    "int8": Precision("int8", "fp32", 1.07, 0.05),
    "int4": Precision("int4", "fp32", 0.65, 0.5),
    "fp16": Precision("fp16", "fp16", 2, 0.01),
    "mxfp6": Precision("fp16", "fp16", 0.8, 0.25),
}
