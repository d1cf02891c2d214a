"""Builds are compared by their size, their loss and their speed."""

from dataclasses import dataclass
from typing import Self

from pipeline.results import Build
from stages.lib.runtime.results import Measurement


@dataclass(frozen=True)
class Loss:
    """Says how far a build's predictions are from those of the original weights."""

    kl: float
    """The KL divergence, in nats per token."""
    error: float | None
    tokens: int
    text: str
    """What it was measured on."""
    runner: str

    @classmethod
    def of(cls, build: Build) -> Self | None:
        """Return the loss on the user's text if the build was evaluated on one, and else validation's."""
        if (found := build.evaluation or {}).get("tokens"):
            tokens, text = found["tokens"], "evaluate.data"
        else:
            found = build.validation or {}
            tokens, text = found.get("kl_tokens", 0), "validation's text"
        if found.get("kl") is None:
            return None
        return cls(max(found["kl"], 0.0), found.get("kl_error"), tokens, text, found.get("runner", ""))


@dataclass(frozen=True)
class Speed:
    """Says how fast a build answers a prompt of one length."""

    ttft_s: float
    tokens_per_s: float
    """The rate of decoding, over all the sequences of a batch."""
    prompt_tokens: int
    runner: str | None
    """What it was timed on. None means that it is a device's ceiling, by calculation."""

    @classmethod
    def of(cls, timed: Measurement, runner: str) -> Self:
        ttft, rate = (timed.metrics[name].median for name in ("ttft_s", "decode_tokens_per_s"))
        return cls(ttft, rate, timed.prompt_tokens, runner)

    @property
    def method(self) -> str:
        prompt = f"for a prompt of {self.prompt_tokens} tokens"
        if self.runner:
            return f"Speed was timed {prompt}, on {self.runner}."
        return f"Speed is calculated {prompt}, not measured. It is a ceiling, and a card will be slower."
