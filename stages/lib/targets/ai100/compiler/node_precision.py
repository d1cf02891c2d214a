"""Reads and writes the file that tells the compiler which nodes to keep in fp32."""

import json
from collections.abc import Iterable
from pathlib import Path

NODE_PRECISION = "node_precision.yaml"
NODE_PRECISION_FLAG = "-node-precision-info"
_KEY, _ITEM = "FP32NodeInstanceNames:\n", "  - "


def write_fp32_nodes(prepared: Path, names: Iterable[str]) -> None:
    """Write the file. Without names it is empty, and the compiler is not given it."""
    items = "".join(f"{_ITEM}{json.dumps(name)}\n" for name in names)
    (prepared / NODE_PRECISION).write_bytes((items and _KEY + items).encode())


def read_fp32_nodes(prepared: Path) -> list[str]:
    """Return the names in the file, or none if there is no file."""
    path = prepared / NODE_PRECISION
    lines = path.read_bytes().splitlines()[1:] if path.exists() else []
    return [json.loads(line[len(_ITEM) :]) for line in lines]


def names_no_nodes(argument: str) -> bool:
    """Return whether one of the compiler's arguments is the flag for a file that is empty."""
    flag, _, path = argument.partition("=")
    return flag == NODE_PRECISION_FLAG and not Path(path).stat().st_size
