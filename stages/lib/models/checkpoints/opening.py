"""Open a checkpoint, wherever it lies. Nothing heavy is imported unless a miniature must be written."""

import hashlib
import json
import re
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from stages.errors import InputError, StageError
from stages.lib.models.checkpoints.folder import Checkpoint, Memo, open_folder
from stages.lib.models.checkpoints.hub import REPOSITORY_ID, open_hub
from stages.progress import Progress
from stages.records import Record

__all__ = ["MINIATURE_GENERATOR", "Checkpoint", "Memo", "open_checkpoint", "open_miniature"]

MINIATURE_GENERATOR = ("stages.lib.models.miniatures", "stages.lib.models.families.*")
"""The modules that write a miniature. Whatever they import counts as the generator too."""
_GENERATOR_TOOLS = ("transformers", "tokenizers", "numpy")


@dataclass(frozen=True)
class _WrittenFiles(Record):
    """The size of each file of a miniature, by which a missing or truncated one is noticed."""

    FILE = "sizes.json"

    sizes: dict[str, int]


def open_checkpoint(source: str, revision: str | None, memo: Memo, progress: Progress) -> Checkpoint:
    """Open the folder or Hub id that `source` names. A revision applies only to the Hub."""
    try:
        path = Path(source).expanduser()
        is_folder, is_file = path.is_dir(), path.is_file()
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot open the checkpoint {source}: {error}.") from error
    if is_folder:
        return open_folder(path.absolute(), source, memo, progress)
    if is_file:
        raise InputError(f"{source} is a file. Give the folder that holds config.json and the weights.")
    if not REPOSITORY_ID.fullmatch(source):
        raise InputError(f"The folder {source} does not exist. Give a folder, or a Hub id like Owner/Name.")
    return open_hub(source, revision, memo, progress)


def open_miniature(
    model_type: str,
    seed: int,
    real_preset: str | None,
    scratch: Path,
    memo: Memo,
    progress: Progress,
    *,
    generator: str,
) -> Checkpoint:
    """Open the seeded miniature of a model type, which is written under `scratch` on first use.

    `generator` is a digest of the source of `MINIATURE_GENERATOR`. Another digest gives another folder.
    """
    if not re.fullmatch(r"[\w-]{1,64}", model_type):
        raise InputError(f"model.miniature={model_type!r} is not a model type. See docs/models.md.")
    folder = scratch / f"{model_type}-{_generator_hash(model_type, seed, real_preset, generator)}"
    if not _is_whole(folder):
        try:
            _write_once(folder, model_type, seed, real_preset, progress)
        except OSError as error:
            raise StageError(f"Cannot write the miniature to {folder}: {error.strerror}.") from error
    return open_folder(folder, f"{model_type} miniature", memo, progress)


def _generator_hash(*arguments: object) -> str:
    text = json.dumps([arguments, [version(tool) for tool in _GENERATOR_TOOLS]])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted(folder.iterdir())}


def _is_whole(folder: Path) -> bool:
    try:
        return _WrittenFiles.read(folder).sizes.items() <= _sizes(folder).items()
    except (OSError, InputError):
        return False


def _write_once(
    folder: Path, model_type: str, seed: int, real_preset: str | None, progress: Progress
) -> None:
    from filelock import FileLock

    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = folder.with_name(f".{folder.name}.tmp")
    with progress.task(f"Writing the {model_type} miniature"), FileLock(draft.with_suffix(".lock")):
        if _is_whole(folder):
            return
        from stages.lib.models.miniatures import write_miniature

        for leftover in (draft, folder):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            write_miniature(model_type, draft, seed, real_preset)
            _WrittenFiles(_sizes(draft)).write(draft)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
