"""Names this package and its wheel, and finds the commit that it was made from.

The wheel's build hook runs this file alone.
"""

import subprocess
from pathlib import Path

DISTRIBUTION = "qpc-pipeline"
VERSION = "0.3.0"
COMMIT_FILE = "commit"
"""A wheel has this file among its extra metadata."""


def wheel_tag() -> str:
    """Return the tag of a wheel with this machine's kernels. They use nothing of Python's, so any will do."""
    from packaging.tags import platform_tags  # Opening a program needs only `VERSION`.

    # These two prefixes would promise that the library runs on other distributions.
    return f"py3-none-{next(t for t in platform_tags() if not t.startswith(('manylinux', 'musllinux')))}"


def commit_of(checkout: Path) -> str | None:
    """Return a git checkout's commit, followed by `-dirty` if tracked files have changed since."""
    if not (checkout / ".git").exists():
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


def installed_commit() -> str | None:
    """Return the commit of the clone that is running, or else of the one that its wheel was built from."""
    import importlib.metadata  # It is slow to import, and opening a program needs only `VERSION`.

    if commit := commit_of(Path(__file__).parents[1]):
        return commit
    try:
        return importlib.metadata.distribution(DISTRIBUTION).read_text(f"extra_metadata/{COMMIT_FILE}")
    except importlib.metadata.PackageNotFoundError:
        return None
