"""Print the overrides that stand for the keywords of a call of QEfficient's `compile(...)`.

They are quoted for a shell, and any overrides of your own follow them. Each keyword that has no counterpart
is named with the reason, and then the exit status is 1. What the call leaves out takes our defaults.
"""

import argparse
import json
import os
import re
import shlex
from pathlib import Path
from typing import Any

from pipeline.cli.console import Console
from pipeline.config.composition import Composer
from pipeline.config.files import read_text
from pipeline.config.overrides import written
from stages.errors import InputError
from stages.lib.targets.ai100.qefficient.translation import translate

MAX_BYTES = 1 << 16
EXAMPLE = '{"ctx_len": 4096, "mxfp6_matmul": true}'


def add_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--keywords",
        metavar="JSON|FILE",
        required=True,
        help="The call's keywords are this JSON object, or the one in this file.",
    )


def run(arguments: argparse.Namespace, console: Console) -> int:
    found = translate(_keywords(arguments.keywords))
    overrides = [*(written(key, value) for key, value in found.overrides.items()), *arguments.overrides]
    Composer(arguments.config_dir, arguments.config_name).request_for(overrides).check()
    console.say(shlex.join(overrides))
    for note in found.notes:
        console.aside(f"Note: {note}")
    for keyword, reason in found.lacking.items():
        console.aside(f"We lack {keyword}. {reason}.")
    console.document(
        {"ok": not found.lacking, "overrides": overrides, "notes": found.notes, "lacking": found.lacking}
    )
    return int(bool(found.lacking))


def _keywords(given: str) -> dict[str, Any]:
    text, where = given, "--keywords"
    if not re.match(r"\s*[{[]", given):
        where = os.path.expanduser(given)  # noqa: PTH111 (never raises)
        if not os.path.exists(where):  # noqa: PTH110 (never raises)
            raise InputError(f"There is no file {where:.200}. Give a file, or JSON such as '{EXAMPLE}'.")
        text = read_text(Path(where), MAX_BYTES)
    try:
        keywords = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where} is not JSON ({error}). Python's `json.dumps(dict(...))` makes it from the keywords."
        ) from error
    if not isinstance(keywords, dict):
        raise InputError(f"{where} must hold one object, such as {EXAMPLE}.")
    return keywords
