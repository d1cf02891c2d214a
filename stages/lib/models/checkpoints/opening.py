"""Open a checkpoint, wherever it lies. Nothing heavy is imported unless a miniature must be written."""

import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path, PurePosixPath

from stages.errors import InputError, StageError, UnsupportedError
from stages.lib.models.checkpoints.documents import read_document
from stages.lib.models.checkpoints.files import ADAPTER_CONFIG, VOCABULARY_FILES, is_gguf, is_tokenizer_file
from stages.lib.models.checkpoints.folder import Checkpoint, Location, Memo, open_folder
from stages.lib.models.checkpoints.hub import REPOSITORY_ID, open_hub
from stages.progress import Progress
from stages.records import Record

Pins = Mapping[str, str]
"""The commit to open for each reference to the Hub, in place of the one that it means now."""

MINIATURE_GENERATOR = ("stages.lib.models.miniatures", "stages.lib.models.families.*")
"""The modules that write a miniature. Whatever they import counts as the generator too."""
_GENERATOR_TOOLS = ("transformers", "tokenizers", "numpy")


@dataclass(frozen=True)
class AdaptedCheckpoint(Checkpoint):
    """A base and a PEFT adapter as one checkpoint. Of two files with one name, the adapter's is used."""

    base: Checkpoint
    adapter: Checkpoint

    @property
    def parts(self) -> tuple[Checkpoint, ...]:
        return self.base, self.adapter

    def download_bytes(self) -> int:
        return sum(part.download_bytes() for part in self.parts)

    def path(self, name: str, progress: Progress) -> Path:
        return self._holder(name).path(name, progress)

    def peek(self, name: str, offset: int, size: int, progress: Progress) -> bytes:
        return self._holder(name).peek(name, offset, size, progress)

    def check_unchanged(self) -> None:
        for part in self.parts:
            part.check_unchanged()

    def _holder(self, name: str) -> Checkpoint:
        return self.adapter if name in self.adapter.sizes else self.base


def adapted(base: Checkpoint, adapter: Checkpoint) -> AdaptedCheckpoint:
    """Join the two. An adapter that brings a vocabulary replaces the whole tokenizer, so none is mixed."""
    inherited = base.files
    if adapter.files.keys() & VOCABULARY_FILES:
        inherited = {name: digest for name, digest in base.files.items() if not _is_for_text(name)}
    return AdaptedCheckpoint(
        label=f"{base.label} + {adapter.label}",
        location=base.location,
        revision=base.revision,
        files=inherited | adapter.files,
        weights=base.weights | adapter.weights,
        root=base.root,
        sizes=base.sizes | adapter.sizes,
        stamps={},
        base=base,
        adapter=adapter,
    )


def _is_for_text(name: str) -> bool:
    return is_tokenizer_file(name) and not name.endswith("processor_config.json")


@dataclass(frozen=True)
class _WrittenFiles(Record):
    """The size of each file of a miniature, by which a missing or truncated one is noticed."""

    FILE = "sizes.json"

    sizes: dict[str, int]


def open_checkpoint(
    source: str,
    revision: str | None,
    memo: Memo,
    progress: Progress,
    *,
    subfolder: str | None = None,
    gguf_file: str | None = None,
    pins: Pins | None = None,
) -> Checkpoint:
    """Open the folder, file or Hub id that `source` names. An adapter is opened with its base."""
    if gguf_file:
        path = PurePosixPath(subfolder or "", gguf_file)
        subfolder, gguf_file = "/".join(path.parts[:-1]) or None, path.name
    opened = _open(Location(source, revision, subfolder, gguf_file), pins, memo, progress)
    return adapted(_base_of(opened, pins, memo, progress), opened) if opened.is_adapter else opened


def with_adapter(
    base: Checkpoint, adapter: Location, memo: Memo, progress: Progress, *, pins: Pins | None = None
) -> Checkpoint:
    """Open an adapter over a base, whichever base the adapter itself names."""
    if len(base.parts) > 1:
        raise InputError(
            f"Both {base.parts[1].location} and {adapter} are adapters, and only one can be merged. "
            "Give their base as model=, and one of them as model.adapter=."
        )
    return adapted(base, _open(adapter, pins, memo, progress, as_adapter=True))


def without_adapter(checkpoint: Checkpoint) -> Checkpoint:
    """Return the model alone, without an adapter that lies beside its weights."""
    base = checkpoint.parts[0]
    return replace(base, files={name: sha for name, sha in base.files.items() if name != ADAPTER_CONFIG})


def _open(
    location: Location, pins: Pins | None, memo: Memo, progress: Progress, *, as_adapter: bool = False
) -> Checkpoint:
    source = location.source
    try:
        path = Path(source).expanduser()
        is_folder, is_file = path.is_dir(), path.is_file()
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"Cannot open the checkpoint {source}: {error}.") from error
    if is_folder:
        root = path.absolute() / location.within("")
        return open_folder(
            root, location, memo, progress, gguf_file=location.gguf_file, as_adapter=as_adapter
        )
    if is_gguf(source) and as_adapter:
        raise UnsupportedError(f"{source} is in GGUF, and an adapter must be the folder that peft wrote.")
    if is_file and is_gguf(source):
        if location.subfolder or location.gguf_file:
            raise InputError(f"{source} is a file already. Remove model.subfolder and model.gguf_file.")
        return open_folder(path.absolute().parent, location, memo, progress, gguf_file=path.name)
    if is_file:
        raise InputError(
            f"{source} is a file. Give the folder that holds the config and the weights, or a file whose "
            "name ends in .gguf."
        )
    if is_gguf(source) and not location.gguf_file:
        raise InputError(
            f"The file {source} does not exist. For one on the Hub, give model=Owner/Name "
            "model.gguf_file=FILE."
        )
    if REPOSITORY_ID.fullmatch(source):
        return open_hub(location, (pins or {}).get(location.reference), memo, progress, as_adapter=as_adapter)
    advice = "Give a folder, or a Hub id like Owner/Name."
    if deeper := re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)/(.+)", source):
        key = "model.adapter_subfolder" if as_adapter else "model.subfolder"
        advice += f" For a subfolder of {deeper[1]} on the Hub, add {key}={deeper[2]} to that id."
    raise InputError(f"The folder {source} does not exist. {advice}")


def _base_of(adapter: Checkpoint, pins: Pins | None, memo: Memo, progress: Progress) -> Checkpoint:
    """Open the base that an adapter names. As in peft, a relative path starts from the working folder."""
    remedy = f"To name the base yourself, give model=BASE model.adapter={adapter.location.source}."
    config = read_document(adapter.path(ADAPTER_CONFIG, progress))
    source, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not (source and isinstance(source, str) and isinstance(revision, str | None)):
        raise InputError(f"{adapter.location} is a PEFT adapter that names no base model. {remedy}")
    try:
        base = _open(Location(source, revision), pins, memo, progress)
    except InputError as error:
        raise type(error)(
            f"{adapter.location} is a PEFT adapter, and its base cannot be opened. {error} {remedy}"
        ) from error
    if base.is_adapter:
        raise InputError(f"{adapter.location} names {source} as its base, which is an adapter too. {remedy}")
    return base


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
        raise InputError(f"model.miniature={model_type!r} is not a model type. See docs/reference/models.md.")
    folder = scratch / f"{model_type}-{_generator_hash(model_type, seed, real_preset, generator)}"
    if not _is_whole(folder):
        try:
            _write_once(folder, model_type, seed, real_preset, progress)
        except OSError as error:
            raise StageError(f"Cannot write the miniature to {folder}: {error.strerror}.") from error
    return open_folder(folder, Location(f"{model_type} miniature"), memo, progress)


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
