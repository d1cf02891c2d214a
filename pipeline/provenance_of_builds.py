"""Works out the provenance of a build's programs, and records it in the cache."""

import contextlib
import dataclasses
from typing import Any

from pipeline.config.stages import COMPILE
from pipeline.engine.atomic import replace_file
from pipeline.engine.code import tool_version
from pipeline.engine.keys import plain
from pipeline.provenance import DISTRIBUTION, CheckpointIdentity, Provenance, Verdict
from pipeline.stage_reports import VALIDATION, reports_of
from pipeline.workspace import SweepBuild, Workspace
from stages.lib.settings import MACHINE_KEYS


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
        path = Provenance.path(workspace.store, digest)
        with contextlib.suppress(OSError):  # On a read-only or full disk, the next build tries again.
            if not path.exists() or path.read_bytes() != data:
                replace_file(path, data)


def _program_digests(workspace: Workspace, build: SweepBuild) -> list[str]:
    artifacts = (workspace.outcome(node).artifact for node in build.nodes_of(COMPILE))
    return [artifact.digest for artifact in artifacts if artifact]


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
