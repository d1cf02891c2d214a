"""Reads the examples out of the manual's pages."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^( *)```(\w+)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
FILE = re.compile(r"(?:# @package \w+\n)?# ([\w/]+\.(?:yaml|py))\n")


def write_files(page, folder):
    """Write the files that a page tells its reader to write, and return their folder."""
    for _, _, indented in BLOCK.findall((ROOT / "docs" / page).read_text()):
        if file := FILE.match(block := textwrap.dedent(indented)):
            (folder / file[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / file[1]).write_text(block)
    return folder
