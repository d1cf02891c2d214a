"""Declares how a prompt is to be continued, and what is to be reported of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral

from stages.errors import InputError
from stages.lib.runtime.sampling.sampler import Sampling


@dataclass(frozen=True)
class Decoding:
    """Everything about a request except its prompt."""

    max_new_tokens: int | None = None
    """None is 256, or what the context has room for. With 0, the prompt is only read."""
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    """The answer ends before the first of these texts that it contains."""
    stop_token_ids: Sequence[int] = ()
    """These end the answer too, besides the model's own stop tokens."""
    ignore_stop: bool = False
    """Whether the answer goes on past the model's stop tokens."""
    logprobs: int | None = None
    """A number asks for each new token's log-probability, and for that many of the likeliest tokens."""
    prompt_logprobs: int | None = None
    """This asks the same for the prompt's tokens, all of which are then computed anew."""
    reuse_prefix: bool = True
    """Whether the request may start from what earlier ones computed, and leaves its own work to others."""
    prefix_scope: str = ""
    """Only requests of an equal scope reuse each other's prefixes, so no other can learn what they hold."""
    adapter: str | None = None
    """The name of one of the program's `adapters`. None is the base model."""

    def __post_init__(self) -> None:
        for name in ("max_new_tokens", "logprobs", "prompt_logprobs"):
            if isinstance(value := getattr(self, name), float) and value.is_integer():
                object.__setattr__(self, name, value := int(value))
            if value is not None and (not isinstance(value, Integral) or int(value) < 0):
                raise InputError(f"{name} is {value!r}. Give a whole number that is not negative.")
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise InputError(f"stop is {self.stop!r}. Give a text or a list of texts, none of them empty.")
        object.__setattr__(self, "stop", tuple(stop))
