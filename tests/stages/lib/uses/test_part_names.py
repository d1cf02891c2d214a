"""No stage, target or command decides anything by a part's name. They read the part's record."""

import ast
import json
from dataclasses import replace

import pytest

from stages.lib.ir.program_spec import ProgramSpec
from tests.support.manual import ROOT
from tests.support.parts import PARTS

ALLOWED = {
    # Formats 1 and 2 stored only a part's name, which is upgraded to a record.
    "stages/lib/ir/program_spec.py": ["name != 'decode'", "name != 'prefill'", "name == 'vision'"],
    "stages/lib/models/families/towers.py": [
        "text.use_bidirectional_attention == 'vision'"
    ],  # Gemma 4's config
}
LOOK_UPS = {"get", "getattr", "hasattr", "pop", "setdefault", "index", "count", "startswith", "endswith"}


def is_name(node):
    """Say whether the node is like `spec.part.name` or `graph.name`."""
    owner = getattr(node, "value", None)
    return getattr(node, "attr", "") == "name" and getattr(owner, "attr", getattr(owner, "id", "")) == "part"


def spells_a_name(node):
    """Say whether the node is a part's name, or a literal collection that has one."""
    members = getattr(node, "elts", getattr(node, "keys", []))
    return (isinstance(node, ast.Constant) and node.value in tuple(PARTS)) or any(map(spells_a_name, members))


def goes_by_a_name(node):
    match node:
        case ast.Compare(left, _, others):
            sides = [left, *others]
            constants = {
                side.id.lower() for side in sides if isinstance(side, ast.Name) and side.id.isupper()
            }
            return any(is_name(side) or spells_a_name(side) for side in sides) or bool(constants & {*PARTS})
        case ast.Subscript(table, key):
            return spells_a_name(key) or (isinstance(table, ast.Dict) and spells_a_name(table))
        case ast.Call(ast.Attribute(_, function) | ast.Name(function), arguments):
            return function in LOOK_UPS and any(map(spells_a_name, arguments))
        case ast.MatchValue(value):
            return spells_a_name(value)
    return False


def uses_of_names(source):
    """Return the expressions that compare with a part's name, or that look something up by one."""
    return sorted(ast.unparse(node) for node in ast.walk(ast.parse(source)) if goes_by_a_name(node))


def test_no_source_tests_a_parts_name():
    paths = [path for package in ("pipeline", "stages") for path in (ROOT / package).rglob("*.py")]
    found = {path.relative_to(ROOT).as_posix(): uses_of_names(path.read_text()) for path in paths}
    assert {name: uses for name, uses in found.items() if uses} == ALLOWED


def test_no_built_in_stage_is_declared_with_a_parts_name():
    for path in (ROOT / "conf/stages").glob("*.yaml"):
        assert "otherwise" not in path.read_text() and "lang" not in path.read_text().split(), path


@pytest.mark.parametrize(
    "source",
    [
        'part == "vision"',
        'specs["lang"]',
        "spec.part.name in wanted",
        "part.name != OTHER",
        "part is DECODE",
        'name in ("prefill", "other")',
        'specs.get("decode")',
        'getattr(settings, "vision")',
        '{"prefill": 1}[name]',
        'match name:\n  case "lang": pass',
    ],
)
def test_each_kind_of_use_is_seen(source):
    assert len(uses_of_names(source)) == 1


@pytest.mark.parametrize("source", ['Part("lang", graph)', 'SECONDS = {"prefill": 1}', "specs[part.name]"])
def test_a_name_may_be_given_and_carried(source):
    assert uses_of_names(source) == []


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize(("format", "static"), [(1, {}), (2, {"static": True})])
def test_a_name_in_an_old_format_becomes_todays_record(name, format, static):
    interface = {"inputs": [], "outputs": [], "vision": None, "weights": 0, "matmul_weights": 0}
    fields = {"target": "ai100", "part": name, "precision": "fp16", "shapes": None, "specializations": []}
    fields |= {"format": format, "interface": interface, "graph": "model.onnx", **static}
    spec, today = ProgramSpec.parse(json.dumps(fields)), PARTS[name]
    assert spec.part == replace(today, graph=replace(today.graph, wrapper="", optional_ports=()))
    assert spec.static_shapes and ProgramSpec.parse(spec.encode()) == spec
