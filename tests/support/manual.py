"""Reads the manual's pages, and the examples in them."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
WRITTEN = [page for page in PAGES if not page.read_text().startswith("<!-- Generated")]
BLOCK = re.compile(r"^( *)```(\w+)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
_FILE = re.compile(r"(?:# @package \w+\n)?# ([\w/]+\.(?:yaml|py))\n")


def blocks(page):
    """Return the kind and the text of each block of code."""
    return [(kind, textwrap.dedent(text)) for _, kind, text in BLOCK.findall(page.read_text())]


def write_file(block, folder):
    """Write a block that starts with a comment naming a file, and say whether it was one."""
    if file := _FILE.match(block):
        (folder / file[1]).parent.mkdir(parents=True, exist_ok=True)
        (folder / file[1]).write_text(block)
    return bool(file)


def write_files(page, folder):
    """Write the files that a page of the reference tells its reader to write, and return their folder."""
    for _, block in blocks(ROOT / "docs/reference" / page):
        write_file(block, folder)
    return folder
