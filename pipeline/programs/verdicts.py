"""A verdict says whether a program was right on one runner: a set of kernels, a GPU or a card.

A program keeps every verdict that no later one has answered. A missed budget says nothing of whether it is
right, and is kept apart.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from stages.errors import ValidationError

ALLOW_FAILED = "To run it all the same, give --allow-failed, or allow_failed=True in Python."


@dataclass(frozen=True)
class RunnerIdentity:
    name: str
    """What ran the program, in the words of its session."""
    version: str = ""
    """The versions of whatever else decides its results, such as our own code and a driver."""

    def is_same_kind(self, other: "RunnerIdentity") -> bool:
        """Say whether the two are the same kernels or device, perhaps in other versions."""
        return _without_versions(self.name) == _without_versions(other.name)


@dataclass(frozen=True)
class Verdict:
    ok: bool
    """Whether the program is right. One that only missed a budget is."""
    summary: str
    report: dict[str, Any]
    runner: RunnerIdentity

    @classmethod
    def of(cls, report: dict[str, Any], summary: str, runner_version: str) -> Self:
        ok = bool(report.get("ok")) or report.get("failure") == "budget"
        return cls(
            ok,
            summary,
            report,
            RunnerIdentity(str(report.get("runner", "an unknown runner")), runner_version),
        )

    @property
    def misses_budget(self) -> bool:
        return self.report.get("failure") in ("budget", "drift")

    def tried_all_of(self, other: "Verdict") -> bool:
        """Say whether this validation tried every case that the other did."""
        return {*self.report.get("covered", ())} >= {*other.report.get("covered", ())}

    def answers(self, earlier: "Verdict", *, is_fresh: bool) -> bool:
        """Say whether this verdict takes the place of an earlier one.

        A failure gives way only to a validation on the same kind of runner that tried as much. That must be
        `is_fresh` and not from a cache, unless the failure was one that a setting of `validate` can accept.
        """
        if not self.runner.is_same_kind(earlier.runner):
            return False
        if earlier.ok or self == earlier:
            return True
        is_acceptable = earlier.report.get("failure") in ("drift", "chance")
        return (is_fresh or is_acceptable) and self.tried_all_of(earlier)


@dataclass(frozen=True)
class MissedBudget:
    max_kl: float | None
    summary: str
    runner: RunnerIdentity


def refuse_if_failed(verdicts: Sequence[Verdict], runner: RunnerIdentity, remedy: str) -> None:
    """Raise if the program is known to be wrong on this runner.

    A failure on another runner counts too, until a pass shows that the fault lay with that runner.
    """
    passes = [verdict for verdict in verdicts if verdict.ok]
    for failure in (verdict for verdict in verdicts if not verdict.ok):
        if failure.runner.is_same_kind(runner) or not any(each.tried_all_of(failure) for each in passes):
            raise ValidationError(f"{failure_sentence(failure)} {remedy}", failure.report)


def failure_sentence(failure: Verdict) -> str:
    return f"This program failed validation on {failure.runner.name}. {failure.summary}"


def _without_versions(name: str) -> str:
    return re.sub(r"\d+(\.\d+)+", "", name)
