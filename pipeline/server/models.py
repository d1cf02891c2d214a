"""Keeps the programs that are served, finds the one that a request names, and replaces one that is in use."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Condition
from typing import Generic, TypeVar

from pipeline.server.admission import Queue
from pipeline.server.errors import ApiError
from pipeline.server.limits import Limits
from stages.errors import InputError
from stages.lib.runtime.base_program import BaseProgram

P = TypeVar("P", bound=BaseProgram, covariant=True)


@dataclass(frozen=True)
class Identity:
    """Says what clients call a program, and which one it is."""

    name: str
    digest: str = ""
    checkpoint: str | None = None
    merged_adapter: str | None = None


class ServedModel(Generic[P]):
    """An open program of any use, with its own queue."""

    def __init__(self, program: P, identity: Identity, limits: Limits, slots: int = 1) -> None:
        self.program, self.identity, self.limits = program, identity, limits
        self.name, self.use, self.created = identity.name, program.facts.use, int(time.time())
        self.queue = Queue(slots + limits.max_queue)
        spec = program.bundle.main_spec
        self.target, self.precision = spec.target, str(spec.precision)
        self.fingerprint = f"{self.target}-{self.precision}-{identity.digest}"

    @property
    def names(self) -> tuple[str, ...]:
        """Every name by which a request may ask for it."""
        return (self.name,)

    @property
    def max_length(self) -> int | None:
        """The most tokens that a request may have, if that is known."""
        return getattr(self.program, "max_length", None)

    def gauges(self) -> dict[str, int]:
        """Return its load, by the names of the metrics."""
        return {"answers_admitted": self.queue.answers}

    def retire(self) -> None:
        """Free what only later requests could use, since there will be none."""


class Models:
    """Any thread may use it. A request holds its model, and a model that is held is never closed."""

    def __init__(self, models: Iterable[ServedModel[BaseProgram]]) -> None:
        self._models = _with_distinct_names(models)
        self._holders: Counter[ServedModel[BaseProgram]] = Counter()
        self._changed = Condition()

    def __iter__(self) -> Iterator[ServedModel[BaseProgram]]:
        return iter(self._models)

    def named(self, name: str) -> ServedModel[BaseProgram]:
        for model in self:
            if name in model.names:
                return model
        names = ", ".join(repr(name) for model in self for name in model.names)
        message = f"This server has only {names}. Ask for one of those, or start it with the name you want."
        raise ApiError(message, status=404, param="model", code="model_not_found")

    @contextmanager
    def holding(self, name: str | None, uses: Collection[str]) -> Iterator[ServedModel[BaseProgram]]:
        """Give the model of this name, or with None the first that has one of the uses."""
        with self._changed:
            suitable = [model for model in self if model.use in uses]
            model = next(iter(suitable or self)) if name is None else self.named(name)
            if model not in suitable:
                raise ApiError(
                    f"This path needs a model whose use is {' or '.join(uses)}, and that of {model.name!r} "
                    f"is {model.use}. /v1/models lists them all.",
                    param="model",
                    code="model_not_supported",
                )
            self._holders[model] += 1
        try:
            yield model
        finally:
            with self._changed:
                self._holders -= Counter([model])
                self._changed.notify_all()

    def replace(self, old: ServedModel[BaseProgram], new: ServedModel[BaseProgram]) -> None:
        """Give the new model all further requests. Those that hold the old one go on with it."""
        with self._changed:
            self._models = _with_distinct_names(new if model is old else model for model in self)

    def wait_until_unused(self, model: ServedModel[BaseProgram]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: model not in self._holders)


def _with_distinct_names(given: Iterable[ServedModel[BaseProgram]]) -> tuple[ServedModel[BaseProgram], ...]:
    models = tuple(given)
    for name, count in Counter(name for model in models for name in model.names).items():
        if count > 1:
            raise InputError(
                f"Two models are called {name!r}. Rename one, with --program NAME=PATH or in model.adapters."
            )
    return models
