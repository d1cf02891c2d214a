"""Steps a batcher on a thread of its own, so that any number of threads can share a program."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from threading import Lock, Thread
from typing import TypeVar

from stages.errors import InputError
from stages.lib.runtime.completion import Completion
from stages.lib.runtime.forks import HomeProcess
from stages.lib.runtime.scheduling.batcher import Batcher

Result = TypeVar("Result")
CLOSED = "The program is closed. Load it again."


class Worker:
    """Only its thread touches the program's sessions. The thread lasts as long as there is work.

    A forked child has no such thread, and may have inherited the lock as held. So it never takes the lock.
    """

    def __init__(self, batcher: Batcher) -> None:
        self._batcher, self._scheduler = batcher, batcher.scheduler
        self._home = HomeProcess()
        self._lock = Lock()
        self._thread: Thread | None = None
        self._arrivals: list[Sequence[Completion]] = []
        self._errands: list[Callable[[], None]] = []
        """These are done between two steps."""
        self.is_closed = False

    @property
    def waiting(self) -> int:
        """The number of completions that have been submitted and have no slot yet."""
        self._home.check()
        with self._lock:
            return len(self._scheduler.waiting) + sum(map(len, self._arrivals))

    def check_open(self) -> None:
        """Raise `InputError` if the worker takes no more work, or none from this process."""
        self._home.check()
        if self.is_closed:
            raise InputError(CLOSED)

    def submit(self, completions: Sequence[Completion]) -> None:
        """Queue the completions, and return at once."""
        self.check_open()
        for completion in completions:
            completion.on_cancel = self._cancel
        with self._lock:
            self._wake()
            self._arrivals.append(completions)

    def call(self, function: Callable[[], Result]) -> Result:
        """Call the function between two steps, and return its result."""
        self.check_open()
        future: Future[Result] = Future()

        def errand() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        with self._lock:
            self._wake()
            self._errands.append(errand)
        return future.result()

    def close(self) -> None:
        """Fail every completion that has not ended, and wait for the run that is under way."""
        if not self._home.is_current:
            return
        with self._lock:
            if not self.is_closed:
                self._wake()
                self._errands.append(partial(self._batcher.abort, InputError(CLOSED), waiting_too=True))
            self.is_closed, thread = True, self._thread
        if thread is not None:
            thread.join()

    def _cancel(self, completion: Completion) -> None:
        if not self._home.is_current:
            return
        with self._lock:
            if self._thread is not None:
                self._errands.append(partial(self._batcher.cancel, completion))

    def _wake(self) -> None:
        self.check_open()
        if self._thread is None:
            # A daemon would be killed at exit in the middle of a run, which aborts the process.
            self._thread = Thread(target=self._work, name="scheduler", daemon=False)
            try:
                self._thread.start()
            except RuntimeError:  # The system has no thread to spare.
                self._thread = None
                raise

    def _work(self) -> None:
        scheduler = self._scheduler
        while True:
            with self._lock:
                while self._arrivals:
                    scheduler.add(self._arrivals.pop(0))
                errands, self._errands = self._errands, []
                if not (errands or scheduler.running or scheduler.waiting):
                    self._thread = None
                    return
            for errand in errands:
                errand()
            self._batcher.step()
