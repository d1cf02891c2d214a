"""A call of a stage's function has a form that another process can make."""

import errno
import gc
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.engine.actions import Action
from pipeline.engine.declaration import function
from pipeline.engine.nodes import Node
from stages.errors import LESS_MEMORY, BuildError, StageError
from stages.progress import Progress

Digests = Mapping[str, str]
TRACEBACK = "traceback.log"


@dataclass(frozen=True)
class StageCall:
    label: str
    run: str
    out: Path
    options: Any
    inputs: Mapping[str, Any]

    def __call__(self, progress: Progress) -> Digests:
        """Return the digests that the stage worked out as it wrote. Whatever goes wrong is a `BuildError`."""
        try:
            return import_stage(self.run)(self.out, self.options, progress, **self.inputs) or {}
        except BuildError:
            raise
        except MemoryError as error:
            raise StageError(f"{self.label} ran out of memory. {LESS_MEMORY}") from error
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise cannot_write(self.label, self.out.parent, error) from error
            (self.out / TRACEBACK).write_text(traceback.format_exc(), errors="backslashreplace")
            raise StageError(f"{self.label} failed with {type(error).__name__}: {error}") from error


Caller = Callable[[StageCall, Progress], Digests]


def call_for(action: Action, root: Path, out: Path) -> StageCall:
    node = action.node
    inputs = {name: given.value for name, given in node.outside.items()}
    for name, given in node.inputs.items():
        if isinstance(given, Node):
            inputs[name] = root / action.artifacts[given].path
        else:
            inputs[name] = {part: root / action.artifacts[each].path for part, each in given.items()}
    return StageCall(node.label, node.stage.run, out, node.task.options, inputs)


def import_stage(reference: str) -> Any:
    """Import with the collector paused, since large libraries make a million objects and no garbage."""
    if reference.partition(":")[0] in sys.modules or not gc.isenabled():
        return function(reference)
    gc.disable()
    try:
        return function(reference)
    finally:
        if gc.get_freeze_count():  # the process is ours, and not that of someone who uses the API
            gc.freeze()
        gc.enable()


def cannot_write(label: str, folder: Path, error: OSError) -> StageError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "Make room, as `cache gc --max-size SIZE` does" if full else "Check its permissions"
    return StageError(
        f"Cannot write {label} to {folder}: {error.strerror or error}. {remedy}, or give another cache.dir."
    )
