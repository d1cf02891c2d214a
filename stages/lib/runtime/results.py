"""What generation gives back. Imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Output:
    token_ids: list[int]
    """The new tokens, a stop token included."""
    text: str
    """Empty where the model came without a tokenizer."""


@dataclass(frozen=True)
class Metrics:
    """Timed from before tokenizing; loading is left out. A prompt's first token counts in neither rate."""

    ttft_s: float
    """Tokenizing, vision and prefill. With more than one prefill, their mean."""
    decode_tokens_per_s: float
    """Summed over the prompts, and divided by the time spent in decode steps."""
    total_tokens_per_s: float
    e2e_s: float


@dataclass(frozen=True)
class Generation:
    outputs: list[Output]
    metrics: Metrics
    notes: tuple[str, ...] = ()
    """What the user should know of this call, such as an image that was resized."""


@dataclass(frozen=True)
class Spread:
    median: float
    min: float
    max: float


@dataclass(frozen=True)
class Measurement:
    """Repeated runs at one length of prompt."""

    prompt: str
    """`short`, or `full`: with its answer, it fills the context."""
    prompt_tokens: int
    new_tokens: int
    rows: int
    """Prompts served at once."""
    repeats: int
    metrics: dict[str, Spread]
    """By the names of the fields of `Metrics`."""
