"""What a stage tells the engine about each run that it wants."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MIB = 2**20
TORCH_MEMORY = 700 * MIB
"""The memory of a process that has imported torch and transformers."""


@dataclass(frozen=True)
class Task:
    """One run of a stage."""

    options: Any
    """A frozen dataclass. A field with `compare=False` is outside the key."""
    part: str | None = None
    disk: int = MIB
    memory: int = TORCH_MEMORY
    resource: str | None = None
    """What a Ray node must declare to be given the task."""
    exclusive: bool = False
    """Whether it needs that resource to itself, as with a card."""
    check: Callable[[], None] | None = None
    """Raises if the task cannot succeed. Called before any long work, unless the artifact exists."""
