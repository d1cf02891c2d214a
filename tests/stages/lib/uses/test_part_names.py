"""No stage, target or command decides anything by a part's name. They read the part's record."""

import ast
import json
from dataclasses import replace

import pytest

from stages.lib.ir.program_spec import ProgramSpec
from tests.support.manual import ROOT
from tests.support.parts import PARTS

EXCUSED = {
    "stages/lib/uses/generate/parts.py",  # It gives the names.
    "stages/lib/ir/program_spec.py",  # Formats 1 and 2 stored only the name, which it upgrades to a record.
    "pipeline/report/spreadsheet.py",  # Its columns name the two kinds of run, which any part may have.
    "stages/lib/targets/hexagon/pieces.py",  # So do its files.
    "pipeline/server/metrics.py",  # So do the phases of a request,
    "pipeline/server/records.py",  # and their times in the log.
    "stages/lib/models/families/towers.py",  # "vision" is a value in Gemma 4's config.
}


def is_name(node):
    """Say whether the node is like `spec.part.name` or `graph.name`."""
    owner = getattr(node, "value", None)
    return getattr(node, "attr", "") == "name" and getattr(owner, "attr", getattr(owner, "id", "")) == "part"


def uses_of_names(source):
    """Return the lines that spell a part's name, or that compare a part with a constant."""
    lines = set()
    for node in ast.walk(ast.parse(source)):
        sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
        spells = isinstance(node, ast.Constant) and node.value in tuple(PARTS)
        compares = any(map(is_name, sides)) or any(
            getattr(x, "id", "").lower() in PARTS and x.id.isupper() for x in sides
        )
        if spells or compares:
            lines.add(node.lineno)
    return sorted(lines)


def test_no_source_tests_a_parts_name():
    paths = [path for package in ("pipeline", "stages") for path in (ROOT / package).rglob("*.py")]
    found = {path.relative_to(ROOT).as_posix(): uses_of_names(path.read_text()) for path in paths}
    assert {name for name, lines in found.items() if lines} == EXCUSED


def test_no_built_in_stage_is_declared_with_a_parts_name():
    for path in (ROOT / "conf/stages").glob("*.yaml"):
        assert "otherwise" not in path.read_text() and "lang" not in path.read_text().split(), path


@pytest.mark.parametrize(
    "source",
    ['part == "vision"', 'specs["lang"]', "spec.part.name in wanted", "part.name != OTHER", "part is DECODE"],
)
def test_each_kind_of_use_is_seen(source):
    assert uses_of_names(source) == [1]


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize(("format", "static"), [(1, {}), (2, {"static": True})])
def test_a_name_in_an_old_format_becomes_todays_record(name, format, static):
    interface = {"inputs": [], "outputs": [], "vision": None, "weights": 0, "matmul_weights": 0}
    fields = {"target": "ai100", "part": name, "precision": "fp16", "shapes": None, "specializations": []}
    fields |= {"format": format, "interface": interface, "graph": "model.onnx", **static}
    spec, today = ProgramSpec.parse(json.dumps(fields)), PARTS[name]
    assert spec.part == replace(today, graph=replace(today.graph, wrapper="", optional_ports=()))
    assert spec.static_shapes and ProgramSpec.parse(spec.encode()) == spec
