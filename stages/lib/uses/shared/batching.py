"""Runs the texts of concurrent callers together, on the one thread that touches the session."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from threading import Lock
from typing import Any, TypeVar

import numpy as np

from stages.errors import InputError
from stages.lib.runtime.forks import HomeProcess
from stages.lib.uses.shared.runs import TextRunner
from stages.lib.uses.shared.tokenising import Tokens

Result = TypeVar("Result")
_CLOSED = "The program is closed. Load it again."


class _Job:
    """One caller's texts. They run by length, so that those which are padded together are alike."""

    def __init__(self, texts: Sequence[Tokens], width: int, finish: Callable[[np.ndarray], Any]) -> None:
        self.texts, self.finish = texts, finish
        self.waiting = sorted(range(len(texts)), key=lambda index: len(texts[index].ids))
        self.rows = np.empty((len(texts), width), np.float32)
        self.future: Future[Any] = Future()

    def end(self, error: BaseException | None = None) -> None:
        with suppress(InvalidStateError):  # It was cancelled.
            try:
                if error is None:
                    self.future.set_result(self.finish(self.rows))
            except Exception as own:
                error = own
            if error is not None:
                self.future.set_exception(error)


class TextBatcher:
    """Callers take turns to start a run, so a long list of texts does not hold up a short one."""

    def __init__(self, runner: TextRunner, width: int) -> None:
        self._runner, self._width = runner, width
        self._home, self._lock = HomeProcess(), Lock()
        self._jobs: deque[_Job] = deque()
        # The thread is kept between calls, since a new one starts with no memory of its own, on any core.
        self._thread = ThreadPoolExecutor(1, "texts")
        self._is_working = self._is_closed = False

    def submit(self, texts: Sequence[Tokens], finish: Callable[[np.ndarray], Result]) -> Future[Result]:
        """Queue the texts, and return at once. The result is what `finish` makes of their rows."""
        self._home.check()
        job = _Job(texts, self._width, finish)
        with self._lock:
            if self._is_closed:
                raise InputError(_CLOSED)
            if texts:
                if not self._is_working:
                    self._thread.submit(self._work)
                    self._is_working = True
                self._jobs.appendleft(job)
        if not texts:
            job.end()
        return job.future

    def close(self) -> None:
        """Fail every job that has not ended, once the run that is under way has."""
        if not self._home.is_current:
            return
        with self._lock:
            self._is_closed = True
        self._thread.shutdown()
        while self._jobs:
            self._jobs.pop().end(InputError(_CLOSED))

    def _work(self) -> None:
        while taken := self._take():
            jobs = {job: None for job, _ in taken}
            try:
                rows = self._runner.run([job.texts[index] for job, index in taken])
            except Exception as error:
                for job in jobs:
                    job.end(error)
                continue
            for (job, index), row in zip(taken, rows, strict=True):
                job.rows[index] = row
            for job in jobs:
                if not job.waiting:
                    job.end()

    def _take(self) -> list[tuple[_Job, int]]:
        """Return the next run's texts. If there are none, the work must end."""
        taken: list[tuple[_Job, int]] = []
        lengths: list[int] = []
        with self._lock:
            self._jobs = deque(job for job in self._jobs if job.waiting and not job.future.done())
            if self._is_closed or not self._jobs:
                self._is_working = False
                return []
            # The job that starts a run is the one that has waited longest for its turn.
            self._jobs.rotate()
            for job in self._jobs:
                while job.waiting:
                    length = len(job.texts[job.waiting[-1]].ids)
                    if taken and not self._runner.fits([*lengths, length]):
                        break
                    taken.append((job, job.waiting.pop()))
                    lengths.append(length)
        return taken
