"""These records are what generation and benchmarks return. The module imports nothing heavy."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True)
class TokenLogprobs:
    """How likely the model itself found a token, before any penalty, mask or temperature."""

    token_id: int
    """The token."""
    logprob: float
    """Its natural log-probability."""
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens in its place and their log-probabilities, the likeliest first."""


@dataclass(frozen=True)
class Output:
    """The answer to one prompt."""

    token_ids: list[int]
    """The new tokens, a stop token included."""
    text: str
    """The answer, which ends before any stop string. It is empty if the model has no tokenizer."""
    finish_reason: FinishReason = field(default="length", compare=False)
    """This is `stop` after a stop token or a stop string, and `length` at the limit of new tokens."""
    prompt_tokens: int = field(default=0, compare=False)
    """The prompt's length."""
    cached_tokens: int = field(default=0, compare=False)
    """How many of the prompt's tokens an earlier request had computed."""
    logprobs: list[TokenLogprobs] | None = None
    """One for each new token, if they were asked for."""
    prompt_logprobs: list[TokenLogprobs] | None = None
    """One for each token of the prompt but the first, if they were asked for."""
    draft_tokens: int = field(default=0, compare=False)
    """How many tokens were guessed ahead and checked."""
    accepted_tokens: int = field(default=0, compare=False)
    """How many of those guesses were right. Each spared a run."""
    message: dict[str, Any] | None = field(default=None, compare=False)
    """The answer to a conversation as its next message, with `reasoning_content` and `tool_calls` apart."""


@dataclass(frozen=True)
class Metrics:
    """Times count from before tokenizing, without loading. A prompt's first token is in neither rate."""

    ttft_s: float
    """The time for tokenizing, vision and prefill. With more than one prefill, it is their mean."""
    decode_tokens_per_s: float
    """The tokens of all the prompts, divided by the time spent in decode steps."""
    total_tokens_per_s: float
    """The same tokens, divided by `e2e_s`."""
    e2e_s: float
    """The time until the last token."""


@dataclass(frozen=True)
class Generation:
    """The result of one call of `generate`, with an output for each prompt."""

    outputs: list[Output]
    """The answer to each prompt."""
    metrics: Metrics
    """How fast the answers came."""
    notes: tuple[str, ...] = ()
    """What the user should know of this call, such as an image that was resized."""


@dataclass(frozen=True)
class Load:
    """What a program has to do at one moment."""

    running: int
    """The requests that have a slot."""
    waiting: int
    slots: int
    snapshot_bytes: int
    """The host memory that holds earlier requests' prefixes, apart from the slots."""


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
    """The length of each prompt."""
    new_tokens: int
    """The length of each answer."""
    rows: int
    """The number of prompts that were served at once."""
    repeats: int
    """The number of timed runs."""
    metrics: dict[str, Spread]
    """The `median`, `min` and `max` of each of generation's metrics, by its name."""
    draft_tokens: int = 0
    """The guesses that were checked, over all the timed runs."""
    accepted_tokens: int = 0
    """Those that were right."""
