"""Chooses the next token from logits, as transformers' `generate` would with the same settings."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np

from stages.errors import InputError, StageError
from stages.lib.runtime.results import TokenLogprobs

NOT_FINITE = (
    "The program's logits are not finite: its activations overflow at this precision. "
    "Build with a wider one and a float32 cache, or keep the nodes that overflow in fp32."
)
_LARGE = 1e30
"""Settings are held within this, so that float32 arithmetic on them gives no NaN."""
_MODEST = 100
_BLOCK = 256
_RANGES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "temperature": (Real, lambda x: 0 <= x < math.inf, "0 for greedy decoding, or more"),
    "top_p": (Real, lambda x: 0 < x <= 1, "a share above 0 and at most 1"),
    "seed": (Integral, lambda x: x >= 0, "a whole number of 0 or more"),
    "top_k": (Integral, lambda x: x >= 0, "a whole number of tokens, or 0 for all"),
    "min_p": (Real, lambda x: 0 <= x <= 1, "a share from 0 to 1"),
    "repetition_penalty": (Real, lambda x: 1 / _LARGE < x < _LARGE, "a factor above 0, or 1 for none"),
    "presence_penalty": (Real, lambda x: abs(x) < _LARGE, "a number, or 0 for none"),
    "frequency_penalty": (Real, lambda x: abs(x) < _LARGE, "a number, or 0 for none"),
    "no_repeat_ngram_size": (Integral, lambda x: x >= 0, "a whole number of tokens, or 0 for no limit"),
    "min_length": (Integral, lambda x: x >= 0, "a whole number of tokens"),
    "min_new_tokens": (Integral, lambda x: x >= 0, "a whole number of tokens"),
}


class NotFiniteError(StageError):
    """Logits hold a NaN or an infinity. Whatever raises this has changed nothing."""


@dataclass(frozen=True)
class Sampling:
    """The settings that decide how tokens are drawn."""

    temperature: float = 0.0
    """A temperature of 0 always takes the likeliest token."""
    top_p: float = 1.0
    seed: int | None = 0
    """None takes a fresh seed each time."""
    top_k: int = 0
    min_p: float = 0.0
    """Tokens are left out that are less likely than this share of the likeliest."""
    repetition_penalty: float = 1.0
    """This divides the logit of each token in the prompt or the answer, or multiplies it if negative."""
    presence_penalty: float = 0.0
    """This is taken from the logit of each token in the answer so far."""
    frequency_penalty: float = 0.0
    """This is taken from a token's logit for each time that the answer has it."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    """The answer does not start with any of these."""
    bad_words_ids: Sequence[Sequence[int]] = ()
    """The answer completes none of these runs of tokens."""
    no_repeat_ngram_size: int = 0
    """The answer repeats no run of this many tokens, from the prompt or from itself."""
    min_length: int = 0
    """No stop token is chosen until the prompt and the answer have this many tokens together."""
    min_new_tokens: int = 0
    """No stop token is chosen until the answer has this many tokens."""
    stop_token_ids: Sequence[int] = ()
    """The tokens that those two lengths hold back. `Program.sampling` adds the model's own."""
    stop_strings: Sequence[str] = ()
    """The checkpoint's own stop strings, which `Program.submit` adds to the request's."""

    def __post_init__(self) -> None:
        for name, (kind, is_valid, remedy) in _RANGES.items():
            if (value := getattr(self, name)) is None and name == "seed":
                continue
            if not isinstance(value, kind) or not is_valid(value):
                raise InputError(f"{name} is {value!r}. Give {remedy}.")
        if not isinstance(self.logit_bias, Mapping) or not all(
            isinstance(bias, Real) and -math.inf <= float(bias) < _LARGE for bias in self.logit_bias.values()
        ):
            raise InputError("logit_bias cannot be read. Give a number for each token id, like {13: -5.0}.")
        if not all(isinstance(text, str) and text for text in self.stop_strings):
            raise InputError(f"stop_strings is {self.stop_strings!r}. Give texts, none of them empty.")

    def check_tokens(self, vocab_size: int) -> None:
        """Refuse settings that name a token which the model lacks."""
        for name in ("logit_bias", "suppress_tokens", "begin_suppress_tokens", "stop_token_ids"):
            for token in getattr(self, name):
                if not isinstance(token, Integral) or not 0 <= int(token) < vocab_size:
                    raise InputError(f"{name} has the token id {token!r}. Give 0 to {vocab_size - 1}.")


class Constraint(Protocol):
    """Limits one answer to certain tokens, as a grammar does. It ends it by allowing only a stop token.

    It may also have a method `forced(most)`, which returns up to so many tokens that are likely to come next.
    """

    def mask(self, logits: np.ndarray) -> None:
        """Set the float32 logits of the tokens that cannot come next to minus infinity, in place."""

    def accept(self, token_id: int, /) -> None:
        """Take note of the token that was chosen."""


class _Bans:
    """Tracks the tokens that cannot come next because of those that came before."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int] | np.ndarray) -> None:
        self._stop_token_ids, self._ngram_size = sampling.stop_token_ids, sampling.no_repeat_ngram_size
        self._least_length = max(sampling.min_length, len(prompt) + sampling.min_new_tokens)
        self._banned_after: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        for *start, last in sampling.bad_words_ids:
            self._banned_after[tuple(start)].add(last)
        self._start_lengths = {*map(len, self._banned_after), max(self._ngram_size - 1, 0)}
        self._tokens: list[int] = []
        for token in prompt:
            self.accept(int(token))

    def accept(self, token: int) -> None:
        if 0 < self._ngram_size <= len(self._tokens) + 1:
            self._banned_after[self._latest(self._ngram_size - 1)].add(token)
        self._tokens.append(token)

    def banned(self) -> list[int]:
        tokens = list(self._stop_token_ids) if len(self._tokens) < self._least_length else []
        for length in self._start_lengths:
            tokens += self._banned_after.get(self._latest(length), ())
        return tokens

    def _latest(self, count: int) -> tuple[int, ...]:
        return tuple(self._tokens[-count:]) if count else ()


@dataclass(frozen=True)
class DeviceSampler:
    """Says what a device can do that samples by itself. It has no frequency penalty, and no bias."""

    vocab_size: int
    most_top_k: int
    takes_masks: bool

    def expresses(self, sampling: Sampling) -> bool:
        """Say whether the device would draw from the same distribution. Its numbers may be fp16."""
        is_greedy = not sampling.temperature
        return (
            (is_greedy or (1 / _MODEST <= sampling.temperature <= _MODEST and sampling.top_k > 0))
            and sampling.top_k <= self.most_top_k
            and 1 / _MODEST <= sampling.repetition_penalty <= _MODEST
            and abs(sampling.presence_penalty) <= _MODEST
            and not (sampling.frequency_penalty or sampling.logit_bias)
        )


@dataclass(eq=False)
class Draw:
    """Asks a device for an answer's next token, which the session fills in."""

    sampler: "Sampler"
    random: float
    allowed: np.ndarray | None
    """Whether each token may come next. None allows all."""
    token: int = -1
    """This stays negative if the logits are not finite."""


class Sampler:
    """Draws one answer from a random stream of its own, so that other requests do not change its tokens."""

    def __init__(
        self,
        sampling: Sampling,
        index: int,
        prompt: Sequence[int] | np.ndarray = (),
        constraint: Constraint | None = None,
    ) -> None:
        """`index` is the prompt's place in its call. With the seed, it names the stream."""
        self.sampling, self._constraint = sampling, constraint
        self._seed = None if sampling.seed is None else [sampling.seed, index]
        self.answer: Counter[int] = Counter()
        self.seen = np.fromiter(set(prompt if sampling.repetition_penalty != 1 else ()), np.intp)
        self._biased = np.fromiter(sampling.logit_bias, np.intp)
        self._biases = np.fromiter(sampling.logit_bias.values(), np.float32)
        self._suppressed = np.asarray(sampling.suppress_tokens, np.intp)
        has_bans = sampling.bad_words_ids or sampling.no_repeat_ngram_size or sampling.stop_token_ids
        self._bans = _Bans(sampling, prompt) if has_bans else None
        self.has_penalties = sampling.repetition_penalty != 1 or sampling.presence_penalty != 0
        """Whether it has either of the two penalties that a device applies."""
        self._masks = bool(constraint is not None or has_bans or len(self._suppressed))
        self._adjusts = bool(
            self._masks
            or self.has_penalties
            or sampling.frequency_penalty
            or len(self._biased) + len(sampling.begin_suppress_tokens)
        )

    @cached_property
    def _random(self) -> "np.random.Generator":
        """It is made on first use, which spares greedy decoding the import of `numpy.random`."""
        return np.random.default_rng(self._seed)

    def choose(self, logits: np.ndarray) -> int:
        """Return the next token, given the logits of the whole vocabulary, which are left as they are."""
        token = int(logits.argmax())
        # argmax stops at a NaN, so one element tells whether any overflowed.
        if not math.isfinite(logits[token]):
            raise NotFiniteError(NOT_FINITE)
        if self._adjusts:
            logits = self._adjusted(logits)
            if not math.isfinite(logits[token := int(logits.argmax())]):
                raise InputError("The settings rule out every token. Suppress fewer, or loosen the grammar.")
        if self.sampling.temperature:
            token = self._draw(logits, logits[token])
        if self._adjusts:
            self._remember(token)
        return token

    def draw_for(self, device: DeviceSampler) -> Draw | None:
        """Return what the device needs for a token after the first, or None if only `choose` can give it."""
        if not device.expresses(self.sampling):
            return None
        allowed = np.isfinite(self._masked(np.zeros(device.vocab_size, np.float32))) if self._masks else None
        if allowed is not None and allowed.all():
            allowed = None
        if allowed is not None and not (device.takes_masks and allowed.any()):
            return None
        return Draw(self, self._random.random() if self.sampling.temperature else 0.0, allowed)

    def take(self, draw: Draw) -> int:
        """Return the token that a device has drawn, and take note of it as `choose` would."""
        if draw.token < 0:
            raise NotFiniteError(NOT_FINITE)
        if self._adjusts:
            self._remember(draw.token)
        return draw.token

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        sampling, logits = self.sampling, logits.astype(np.float32)
        logits[self._biased] += self._biases
        if (penalty := sampling.repetition_penalty) != 1:
            seen = logits[self.seen]
            logits[self.seen] = np.where(seen < 0, seen * penalty, seen / penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            tokens, counts = np.fromiter(self.answer, np.intp), np.fromiter(self.answer.values(), float)
            logits[tokens] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        return self._masked(logits)

    def _masked(self, logits: np.ndarray) -> np.ndarray:
        logits[self._suppressed] = -np.inf
        if not self.answer:
            logits[list(self.sampling.begin_suppress_tokens)] = -np.inf
        if self._constraint is not None:
            self._constraint.mask(logits)
        if self._bans is not None:
            allowed = logits.copy()
            allowed[self._bans.banned()] = -np.inf
            # A grammar may need a banned token, such as a second `":` or the stop token. Then it wins.
            if self._constraint is None or allowed.max() > -np.inf:
                return allowed
        return logits

    def _remember(self, token: int) -> None:
        if self.sampling.repetition_penalty != 1 and token not in self.answer:
            self.seen = np.append(self.seen, token)
        self.answer[token] += 1
        if self._bans is not None:
            self._bans.accept(token)
        if self._constraint is not None:
            self._constraint.accept(token)

    def _draw(self, logits: np.ndarray, highest: float) -> int:
        sampling, tokens = self.sampling, None
        if 0 < sampling.top_k < len(logits):
            tokens = likeliest(logits, sampling.top_k)
            logits = logits[tokens]
        weights = np.subtract(logits, highest, dtype=np.float32)
        with np.errstate(over="ignore"):
            weights /= min(max(sampling.temperature, 1 / _LARGE), _LARGE)
        np.exp(weights, out=weights)
        if sampling.top_p < 1 or sampling.min_p:
            kept = _nucleus(weights, sampling.top_p) if sampling.top_p < 1 else np.flatnonzero(weights)
            kept = kept[weights[kept] >= sampling.min_p]
            tokens, weights = kept if tokens is None else tokens[kept], weights[kept]
        drawn = _index_at(weights, self._random.random())
        return drawn if tokens is None else int(tokens[drawn])


def token_logprobs(logits: np.ndarray, token_id: int, alternatives: int) -> TokenLogprobs:
    """Return the log-probability of a token, with those of the likeliest tokens in its place.

    The logits are the model's own, before any penalty, mask or temperature.
    """
    if not math.isfinite(highest := float(logits.max())):
        raise NotFiniteError(NOT_FINITE)
    normaliser = highest + math.log(np.exp(np.subtract(logits, highest, dtype=np.float32)).sum())
    top: list[int] = []
    if alternatives:
        tokens = likeliest(logits, min(alternatives, len(logits)))
        top = tokens[np.argsort(-logits[tokens], kind="stable")[:alternatives]].tolist()
    return TokenLogprobs(
        token_id,
        float(logits[token_id]) - normaliser,
        tuple((token, float(logits[token]) - normaliser) for token in top),
    )


def likeliest(logits: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` tokens with the highest logits, and any that tie with the last, in order of id."""
    bound = -np.inf
    if count <= _BLOCK <= len(logits):
        # So many tokens at least reach this bound, and few more do. That spares partitioning them all.
        maxima = logits[: len(logits) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).max(axis=0)
        bound = np.partition(maxima, -count)[-count]
    values = logits[tokens := np.flatnonzero(logits >= bound)]
    return tokens[values >= np.partition(values, -count)[-count]]


def _nucleus(weights: np.ndarray, top_p: float) -> np.ndarray:
    """Return the fewest tokens that together hold `top_p` of the weight. The highest weight is 1."""
    total = float(weights.sum())
    # Sorting is the cost, so the few heavy tokens are tried first. Those under the last bound hold less than
    # 1 - top_p between them.
    for bound in (1e-3, (1 - top_p) * total / len(weights)):
        tokens = np.flatnonzero(weights >= min(bound, 1))
        if weights[tokens].sum(dtype=float) >= top_p * total:
            break
    tokens = tokens[np.argsort(-weights[tokens], kind="stable")]
    return tokens[: np.cumsum(weights[tokens], dtype=float).searchsorted(top_p * total) + 1]


def _index_at(weights: np.ndarray, share: float) -> int:
    """Return the index at which the running sum of the weights passes this share of their total.

    A running sum is slow, so one is taken over the sums of blocks, and another within a single block.
    """
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    ends = np.cumsum(blocks, dtype=float)
    block = int(ends.searchsorted(share * ends[-1], side="right"))
    share = min(1 - (ends[block] - share * ends[-1]) / blocks[block], 1 - 1e-12)
    within = np.cumsum(weights[block * _BLOCK : (block + 1) * _BLOCK], dtype=float)
    return block * _BLOCK + int(within.searchsorted(max(share, 0) * within[-1], side="right"))
