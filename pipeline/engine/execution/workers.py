"""Worker processes make stage calls. They are kept between calls, since their imports take seconds.

multiprocessing's own would import the caller's script again, or fork a process that has threads.
"""

import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, Pipe

from pipeline.engine.execution.calls import Digests, StageCall
from stages.errors import BuildError, StageError
from stages.progress import Advance, Progress, Unit

GRACE_S = 5
STDERR = 2


class Workers:
    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        self._all: list[_Worker] = []

    def call(self, call: StageCall, progress: Progress) -> Digests:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = _Worker()
            self._all.append(worker)
        answer = worker.ask(call, progress)
        self._idle.append(worker)
        if isinstance(answer, BuildError):
            raise answer
        return answer

    def close(self) -> None:
        for worker in self._all:
            worker.stop()


class _Worker:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        warning_options = [f"-W{option}" for option in sys.warnoptions or ["ignore"]]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", *warning_options, "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=STDERR,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                process_group=0,
            )

    def ask(self, call: StageCall, progress: Progress) -> Digests | BuildError:
        tasks: dict[int, tuple[ExitStack, Advance]] = {}
        try:
            self._connection.send(call)
            while True:
                match self._connection.recv():
                    case "begin", number, arguments:
                        stack = ExitStack()
                        tasks[number] = stack, stack.enter_context(progress.task(*arguments))
                    case "advance", number, amount if number in tasks:
                        tasks[number][1](amount)
                    case "end", number:
                        tasks.pop(number)[0].close()
                    case "note", message:
                        progress.note(message)
                    case "answer", answer:
                        return answer
        except (EOFError, ConnectionError) as error:
            status = self._process.wait()
            hint = ", as when memory runs out. Lower jobs or memory_gib" if status == -signal.SIGKILL else ""
            raise StageError(
                f"The process that ran {call.label} ended with status {status}{hint}."
            ) from error
        finally:
            for stack, _ in tasks.values():
                stack.close()

    def stop(self) -> None:
        try:
            assert self._process.stdin
            self._process.stdin.close()
            self._process.wait(GRACE_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class _Relay(Progress):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._numbers = itertools.count()

    def send(self, *message: object) -> None:
        with self._sending:
            self._connection.send(message)

    @contextmanager
    def task(self, label: str, total: int | None = None, unit: Unit = "items") -> Iterator[Advance]:
        number = next(self._numbers)
        self.send("begin", number, (label, total, unit))
        try:
            yield lambda amount: self.send("advance", number, amount)
        finally:
            self.send("end", number)

    def note(self, message: str) -> None:
        self.send("note", message)


def _serve(connection: Connection) -> None:
    def interrupt_when_let_go() -> None:
        """Stdin ends when the parent closes it or dies. An interrupt lets a stage stop its compiler."""
        os.read(0, 1)
        signal.pthread_kill(main_thread, signal.SIGINT)

    main_thread, relay = threading.get_ident(), _Relay(connection)
    gc.freeze()
    with suppress(KeyboardInterrupt, EOFError, ConnectionError):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt_when_let_go, daemon=True).start()
        while True:
            try:
                relay.send("answer", connection.recv()(relay))
            except BuildError as error:
                relay.send("answer", error)
    os._exit(0)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
