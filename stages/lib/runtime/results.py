"""These records are what generation and benchmarks return. The module imports nothing heavy."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Output:
    """The answer to one prompt."""

    token_ids: list[int]
    """The new tokens, a stop token included."""
    text: str
    """This is empty where the model came without a tokenizer."""


@dataclass(frozen=True)
class Metrics:
    """Times count from before tokenizing, without loading. A prompt's first token is in neither rate."""

    ttft_s: float
    """The time for tokenizing, vision and prefill. With more than one prefill, it is their mean."""
    decode_tokens_per_s: float
    """The tokens of all the prompts, divided by the time spent in decode steps."""
    total_tokens_per_s: float
    e2e_s: float


@dataclass(frozen=True)
class Generation:
    """The result of one call of `generate`, with an output for each prompt."""

    outputs: list[Output]
    metrics: Metrics
    notes: tuple[str, ...] = ()
    """What the user should know of this call, such as an image that was resized."""


@dataclass(frozen=True)
class Spread:
    """The median and the extremes of one metric over repeated runs."""

    median: float
    min: float
    max: float


@dataclass(frozen=True)
class Measurement:
    """The metrics of repeated runs at one length of prompt."""

    prompt: str
    """This is `short`, or `full` for a prompt that fills the context together with its answer."""
    prompt_tokens: int
    new_tokens: int
    rows: int
    """The number of prompts that were served at once."""
    repeats: int
    metrics: dict[str, Spread]
    """The keys are the names of the fields of `Metrics`."""
