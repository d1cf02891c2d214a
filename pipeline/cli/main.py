"""Find the command, run it, and turn whatever ends it into a message and an exit status."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from pipeline.cli.arguments import parse
from pipeline.cli.console import Console, ReportedError
from pipeline.results import exit_status
from stages.errors import BuildError

INTERRUPTED = 130


def main(argv: Sequence[str], stdout: TextIO, stderr: TextIO) -> int:
    console = Console(stdout, stderr, json="--json" in argv)
    try:
        run, arguments = parse(argv)
        return run(arguments, console)
    except ReportedError as error:
        return error.status
    except BuildError as error:
        message, status = str(error), exit_status([error])
    except KeyboardInterrupt:
        message, status = "Interrupted. Finished stages stay cached.", INTERRUPTED
    except BrokenPipeError:  # as under `| head`
        return 1
    except OSError as error:
        message, status = f"{error.filename or 'The system'}: {error.strerror or error}.", 1
    from pipeline.engine.cache.remote_files import redact

    with suppress(OSError):  # The terminal may be gone, or the output may be what failed.
        console.error(redact(message))
    with suppress(OSError):
        console.document({"ok": False, "error": redact(message), "builds": []})
    return status
