"""A stage tells the engine about each run that it wants by returning tasks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stages.lib.models.checkpoints.folder import Memo
    from stages.progress import Progress

    LookUp = Callable[[Memo, Progress], Mapping[str, str]]

MIB = 2**20
TORCH_MEMORY = 700 * MIB
"""The memory of a process that has imported torch and transformers."""


@dataclass(frozen=True)
class Code:
    """Names the code that counts in a key."""

    modules: tuple[str, ...] = ()
    """Dotted names, where `package.*` is all of a package. Whatever these modules import counts too."""
    tools: tuple[str, ...] = ()
    """The distributions whose versions count."""
    dispatchers: tuple[str, ...] = ()
    """Modules that serve several stages. What they import inside a function does not count."""

    def __or__(self, other: "Code") -> "Code":
        return Code(
            self.modules + other.modules, self.tools + other.tools, self.dispatchers + other.dispatchers
        )


@dataclass(frozen=True)
class Task:
    """One run of a stage."""

    options: Any
    """A frozen dataclass. A field with `compare=False` is outside the key."""
    part: str | None = None
    """The name of the part that it is for."""
    disk: int = MIB
    """About how many bytes the run writes."""
    memory: int = TORCH_MEMORY
    """About how many bytes of memory it takes."""
    resource: str | None = None
    """What a Ray node must declare to be given the task."""
    exclusive: bool = False
    """Whether it needs that resource to itself, as with a card."""
    check: Callable[[], None] | None = None
    """Raises if the task cannot succeed. It is called before any long work, unless the artifact exists."""
    files: Mapping[str, Path] | None = None
    """The user's own files and folders, by name. They count by content, and `run` gets them as `files`."""
    revisions: "LookUp | None" = None
    """Finds the revision of each thing that the run fetches for itself. They count in the key, and `run`
    gets them as `revisions`. A sweep calls equal ones once."""
    reads: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For an input's name, the only files of it that count in the key, in place of the stage's `files`."""
    unread: tuple[str, ...] = ()
    """The stage's inputs that this run neither gets nor is keyed by."""
    otherwise: tuple[str, ...] = ()
    """The parts to take, in order, from an input that has none named like the task's own."""
    code: Code = Code()
    """What this run uses beyond the stage's `imports` and `tools`."""
