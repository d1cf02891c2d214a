"""Names the command in usage and in messages as the user typed it, so that a remedy can be pasted."""

import shlex
import shutil
import sys
from pathlib import Path

_name = "python -m pipeline"


def command_name() -> str:
    """Return the words that started the command line. Under the Python API they are `python -m pipeline`."""
    return _name


def take_name_from_process() -> None:
    """Work out how this process, which is the command line's own, was started."""
    global _name
    script = Path(sys.argv[0])
    if script.name == "__main__.py":
        _name = f"{shlex.quote(sys.orig_argv[0])} -m pipeline"
    else:
        # A shell passes the whole path of a script that it found by its name.
        _name = shlex.quote(script.name if shutil.which(script.name) == sys.argv[0] else sys.argv[0])
