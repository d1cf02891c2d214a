"""Opens the programs that `serve` is given, and replaces one whose path has come to hold another."""

import argparse
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

from pipeline.cli.console import Console
from pipeline.cli.opening import Found, found_program
from pipeline.programs.opening import open_program
from pipeline.server.generation.model import LanguageModel
from pipeline.server.limits import Limits
from pipeline.server.models import Identity, Models, ServedModel
from stages.errors import BuildError, InputError
from stages.lib.runtime.base_program import BaseProgram
from stages.lib.runtime.program import Program
from stages.lib.runtime.state.budget import default_budget
from stages.lib.runtime.state.slots import whole_state_bytes
from stages.lib.uses import require_generation

logger = logging.getLogger("pipeline.server")
DEFAULT_SLOTS = 16
"""A slot costs no memory until it has tokens, and past this many each answer only gets slower."""


@dataclass
class _Source:
    """One --program, or the build, with what is open of it."""

    name: str | None
    path: Path | None
    state_bytes: int | None = None
    """Its share of the memory for state. None is all of it."""
    closing: ExitStack = field(default_factory=ExitStack)

    def close(self) -> None:
        self.closing.close()


class Deployment:
    """The programs of one server. `closing` closes those that are open at the time."""

    def __init__(
        self,
        given: Sequence[tuple[str | None, Path | None]],
        arguments: argparse.Namespace,
        console: Console,
        limits: Limits,
        closing: ExitStack,
    ) -> None:
        self._arguments, self._console, self._limits = arguments, console, limits
        self._sources = sources = [_Source(name, path) for name, path in given]
        for source in sources:
            closing.callback(source.close)
        found = [self._find(source, source.closing) for source in sources]
        self._has_state = any(each.stored.bundle.stateful_specs for each in found)
        if len(found) > 1:
            for source, share in zip(sources, state_shares(found), strict=True):
                source.state_bytes = share
        self.models = Models(self._open(s, own, s.closing) for s, own in zip(sources, found, strict=True))

    @contextmanager
    def replacing(self, signals: SimpleQueue[bool]) -> Iterator[None]:
        """Within the block, replace the programs that have changed whenever True is put in the queue."""

        def work() -> None:
            while signals.get():
                self.replace_changed()

        thread = Thread(target=work, name="replace")
        thread.start()
        try:
            yield
        finally:
            signals.put(False)
            thread.join()

    def replace_changed(self) -> None:
        """Read each path again. A program that cannot be replaced goes on being served."""
        with ExitStack() as retired:
            for source, old in zip(self._sources, self.models, strict=True):
                try:
                    self._replace(source, old, retired)
                except Exception as error:
                    is_foreseen = isinstance(error, BuildError | OSError)
                    logger.error("%s stays as it was. %s", old.name, error, exc_info=not is_foreseen)

    def _replace(self, source: _Source, old: ServedModel[BaseProgram], retired: ExitStack) -> None:
        if source.path is None:
            raise InputError("Only a program that --program names can be replaced.")
        with ExitStack() as opening:
            found = self._find(source, opening)
            if found.stored.digest == old.identity.digest and not old.program.fault():
                logger.info("%s has not changed.", old.name)
                return
            if found.stored.use_name != old.program.facts.use:
                raise InputError(f"{source.path} holds a program whose use is {found.stored.use_name}.")
            new = self._open(replace(source, name=old.name), found, opening)
            self.models.replace(old, new)
            retired.callback(self._close_when_unused, old, source.closing)
            source.closing = opening.pop_all()
        logger.info("%s is now %s.", new.name, new.fingerprint)
        for note in new.program.notes:
            logger.warning("%s: %s", new.name, note)
        old.retire()

    def _close_when_unused(self, model: ServedModel[BaseProgram], closing: ExitStack) -> None:
        self.models.wait_until_unused(model)
        closing.close()
        logger.info("Closed %s, which was %s.", model.fingerprint, model.name)

    def _find(self, source: _Source, closing: ExitStack) -> Found:
        arguments = argparse.Namespace(**vars(self._arguments) | {"program": source.path})
        return closing.enter_context(found_program(arguments, self._console))

    def _open(self, source: _Source, found: Found, closing: ExitStack) -> ServedModel[BaseProgram]:
        if found.stored.bundle.main_spec.part.graph.is_tower:  # No API takes an image alone.
            require_generation(found.stored.use_name, "Serving")
        options = found.options_with(DEFAULT_SLOTS)
        options = replace(options, state_memory=source.state_bytes or options.state_memory)
        if self._has_state and not found.stored.bundle.stateful_specs:  # These are meant for the others.
            options = replace(options, ctx_len=None, slots=None)
        allow_failed, identity = self._arguments.allow_failed, _identity(found, source.name)
        program = open_program(found.stored, options, self._console.progress, allow_failed=allow_failed)
        closing.enter_context(program)
        if not isinstance(program, Program):
            return ServedModel(program, identity, self._limits)
        model = LanguageModel(program, identity, self._limits, self._arguments.checkpoint_settings)
        model.preload()
        return model


def state_shares(programs: Sequence[Found]) -> list[int]:
    """Divide the one budget for state, so that each program can hold as many of its longest requests."""
    weights = sum(each.stored.bundle.weight_bytes for each in programs)
    budget = programs[0].options.state_bytes or default_budget(weights)
    needs = [*map(_longest_request_bytes, programs)]
    return [need and max(budget * need // sum(needs), 1) for need in needs]


def _longest_request_bytes(found: Found) -> int:
    specs = found.stored.bundle.stateful_specs
    return whole_state_bytes(specs[0].resized(found.options.ctx_len, None)) if specs else 0


def _identity(found: Found, name: str | None) -> Identity:
    """A checkpoint with an adapter merged into it is another model, so it goes by the adapter's name."""
    provenance = found.stored.provenance
    adapter = provenance.adapter.for_shipping().id if provenance and provenance.adapter else None
    return Identity(name or adapter or found.name, found.stored.digest, found.name, adapter)
