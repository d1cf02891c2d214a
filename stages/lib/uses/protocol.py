"""Declares what every use provides. Importing it, or a use, loads nothing heavy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from stages.lib.parts import Part
from stages.lib.runtime.options import RunOptions
from stages.progress import Progress
from stages.tasks import Code

if TYPE_CHECKING:
    from stages.lib.models.checkpoints.folder import Checkpoint
    from stages.lib.probes.comparison import Comparison, ReferenceRun, ValidationRun
    from stages.lib.request import Request
    from stages.lib.runtime.base_program import BaseProgram
    from stages.lib.runtime.bundle import Bundle, PartFiles
    from stages.lib.runtime.session import Session

UseStep = Literal["load", "transform", "reference", "validate"]
OpenSession = Callable[["PartFiles"], "Session"]


class Use(ABC):
    """Says how a model is built, checked and run for one purpose.

    A use subclasses this, and imports whatever is heavy inside the method that needs it.
    """

    generates: bool = False
    """Whether it opens a `Program` that generates text, as most commands and calibration need."""
    code: Mapping[UseStep, Code] = MappingProxyType({})
    """The code that a step runs. For a step that is not listed, all that the use's module imports counts."""

    def code_of(self, step: UseStep) -> Code:
        """Return all of the use's code that counts in one step's key."""
        module = type(self).__module__
        return self.code.get(step, Code((module,))) | Code(dispatchers=(module,))

    def recognises(self, checkpoint: "Checkpoint", progress: Progress) -> bool:
        """Say whether the checkpoint is meant for this use. Built-in uses are asked, unless one is named."""
        return False

    def configure(self, checkpoint: "Checkpoint", progress: Progress) -> dict[str, Any]:
        """Return fields to add to the model's config, as JSON, for `model_class` and the wrappers to read."""
        return {}

    def describe(self, checkpoint: "Checkpoint", progress: Progress) -> dict[str, Any]:
        """Return what else the use must know of the checkpoint, as JSON. It becomes `facts.use_settings`."""
        return {}

    @abstractmethod
    def model_class(self, config: Any) -> Any:
        """Return transformers' class for the config, or raise `UnsupportedError`."""

    @abstractmethod
    def parts(self, request: "Request") -> Sequence[Part]:
        """Return the programs that are built. The first one's export is the result's `onnx_path`."""

    def companions(self, request: "Request") -> Mapping[str, Sequence[str]]:
        """Return the further models that the programs run with, such as a draft, and the overrides of each.

        Each is an ordinary build for the same hardware, which `open` finds by name in `bundle.companions`.
        """
        return {}

    def check_companion(self, name: str, model: Path, companion: Path) -> None:
        """Raise an `InputError` if a companion does not suit the model. Both are the load stage's folders."""
        return

    @abstractmethod
    def record_reference(self, run: "ReferenceRun") -> None:
        """Run transformers on the use's probes, and store the outputs for `comparison`."""

    @abstractmethod
    def comparison(self, run: "ValidationRun") -> "Comparison":
        """Return what compares a build's programs with those outputs."""

    @abstractmethod
    def open(
        self, bundle: "Bundle", open_session: OpenSession, options: RunOptions, progress: Progress
    ) -> "BaseProgram":
        """Return the object that runs the programs, which `load_program` gives to its caller."""

    @abstractmethod
    def check(self, program: Any, short_probe: Path, options: RunOptions) -> str:
        """Run a stored short probe on an open program. Return a sentence on what is wrong, or no text."""
