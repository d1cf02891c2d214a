"""Finds which revision of their data the harness's tasks would read. A score is a hit only for that one."""

import hashlib
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from stages.evaluate.options import SAMPLES, Suite
from stages.lib.models.checkpoints.folder import Memo
from stages.lib.models.checkpoints.hub_client import COMMIT, hub_library
from stages.progress import Progress


@dataclass(frozen=True)
class DataRevisions:
    """Gives the commit of each data set on the Hub, without importing the harness for a suite that it knows.

    Where a commit cannot be told, as for data at a URL, the tasks are loaded and their samples hashed.
    """

    suite: Suite
    files: tuple[Path, ...]
    """The user's own files, which are in the key already."""
    model: Path | None
    """The load stage's folder, whose tokenizer a task may make its samples with. A plan may lack it."""

    def __call__(self, memo: Memo, progress: Progress) -> dict[str, str]:
        if (references := self._references(memo, progress)) is not None:
            commits = {reference: _commit(reference, memo, progress) for reference in references}
            if all(commits.values()):
                return commits
        if self.model is None:
            return {SAMPLES: "unknown"}
        from stages.evaluate.harness import digest_of_samples

        return {SAMPLES: digest_of_samples(self.suite, self.model, progress)}

    def _references(self, memo: Memo, progress: Progress) -> Any:
        """Return `hub_references`. It is remembered, since the harness takes seconds to index its tasks."""
        files = {str(path): path.is_file() and memo.file_digest(path, progress) for path in self.files}
        known_by = repr([version("lm-eval"), self.suite.tasks, self.suite.include_path, files])
        key = f"task-data:1:{hashlib.sha256(known_by.encode()).hexdigest()}"
        if (found := memo.get(key)) is None:
            with progress.task("Finding the tasks' data"):
                from stages.evaluate.harness import hub_references

                memo.set(key, found := {"references": hub_references(self.suite, self.files)})
        return found["references"]


def _commit(reference: str, memo: Memo, progress: Progress) -> str:
    """Return the commit of `Owner/Name@revision`, the last one seen if the Hub does not tell, or else ""."""
    name, _, revision = reference.partition("@")
    if Path(name).is_dir():  # `datasets` prefers a folder of that name.
        return ""
    if COMMIT.fullmatch(revision):
        return revision
    hub = hub_library()
    key = f"data-set:1:{hub.constants.ENDPOINT}:{reference}"
    try:
        info = hub.HfApi().dataset_info(name, revision=revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    except Exception:  # The client raises whatever the network, a proxy or its own offline mode does.
        commit: str = memo.get(key) or ""
        if commit:
            progress.note(
                f"The Hub does not tell of {name}, so its last known commit is used: {commit[:12]}."
            )
        return commit
    memo.set(key, commit := info.sha or "")
    return commit
