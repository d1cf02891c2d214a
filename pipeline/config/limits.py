"""The `choose` section of the config holds the limits within which that command looks for a build."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pipeline.units import parse_seconds
from stages.errors import InputError
from stages.lib.sizes import parse_size

SECTION = "choose"
Figure = Literal["size", "kl", "ttft_s", "tokens_per_s"]
_KEYS: dict[str, tuple[Figure, Callable[[str], float]]] = {
    "max_size": ("size", parse_size),
    "max_kl": ("kl", float),
    "max_ttft": ("ttft_s", parse_seconds),
    "min_tokens_per_s": ("tokens_per_s", float),
}


@dataclass(frozen=True)
class Limit:
    figure: Figure
    bound: float
    override: str
    """The key and its value, as they would be typed."""

    def excess(self, value: float) -> float:
        """Return by what factor the value misses the limit. That is 1 if it is within it."""
        return max(1, self.bound / value if self.figure == "tokens_per_s" else value / self.bound)


@dataclass(frozen=True)
class ChooseSettings:
    """These keys give the `choose` command its limits, of which it needs at least one.

    The best build is the one that loses least within them. If `choose.max_kl` is the only limit, it is the
    smallest within that.
    """

    max_size: str | None = None
    """The most that the weights may take, such as `700MB` or `1.5GiB`. Null sets no limit."""
    max_kl: float | None = None
    """The most accuracy that may be lost, as KL divergence in nats per token. It is measured on
    `evaluate.data`, or without that on validation's own text. Null sets no limit."""
    max_ttft: str | None = None
    """The longest time to the first token, such as `300ms` or `1.5s`. Null sets no limit."""
    min_tokens_per_s: float | None = None
    """The least speed of decoding, over all the sequences of a batch. Null sets no limit."""
    prompt_tokens: int | None = None
    """The length of the prompt at which speed is taken. Null is 512, or what `ctx_len` has room for."""
    calibrate: bool = True
    """Whether calibrated sizes are among the candidates. They lose less, but take far longer to build."""

    def __post_init__(self) -> None:
        if self.prompt_tokens is not None and self.prompt_tokens < 1:
            raise InputError(f"choose.prompt_tokens is {self.prompt_tokens}. Give 1 or more.")
        _ = self.limits

    @cached_property
    def limits(self) -> list[Limit]:
        return [_limit(key, value) for key in _KEYS if (value := getattr(self, key)) is not None]


def _limit(key: str, value: str | float) -> Limit:
    figure, parse = _KEYS[key]
    text = "".join(value.split()) if isinstance(value, str) else repr(value).removesuffix(".0")
    try:
        bound = parse(text)
    except InputError as error:
        raise InputError(f"choose.{key}: {error}") from error
    if bound <= 0:
        raise InputError(f"choose.{key} is {text}, which nothing can meet. Give more than 0.")
    return Limit(figure, bound, f"choose.{key}={text}")
