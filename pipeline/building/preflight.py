"""These checks find out before the long work whether the machine has what a build will need."""

import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from pipeline.building.checkpoints import CheckpointInput
from pipeline.building.workspace import SweepBuild, Workspace
from pipeline.engine.cache.index import nearest_existing
from pipeline.engine.execution.survey import Forecast
from pipeline.engine.nodes import Node
from stages.errors import InputError, StageError
from stages.lib.cgroups import usable_memory
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.sizes import format_sizes


def require_weights(checkpoint: Checkpoint, build: SweepBuild) -> None:
    base = checkpoint.parts[0]
    if not base.weights and any(stage.checkpoint == "weights" for stage in build.stages.values()):
        raise InputError(
            f"{base.label} has a config but no weights (model.safetensors, pytorch_model.bin, or "
            "shards of either). Add them; without them only `plan` and until=transform work."
        )


def check_tasks(forecasts: Iterable[Forecast]) -> None:
    """Raise if a task that must run is sure to fail."""
    for forecast in forecasts:
        if forecast.must_run and forecast.node.task.check:
            forecast.node.task.check()


def reads_weights(node: Node) -> Checkpoint | None:
    """Return the checkpoint whose weights the node reads whole, if it does."""
    given = node.outside.get("checkpoint")
    return given.value if isinstance(given, CheckpointInput) and not given.counts_all else None


def disk_bytes(forecast: Forecast) -> int:
    """Return about how much the node would add to the cache."""
    finding = forecast.finding
    if forecast.is_spared or finding.state == "hit":
        return 0
    if finding.state == "remote" and finding.manifest and forecast.action:
        return finding.manifest.size - sum(linked.size for linked in forecast.action.extended)
    return forecast.node.task.disk


def check_room(workspace: Workspace, forecasts: Iterable[Forecast]) -> None:
    """Raise if a disk is too small. Memory is harder to foretell, so a shortfall of it is a warning."""
    distinct = {forecast.action or forecast.node: forecast for forecast in forecasts}.values()
    needs = [(workspace.store.root, sum(map(disk_bytes, distinct)))]
    if workspace.machine.executor == "local":
        built = [forecast.node for forecast in distinct if forecast.must_run]
        parts = (part for read in map(reads_weights, built) if read for part in read.parts)
        needs += {part.root: part.download_bytes() for part in parts}.items()
        largest = max(built, key=lambda node: node.task.memory, default=None)
        if largest and (warning := memory_shortfall(largest.label, largest.task.memory)):
            workspace.progress.note(f"Warning: {warning}")
    if shortfall := disk_shortfall(needs):
        raise StageError(shortfall)


def disk_shortfall(needs: Sequence[tuple[Path, int]]) -> str | None:
    """`needs` are the bytes to be written under each folder. Folders on one disk share its room."""
    totals = Counter[int]()
    for folder, size in needs:
        existing = nearest_existing(folder)
        totals[device := existing.stat().st_dev] += size
        if size and totals[device] > (free := shutil.disk_usage(existing).free):
            wanted, left = format_sizes(totals[device], free)
            return (
                f"The build needs about {wanted} on the disk of {folder}, which has "
                f"{left} free. Make room, as `cache gc --max-size SIZE` does, or use another "
                "disk: cache.dir for artifacts, HF_HOME for downloads."
            )
    return None


def memory_shortfall(label: str, needed: int) -> str | None:
    if needed <= (free := available_memory()):
        return None
    wanted, left = format_sizes(needed, free)
    return (
        f"{label} needs about {wanted} of memory, and {left} is available. "
        "A smaller ctx_len or batch needs less."
    )


def available_memory() -> int:
    """Return what the machine has free, or a container's limit if that is less."""
    import psutil

    free: int = psutil.virtual_memory().available
    return min(free, usable_memory())
