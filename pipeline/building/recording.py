"""Works out the provenance of a build's programs, and records it in the cache."""

import contextlib
import dataclasses
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.building.stage_reports import VALIDATE, VALIDATION, reports_of
from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.config.stages import COMPILE
from pipeline.engine.atomic import replace_file
from pipeline.engine.code import tool_version
from pipeline.engine.keys import plain
from pipeline.programs.finding import StoredProgram
from pipeline.programs.provenance import DISTRIBUTION, CheckpointIdentity, Provenance, runner_version
from pipeline.programs.verdicts import Verdict
from stages.lib.runtime.bundle import PROBE_FILE
from stages.lib.settings import MACHINE_KEYS


def record_provenance(workspace: Workspace, build: SweepBuild) -> None:
    """Give the build its provenance, if it has programs, and add its verdict to those on their record."""
    if not (digests := _program_digests(workspace, build)) or build.checkpoint is None:
        return
    store = workspace.store
    base, *adapters = map(CheckpointIdentity.of, build.checkpoint.parts)
    own = Provenance(base, _settings(build), _tools(build), None, next(iter(adapters), None))
    validations = [workspace.outcome(node) for node in build.nodes_of(VALIDATE)]
    with store.turn(f"{digests[0]}-record", "the record of a program"):
        if earlier := Provenance.of_artifact(store, digests[0]):
            own = replace(
                own,
                verdict=earlier.verdict,
                other_verdicts=earlier.other_verdicts,
                missed_budgets=earlier.missed_budgets,
            )
        if report := reports_of(workspace, build).get(VALIDATION):
            summary = report.get("summary", "") if report["ok"] else str(build.failure).partition("\n")[0]
            version = runner_version(build.request.target, build.request.run_options)
            is_fresh = any(outcome.status in ("built", "failed") for outcome in validations)
            own = own.with_verdict(Verdict.of(report, summary, version), is_fresh=is_fresh)
        build.provenance, probe = own, probe_of(workspace, build)
        for digest in digests:
            _keep(Provenance.path(store, digest), own.encode())
            if probe:
                _keep(Provenance.probe_path(store, digest), probe.read_bytes())


def probe_of(workspace: Workspace, build: SweepBuild) -> Path | None:
    """Return the short probe that the build's validation wrote, if it did."""
    for node in build.nodes_of(VALIDATE):
        if (artifact := workspace.outcome(node).artifact) and PROBE_FILE in artifact.files:
            return workspace.folder(node) / PROBE_FILE
    return None


def stored_program(workspace: Workspace, build: SweepBuild) -> StoredProgram:
    """Return the programs of a build that has compiled them, as `open_program` takes them."""
    digest = _program_digests(workspace, build)[0]
    stored = StoredProgram.in_cache(workspace.store, workspace.bundle(build), digest, build.provenance)
    companions = tuple(other.provenance for other in build.companions.values() if other.provenance)
    return replace(stored, probe=probe_of(workspace, build) or stored.probe, companions=companions)


def _keep(path: Path, data: bytes) -> None:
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
    for key in (*MACHINE_KEYS, "until", "evaluate", "prefixes"):
        del config[key]
    del config["model"]["source"], config["model"]["adapter"]
    if calibration := config["quantize"]["calibration"]:
        config["quantize"]["calibration"] = Path(calibration).name  # Packs carry this, so it names no folder.
    hardware = {options.part.name: options.hardware for options in request.programs}
    config["hw"] = {"target": request.target_name, **{part: each for part, each in hardware.items() if each}}
    settled = {"precision": request.precision, "image_sizes": request.image_sizes, **vars(request.shapes)}
    return dict(plain(config | settled))


def _tools(build: SweepBuild) -> dict[str, str | None]:
    tools = {DISTRIBUTION: tool_version(DISTRIBUTION)}
    for node in build.nodes:
        tools |= node.code_recipe["tools"]
    if call := build.request.vendor_call(build.request.programs[0]):
        tools["sdk"] = call.options.sdk_version
    return tools
