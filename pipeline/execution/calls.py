"""The call of a stage's function, in a form that another process can make."""

import errno
import gc
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.graph.declaration import function
from pipeline.graph.nodes import Node
from stages.errors import BuildError, StageError
from stages.progress import Progress

Digests = Mapping[str, str]
TRACEBACK = "traceback.log"


@dataclass(frozen=True)
class Call:
    label: str
    run: str
    out: Path
    options: Any
    inputs: Mapping[str, Any]

    def __call__(self, progress: Progress) -> Digests:
        """The digests that the stage worked out as it wrote. Whatever goes wrong is a `BuildError`."""
        try:
            return import_stage(self.run)(self.out, self.options, progress, **self.inputs) or {}
        except BuildError:
            raise
        except MemoryError as error:
            raise StageError(f"{self.label} ran out of memory. `plan` shows what it needs.") from error
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise cannot_write(self.label, self.out.parent, error) from error
            (self.out / TRACEBACK).write_text(traceback.format_exc(), errors="backslashreplace")
            raise StageError(f"{self.label} failed with {type(error).__name__}: {error}") from error


Caller = Callable[[Call, Progress], Digests]


def call_for(node: Node, root: Path, out: Path) -> Call:
    inputs: dict[str, Any] = {} if node.stage.checkpoint == "none" else {"checkpoint": node.checkpoint}
    for name, given in node.inputs.items():
        if isinstance(given, Node):
            inputs[name] = root / given.place
        else:
            inputs[name] = {part: root / each.place for part, each in given.items()}
    return Call(node.label, node.stage.run, out, node.task.options, inputs)


def import_stage(reference: str) -> Any:
    """With the collector paused: torch and transformers make a million objects, none of them garbage."""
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
