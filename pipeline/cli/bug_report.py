"""A bug report holds this machine's versions and what `doctor` found, in a form that is safe to share."""

import json
import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline.engine.atomic import replace_file
from pipeline.engine.cache.remote_files import redact
from pipeline.engine.code import tool_version
from pipeline.version import DISTRIBUTION
from stages.lib.targets.checks import Check

FORMAT = 1
PACKAGES = (DISTRIBUTION, "numpy", "onnx", "onnx-ir", "onnxruntime", "protobuf", "torch", "transformers")
_SECRET_NAME = re.compile("TOKEN|SECRET|PASS|KEY|CREDENTIAL|AUTH", re.IGNORECASE)
_SHORTEST_SECRET = 6
"""A shorter value, such as `false`, is a setting, and would also match ordinary words."""


def write_bug_report(path: Path, found: Mapping[str, Sequence[Check]]) -> dict[str, Any]:
    """Write the report, and return its fields. Neither the environment nor the config is among them."""
    report = {
        "format": FORMAT,
        "system": platform.platform(),
        "python": platform.python_version(),
        "packages": {name: tool_version(name) for name in PACKAGES},
        "checks": [
            {"target": target} | {field: text and _private(text) for field, text in asdict(check).items()}
            for target, checks in found.items()
            for check in checks
        ],
    }
    replace_file(path, f"{json.dumps(report, indent=1)}\n".encode())
    return report


def _private(text: str) -> str:
    """Remove what a log may have echoed: secrets from the environment or a URL, and the home folder."""
    secrets = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) >= _SHORTEST_SECRET else text
    return redact(text).replace(f"{Path.home()}/", "~/")
