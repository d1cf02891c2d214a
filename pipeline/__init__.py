"""A build system for language models: from a Hugging Face checkpoint to a validated program."""

from pipeline.api import build, load_program
from pipeline.results import Build, Result, Step
from stages.errors import BuildError, InputError, StageError, UnsupportedError, ValidationError
from stages.lib.runtime.text.conversation import Conversation
from stages.progress import Progress

__all__ = [
    "Build",
    "BuildError",
    "Conversation",
    "InputError",
    "Progress",
    "Result",
    "StageError",
    "Step",
    "UnsupportedError",
    "ValidationError",
    "build",
    "load_program",
]
