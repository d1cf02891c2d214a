"""The command line owns its process, so it may do here what the API must not."""

import gc
import os
import signal
import sys
import warnings
from contextlib import suppress
from typing import NoReturn, TextIO

from pipeline.command_name import take_name_from_process

QUIET = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
}


def run_and_exit() -> NoReturn:
    gc.disable()  # imports make many objects and no garbage
    if "_ARGCOMPLETE" in os.environ:  # A shell asks what may be typed next.
        from pipeline.cli.completion import answer_shell

        answer_shell()
    from pipeline.cli.main import main

    take_name_from_process()
    gc.freeze()
    gc.set_threshold(50_000)  # Each command goes on to import more.
    gc.enable()
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")  # Or NumPy's threads spin for 0.1 s as it loads.
    stdout = _take_over()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup has it ignored.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    status = main(sys.argv[1:], stdout, sys.stderr)
    for stream in (stdout, sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # All that matters is closed. Taking torch apart costs a second, and abandoned threads may be at work.
    os._exit(status)


def _take_over() -> TextIO:
    """Silence the libraries, and return the only way to stdout: what they print there goes to stderr."""
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    return stdout
