"""Provenance says where a program came from, and what validation made of it.

It lies beside the program and not in it, since the same bytes can come from several commits or versions of
the tools. The latest build that gave those bytes is the one on record, but verdicts add up.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pipeline.engine.cache.store import Store
from pipeline.programs.verdicts import MissedBudget, Verdict, failure_sentence
from pipeline.version import VERSION
from stages.lib.runtime.bundle import PROBE_FILE
from stages.records import Record, RecordError

if TYPE_CHECKING:
    from stages.lib.models.checkpoints.folder import Checkpoint
    from stages.lib.runtime.options import RunOptions
    from stages.lib.targets.protocol import Target


@dataclass(frozen=True)
class CheckpointIdentity:
    id: str
    """The Hub id, folder or miniature, as the user named it."""
    commit: str | None
    """It is None unless the checkpoint came from the Hub."""
    digests: dict[str, str]
    """The SHA-256 of each file."""

    @classmethod
    def of(cls, part: "Checkpoint") -> Self:
        return cls(part.location.source, part.revision, part.files | part.weights)

    def for_shipping(self) -> Self:
        return self if self.commit else replace(self, id=Path(self.id).name or self.id)


@dataclass(frozen=True)
class Provenance(Record):
    FILE = "provenance.json"
    FORMAT = 3

    checkpoint: CheckpointIdentity
    """Its `id`, its `commit` on the Hub, and the `digests` of its files."""
    settings: dict[str, Any]
    """The config with its defaults settled, without the keys that only say where work runs."""
    tools: dict[str, str | None]
    """The versions of this package, its libraries and any SDK."""
    verdict: Verdict | None
    """The latest verdict: `ok`, a `summary`, the `report` and the `runner`. It is None if the program has not
    been validated."""
    adapter: CheckpointIdentity | None = None
    """The adapter that was merged into the checkpoint, if any."""
    other_verdicts: tuple[Verdict, ...] = ()
    """The earlier verdicts that still stand, such as those on other runners."""
    missed_budgets: tuple[MissedBudget, ...] = ()
    """Each `max_kl` that a build of it missed, with a `summary` and the `runner`."""
    adapters: dict[str, CheckpointIdentity] = field(default_factory=dict)
    """The adapters that a request may choose, by their names."""

    @classmethod
    def upgrade(cls, fields: dict[str, Any], format: int) -> dict[str, Any]:
        """Format 2 kept one verdict, with no runner, in which a missed budget was a failure."""
        if (verdict := fields["verdict"]) is None:
            return fields
        runner = {"name": verdict["report"].get("runner", "an unknown runner")}
        fields = fields | {"verdict": verdict | {"runner": runner}}
        if verdict["ok"] or not verdict["summary"].startswith("The program is right, but"):
            return fields
        missed = {"max_kl": verdict["report"].get("max_kl"), "summary": verdict["summary"], "runner": runner}
        return fields | {"verdict": fields["verdict"] | {"ok": True}, "missed_budgets": [missed]}

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        return (self.verdict, *self.other_verdicts) if self.verdict else ()

    @property
    def objections(self) -> list[str]:
        """A sentence or two on each failure and each missed budget."""
        failures = [verdict for verdict in self.verdicts if not verdict.ok]
        said = {failure.summary for failure in failures}
        missed = (each.summary for each in self.missed_budgets if each.summary not in said)
        return [*map(failure_sentence, failures), *(f"A build of it missed a budget. {x}" for x in missed)]

    def with_verdict(self, verdict: Verdict, *, is_fresh: bool) -> Self:
        """Return it with one more verdict, which `is_fresh` unless it came from a cache."""
        standing = tuple(each for each in self.verdicts if not verdict.answers(each, is_fresh=is_fresh))
        missed = {(each.max_kl, each.runner.name): each for each in self.missed_budgets}
        if verdict.misses_budget:
            budget = verdict.report.get("max_kl")
            missed[budget, verdict.runner.name] = MissedBudget(budget, verdict.summary, verdict.runner)
        return replace(self, verdict=verdict, other_verdicts=standing, missed_budgets=tuple(missed.values()))

    @staticmethod
    def path(store: Store, digest: str) -> Path:
        return store.provenance / f"{digest}.json"

    @staticmethod
    def probe_path(store: Store, digest: str) -> Path:
        """Return where a program's short probe is kept, once it has passed validation."""
        return store.provenance / f"{digest}.{PROBE_FILE}"

    @classmethod
    def of_artifact(cls, store: Store, digest: str) -> Self | None:
        try:
            return cls.parse(cls.path(store, digest).read_bytes())
        except (OSError, RecordError):
            return None

    def for_shipping(self) -> Self:
        """Return it with a folder's name in place of its path, which says nothing on another machine."""
        adapter = self.adapter.for_shipping() if self.adapter else None
        adapters = {name: each.for_shipping() for name, each in self.adapters.items()}
        return replace(self, checkpoint=self.checkpoint.for_shipping(), adapter=adapter, adapters=adapters)


def runner_version(target: "Target[Any, Any]", options: "RunOptions") -> str:
    """Return the versions of what would run a program here, beyond those that its session names."""
    return f"{VERSION} {target.runner_version(options)}".strip()
