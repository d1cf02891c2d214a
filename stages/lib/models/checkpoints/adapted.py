"""A base checkpoint and a PEFT adapter, which every stage sees as one checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from stages.lib.models.checkpoints.files import VOCABULARY_FILES, is_tokenizer_file
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.progress import Progress


@dataclass(frozen=True)
class AdaptedCheckpoint(Checkpoint):
    """Has the files of both. Where both have a file of one name, it is the adapter's."""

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
