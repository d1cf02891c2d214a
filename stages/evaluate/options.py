"""Declares what the steps of the evaluate stage are told about a build."""

from dataclasses import dataclass, field
from typing import Any

from stages.evaluate.settings import Budgets
from stages.lib.runtime.options import RunOptions

SAMPLES = "the tasks' samples"
"""The name under which a digest of the samples stands in for revisions."""


@dataclass(frozen=True)
class TextOptions:
    window: int
    field: str | None = None
    max_tokens: int | None = None


@dataclass(frozen=True)
class RowsOptions:
    """Says how the texts are read for a model that gives one row for each."""

    max_length: int
    field: str | None
    max_tokens: int | None
    layerwise: bool


@dataclass(frozen=True)
class RunsOn:
    """Says what runs the program."""

    target: str
    card: str | None
    """The card and its driver. None means the host."""
    simulate: bool
    """Whether the host imitates the arithmetic of a card that it lacks."""
    run: RunOptions = field(default=RunOptions(), compare=False)
    kernels: str = ""
    """The kernels that the host runs, since they round in their own way."""


@dataclass(frozen=True)
class Suite:
    """Says which of the harness's tasks are run, and how."""

    tasks: tuple[str, ...]
    """Each is a name, or the path of a YAML file."""
    include_path: str | None = None
    limit: int | None = None
    num_fewshot: int | None = None
    apply_chat_template: bool = False
    enable_thinking: bool | None = None
    think_end_token: str | None = None
    gen_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class JudgeOptions:
    budgets: Budgets
    remedy: str = field(compare=False)
    """What would make the build more accurate. A missed budget is never stored, so it is not in the key."""


@dataclass(frozen=True)
class HarnessOptions:
    device: RunsOn
    suite: Suite
