"""Whether the machine has what a build will need, found out before the long work."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from pipeline.cache.index import nearest_existing
from pipeline.cache.manifest import Manifest
from pipeline.graph.declaration import Stage
from pipeline.graph.nodes import Node
from pipeline.units import format_size
from pipeline.workspace import Workspace
from stages.errors import InputError, StageError
from stages.lib.models.checkpoints.opening import Checkpoint


def require_weights(checkpoint: Checkpoint, stages: Mapping[str, Stage]) -> None:
    if not checkpoint.weights and any(stage.checkpoint == "weights" for stage in stages.values()):
        raise InputError(
            f"{checkpoint.label} has a config but no weights (model.safetensors, pytorch_model.bin, or "
            "shards of either). Add them; without them only `plan` and until=transform work."
        )


def check_room(workspace: Workspace, wanted: Sequence[Node], offered: Mapping[Node, Manifest]) -> None:
    """Raise if a disk is too small. Memory is harder to foretell, so a shortfall of it is a warning."""
    if not wanted:
        return
    built = [node for node in wanted if node not in offered]
    stored = sum(offered[node].size if node in offered else node.task.disk for node in wanted)
    needs = [(workspace.store.root, stored)]
    if workspace.machine.executor == "local":
        readers = [node.checkpoint for node in built if node.stage.checkpoint == "weights"]
        needs += {checkpoint.root: checkpoint.download_bytes() for checkpoint in readers}.items()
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
            return (
                f"The build needs about {format_size(totals[device])} on the disk of {folder}, which has "
                f"{format_size(free)} free. Make room, as `cache gc --max-size SIZE` does, or use another "
                "disk: cache.dir for artifacts, HF_HOME for downloads."
            )
    return None


def memory_shortfall(label: str, needed: int) -> str | None:
    if needed <= (free := available_memory()):
        return None
    return (
        f"{label} needs about {format_size(needed)} of memory, and {format_size(free)} is available. "
        "A smaller ctx_len or batch needs less."
    )


def available_memory() -> int:
    """What the machine has free, or a container's limit if that is less."""
    import psutil

    free: int = psutil.virtual_memory().available
    try:
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return free
