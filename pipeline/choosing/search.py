"""The search says which candidate to build next. It builds nothing itself, so it is tested without a model.

It spares builds by three assumptions. They hold among the plain precisions, and among the calibrated sizes,
but say nothing of how one kind compares with the other:

1. More bits lose no more. No calibrated size loses less than 16 or 32 bits do.
2. More bits decode no faster. A larger calibrated size also takes no less time to its first token.
3. An option of the target, such as a narrower cache, never lowers the loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.config.limits import Figure, Limit
from pipeline.figures import Loss, Speed
from stages.lib.quantize.precision import Precision

SLACK = 0.98
"""Calibrated weights fill about this share of the size that they are given, or more."""
MISSES: dict[Figure, str] = {
    "size": "too large",
    "kl": "loses too much",
    "ttft_s": "too slow to start",
    "tokens_per_s": "decodes too slowly",
}


@dataclass(eq=False)
class Candidate:
    """One way to build the model. Its figures are calculated or unknown until it has been tried."""

    precision: Precision
    size: int
    max_size: str | None = None
    """Its `quantize.max_size`, if it is calibrated."""
    options: tuple[str, ...] = ()
    """The keys under `hw` that it turns on."""
    overrides: tuple[str, ...] = ()
    speed: Speed | None = None
    loss: Loss | None = None
    error: str | None = None
    is_tried: bool = False

    def __post_init__(self) -> None:
        width = self.size if self.max_size else self.precision.bytes_per_weight
        self.rank = width, -self.precision.kl_budget
        """This orders the candidates of one kind, from the fewest bits to the most."""

    @property
    def name(self) -> str:
        return " + ".join([f"calibrated {self.max_size}" if self.max_size else self.precision, *self.options])

    @property
    def is_calibrated(self) -> bool:
        return self.max_size is not None

    def figure(self, name: Figure) -> float | None:
        holder = {"size": self, "kl": self.loss}.get(name, self.speed)
        return getattr(holder, name) if holder else None

    def loses_no_more_than(self, other: "Candidate") -> bool:
        if not set(self.options) <= set(other.options):
            return False
        if self.is_calibrated == other.is_calibrated:
            return self.rank >= other.rank
        return other.is_calibrated and self.precision.keeps_floats

    def is_no_slower_than(self, other: "Candidate", figure: Figure) -> bool:
        is_alike = self.is_calibrated == other.is_calibrated and self.options == other.options
        # Unpacking 4 bits can cost a prompt more than reading 8 does.
        return is_alike and self.rank < other.rank and (self.is_calibrated or figure == "tokens_per_s")


@dataclass(frozen=True)
class Search:
    limits: Sequence[Limit]
    candidates: Sequence[Candidate]
    is_exhaustive: bool = False

    @property
    def wants_smallest(self) -> bool:
        """Whether the best is the smallest within the limits. Otherwise it is the one that loses least."""
        return [limit.figure for limit in self.limits] == ["kl"]

    @property
    def tried(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.is_tried]

    @property
    def ranking(self) -> list[Candidate]:
        """The candidates that were tried and are within the limits, the best first."""
        within = (each for each in self.tried if not each.error and not self.missed(each))
        return sorted(within, key=lambda x: (x.size, _kl(x)) if self.wants_smallest else (_kl(x), x.size))

    @property
    def best(self) -> Candidate | None:
        return next(iter(self.ranking), None)

    @property
    def pending(self) -> list[Candidate]:
        """The candidates that are untried, and could still be the best."""
        untried = (each for each in self.candidates if not each.is_tried and not each.error)
        return [each for each in untried if self.is_exhaustive or not self.ruled_out(each)]

    def missed(self, candidate: Candidate) -> list[Limit]:
        """Return the limits that a candidate is known to miss."""
        known = ((limit, candidate.figure(limit.figure)) for limit in self.limits)
        return [limit for limit, value in known if value is not None and limit.excess(value) > 1]

    def next(self) -> Candidate | None:
        """Return the candidate to try now. Plain ones are cheap to build, so they come first."""
        if not (pending := self.pending):
            return None
        first = min(pending, key=lambda each: (each.is_calibrated, len(each.options)))
        alike = [x for x in pending if (x.is_calibrated, x.options) == (first.is_calibrated, first.options)]
        alike.sort(key=lambda each: each.rank)
        has_to_time = any(first.figure(x.figure) is None and x.figure != "kl" for x in self.limits)
        if not (self.wants_smallest or has_to_time):
            return alike[-1]
        # Either outcome rules out half of the sizes. A wide precision may be too large for this machine.
        return alike[len(alike) // 2] if first.is_calibrated else alike[0]

    def ruled_out(self, candidate: Candidate) -> str | None:
        """Say why an untried candidate cannot be the best, if it cannot."""
        if missed := self.missed(candidate):
            return MISSES[missed[0].figure]
        best = self.best
        least_size = candidate.size * (SLACK if candidate.is_calibrated else 1)
        if best and self.wants_smallest and least_size >= best.size:
            return f"no smaller than {best.name}"
        for other in (each for each in reversed(self.tried) if each.loss and not each.error):
            missed_figures = {limit.figure for limit in self.missed(other)}
            loses_as_much = best and not self.wants_smallest and _kl(other) >= _kl(best)
            if other.loses_no_more_than(candidate) and ("kl" in missed_figures or loses_as_much):
                return f"would lose more than {other.name}"
            if any(other.is_no_slower_than(candidate, each) for each in missed_figures - {"size", "kl"}):
                return f"would be slower than {other.name}"
        return None

    def nearest(self, limit: Limit) -> Candidate | None:
        """Return the candidate that comes nearest to one limit, and among those to all the others."""

        def excess(candidate: Candidate, limits: Sequence[Limit]) -> float:
            return sum(each.excess(candidate.figure(each.figure) or each.bound) for each in limits)

        known = (x for x in self.candidates if x.figure(limit.figure) is not None)
        return min(
            known,
            key=lambda x: (excess(x, [limit]), bool(x.error), not x.is_tried, excess(x, self.limits)),
            default=None,
        )


def _kl(candidate: Candidate) -> float:
    assert candidate.loss is not None
    return candidate.loss.kl
