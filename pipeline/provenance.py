"""Provenance says where a program came from, and what validation made of it.

It lies beside the program and not in it, since the same bytes can come from several commits or versions of
the tools. The latest build that gave those bytes is the one on record.
"""

import contextlib
import dataclasses
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pipeline.config.stages import COMPILE
from pipeline.engine.atomic import replace_file
from pipeline.engine.cache.store import Store
from pipeline.engine.code import tool_version
from pipeline.engine.keys import FORMAT, plain
from pipeline.stage_reports import VALIDATION, reports_of
from pipeline.workspace import SweepBuild, Workspace
from stages.lib.models.checkpoints.opening import Checkpoint
from stages.lib.settings import MACHINE_KEYS
from stages.records import Record, RecordError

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
    def of(cls, part: Checkpoint) -> Self:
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

    @classmethod
    def of_artifact(cls, store: Store, digest: str) -> Self | None:
        try:
            return cls.parse(_path(store, digest).read_bytes())
        except (OSError, RecordError):
            return None

    def for_shipping(self) -> Self:
        """Return it with a folder's name in place of its path, which says nothing on another machine."""
        adapter = self.adapter.for_shipping() if self.adapter else None
        return replace(self, checkpoint=self.checkpoint.for_shipping(), adapter=adapter)


def provenance_of(workspace: Workspace, build: SweepBuild) -> Provenance | None:
    """Return None if the build gave no program. If it gave no verdict, an earlier one still holds."""
    if not (digests := _program_digests(workspace, build)) or (checkpoint := build.checkpoint) is None:
        return None
    if report := reports_of(workspace, build).get(VALIDATION):
        summary = report.get("summary", "") if report["ok"] else str(build.failure).partition("\n")[0]
        verdict: Verdict | None = Verdict(bool(report["ok"]), summary, report)
    else:
        earlier = Provenance.of_artifact(workspace.store, digests[0])
        verdict = earlier.verdict if earlier else None
    base, *adapter = map(CheckpointIdentity.of, checkpoint.parts)
    return Provenance(base, _settings(build), _tools(build), verdict, *adapter)


def record_provenance(workspace: Workspace, build: SweepBuild) -> None:
    if (provenance := provenance_of(workspace, build)) is None:
        return
    data = provenance.encode()
    for digest in _program_digests(workspace, build):
        path = _path(workspace.store, digest)
        with contextlib.suppress(OSError):  # On a read-only or full disk, the next build tries again.
            if not path.exists() or path.read_bytes() != data:
                replace_file(path, data)


def _program_digests(workspace: Workspace, build: SweepBuild) -> list[str]:
    artifacts = (workspace.outcome(node).artifact for node in build.nodes_of(COMPILE))
    return [artifact.digest for artifact in artifacts if artifact]


def _path(store: Store, digest: str) -> Path:
    return store.provenance / f"{digest}.json"


def _settings(build: SweepBuild) -> dict[str, Any]:
    """Return the config with its defaults settled, and without what only says where the work is done."""
    request = build.request
    config = dataclasses.asdict(request.config)
    for key in (*MACHINE_KEYS, "until", "evaluate"):
        del config[key]
    del config["model"]["source"], config["model"]["adapter"]
    hardware = {part: request.compile_options(part).hardware for part in request.program_parts}
    config["hw"] = {"target": request.target_name, **{part: each for part, each in hardware.items() if each}}
    settled = {"precision": request.precision, "image_sizes": request.image_sizes, **vars(request.shapes)}
    return dict(plain(config | settled))


def _tools(build: SweepBuild) -> dict[str, str | None]:
    tools = {DISTRIBUTION: tool_version(DISTRIBUTION)}
    for node in build.nodes:
        tools |= node.code_recipe["tools"]
    if call := build.request.vendor_call(build.request.program_parts[0]):
        tools["sdk"] = call.options.sdk_version
    return tools
