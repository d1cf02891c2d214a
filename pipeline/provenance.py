"""Provenance says where a program came from, and what validation made of it.

It lies beside the program and not in it, since the same bytes can come from several commits or versions of
the tools. The latest build that gave those bytes is the one on record.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pipeline.engine.cache.store import Store
from pipeline.engine.keys import FORMAT
from stages.records import Record, RecordError

if TYPE_CHECKING:
    from stages.lib.models.checkpoints.folder import Checkpoint

DISTRIBUTION = "qpc-pipeline"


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
class Verdict:
    ok: bool
    summary: str
    report: dict[str, Any]


@dataclass(frozen=True)
class Provenance(Record):
    FILE = "provenance.json"
    FORMAT = FORMAT

    checkpoint: CheckpointIdentity
    settings: dict[str, Any]
    tools: dict[str, str | None]
    verdict: Verdict | None
    """It is None if the program has not been validated."""
    adapter: CheckpointIdentity | None = None
    """The adapter that was merged into the checkpoint, if any."""

    @staticmethod
    def path(store: Store, digest: str) -> Path:
        return store.provenance / f"{digest}.json"

    @classmethod
    def of_artifact(cls, store: Store, digest: str) -> Self | None:
        try:
            return cls.parse(cls.path(store, digest).read_bytes())
        except (OSError, RecordError):
            return None

    def for_shipping(self) -> Self:
        """Return it with a folder's name in place of its path, which says nothing on another machine."""
        adapter = self.adapter.for_shipping() if self.adapter else None
        return replace(self, checkpoint=self.checkpoint.for_shipping(), adapter=adapter)
