"""Works out the provenance of a build's programs, and records it in the cache."""

import contextlib
import dataclasses
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.building.stage_reports import ADAPTER_VALIDATE, VALIDATE, report_of
from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.config.stages import ATTACH, COMPILE
from pipeline.engine.atomic import replace_file
from pipeline.engine.keys import plain
from pipeline.engine.nodes import Node
from pipeline.programs.finding import StoredProgram
from pipeline.programs.provenance import CheckpointIdentity, Provenance, runner_version
from pipeline.programs.verdicts import Verdict
from pipeline.version import DISTRIBUTION, VERSION
from stages.lib.runtime.bundle import PROBE_FILE
from stages.lib.settings import MACHINE_KEYS


def record_provenance(workspace: Workspace, build: SweepBuild) -> None:
    """Give the build its provenance, if it has programs, and add its verdict to those on their record."""
    validations = build.nodes_of(VALIDATE)
    _record(workspace, build, build.nodes_of(COMPILE), validations, {})
    if attached := build.nodes_of(ATTACH):
        # A base that is wrong makes these programs wrong too, but one that is right proves nothing of them.
        wrong = build.provenance and build.provenance.verdict and not build.provenance.verdict.ok
        build.provenance = None
        adapters = {name: CheckpointIdentity.of(each.parts[1]) for name, each in build.adapters.items()}
        _record(
            workspace, build, attached, validations if wrong else build.nodes_of(ADAPTER_VALIDATE), adapters
        )


def _record(
    workspace: Workspace,
    build: SweepBuild,
    programs: list[Node],
    validations: list[Node],
    adapters: dict[str, CheckpointIdentity],
) -> None:
    if not (digests := _digests(workspace, programs)) or build.checkpoint is None:
        return
    store = workspace.store
    base, *merged = map(CheckpointIdentity.of, build.checkpoint.parts)
    own = Provenance(base, _settings(build), _tools(build), None, next(iter(merged), None), adapters=adapters)
    with store.turn(f"{digests[0]}-record", "the record of a program"):
        if earlier := Provenance.of_artifact(store, digests[0]):
            own = replace(
                own,
                verdict=earlier.verdict,
                other_verdicts=earlier.other_verdicts,
                missed_budgets=earlier.missed_budgets,
            )
        if report := next(filter(None, (report_of(workspace, node) for node in validations)), None):
            summary = report.get("summary", "") if report["ok"] else str(build.failure).partition("\n")[0]
            version = runner_version(build.request.target, build.request.run_options)
            is_fresh = any(workspace.outcome(node).status in ("built", "failed") for node in validations)
            own = own.with_verdict(Verdict.of(report, summary, version), is_fresh=is_fresh)
        build.provenance, probe = own, _probe(workspace, validations)
        for digest in digests:
            _keep(Provenance.path(store, digest), own.encode())
            if probe:
                _keep(Provenance.probe_path(store, digest), probe.read_bytes())


def probe_of(workspace: Workspace, build: SweepBuild) -> Path | None:
    """Return the short probe that the build's validation wrote, if it did."""
    return _probe(workspace, build.nodes_of(ADAPTER_VALIDATE) or build.nodes_of(VALIDATE))


def _probe(workspace: Workspace, validations: list[Node]) -> Path | None:
    for node in validations:
        if (artifact := workspace.outcome(node).artifact) and PROBE_FILE in artifact.files:
            return workspace.folder(node) / PROBE_FILE
    return None


def stored_program(workspace: Workspace, build: SweepBuild) -> StoredProgram:
    """Return the programs of a build that has compiled them, as `open_program` takes them."""
    digest = _digests(workspace, build.programs)[0]
    stored = StoredProgram.in_cache(workspace.store, workspace.bundle(build), digest, build.provenance)
    companions = tuple(other.provenance for other in build.companions.values() if other.provenance)
    return replace(stored, probe=probe_of(workspace, build) or stored.probe, companions=companions)


def _keep(path: Path, data: bytes) -> None:
    with contextlib.suppress(OSError):  # On a read-only or full disk, the next build tries again.
        if not path.exists() or path.read_bytes() != data:
            replace_file(path, data)


def _digests(workspace: Workspace, programs: list[Node]) -> list[str]:
    artifacts = (workspace.outcome(node).artifact for node in programs)
    return [artifact.digest for artifact in artifacts if artifact]


def _settings(build: SweepBuild) -> dict[str, Any]:
    """Return the config with its defaults settled, and without what only says where the work is done."""
    request = build.request
    config = dataclasses.asdict(request.config)
    for key in (*MACHINE_KEYS, "until", "evaluate", "prefixes", "choose"):
        del config[key]
    del config["model"]["source"], config["model"]["adapter"], config["model"]["adapters"]
    for section, key in (("quantize", "calibration"), ("model", "chat_template")):
        if file := config[section][key]:
            config[section][key] = Path(file).name  # Packs carry this, so it names no folder.
    hardware = {options.part.name: options.hardware for options in request.programs}
    config["hw"] = {"target": request.target_name, **{part: each for part, each in hardware.items() if each}}
    settled = {"precision": request.precision, "image_sizes": request.image_sizes, **vars(request.shapes)}
    return dict(plain(config | settled))


def _tools(build: SweepBuild) -> dict[str, str | None]:
    tools: dict[str, str | None] = {DISTRIBUTION: VERSION}
    for node in build.nodes:
        tools |= node.code_recipe["tools"]
    if call := build.request.vendor_call(build.request.programs[0]):
        tools["sdk"] = call.options.sdk_version
    return tools
