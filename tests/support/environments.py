"""Makes new Python environments with no package registry. Links to our own packages stand for downloads."""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path


def new_environment(folder, distributions):
    """Return the Python of an environment that has only the named distributions."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for distribution in map(metadata.distribution, distributions):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    return folder / "bin/python"


def install(python, *arguments, cwd=None):
    """Run `pip install`, which fails if a requirement is not in the environment already."""
    pip = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "--python", python]
    flags = ["--quiet", "--no-index", "--no-compile", "--no-cache-dir"]
    subprocess.run(
        [*pip, "install", *flags, *arguments], cwd=cwd, env={"PATH": os.environ["PATH"]}, check=True
    )
