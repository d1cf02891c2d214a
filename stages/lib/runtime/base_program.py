"""Every use runs its programs through a subclass of `BaseProgram`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Self

from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.facts import ModelFacts
from stages.lib.runtime.bundle import Bundle, PartFiles
from stages.lib.runtime.program_files import ProgramFiles
from stages.lib.runtime.session import Session
from stages.progress import Progress


class BaseProgram:
    """A loaded model, which owns the sessions of its parts. Use it in a `with` block, or call `close`."""

    def __init__(
        self, bundle: Bundle, open_session: Callable[[PartFiles], Session], progress: Progress | None = None
    ) -> None:
        self.bundle, self._open_session, self._progress = bundle, open_session, progress or Progress()
        self._files = ProgramFiles.of(bundle)
        self.facts = ModelFacts.read(bundle.model)
        self.notes = (*self.facts.notes, *bundle.notes)
        self.runner = ""
        """What runs the program, as a phrase for the user. The first part that is opened sets it."""
        self.closing = ExitStack()
        """This is closed after the sessions. It can hold the locks that keep gc away."""
        self._sessions = ExitStack()

    def open_part(self, spec: ProgramSpec, companion: str = "", *, head: bool = False) -> Session:
        """Load a program of the bundle or of a companion, or its draft head. It closes with this object."""
        bundle = self.bundle.companions[companion] if companion else self.bundle
        with self._progress.task(f"Loading the {companion or spec.part.name} program"), self._files.opening():
            session = self._open_session(replace(bundle.programs[spec.part.name], is_draft_head=head))
        self._sessions.callback(session.close)
        self.runner = self.runner or session.runner
        return session

    def fault(self) -> str | None:
        """Say why the program must be loaded again, if its files have changed under it."""
        return self._files.fault()

    def close(self) -> None:
        """Free the program's memory and devices."""
        with self.closing:
            self._sessions.close()
            self._files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
