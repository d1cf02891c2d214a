"""Shared code knows no target. What belongs to one is read from its folder, so a new target counts too."""

import ast
import dataclasses
import re

import pytest

from stages.lib.runtime.options import RunOptions
from stages.lib.targets import find_target, target_names
from tests.support.manual import ROOT

TARGETS = ROOT / "stages" / "lib" / "targets"
SCHEMES = ROOT / "stages" / "lib" / "quantize"
"""This package is the one place that says what a precision means."""
EXCUSED = {
    # QEfficient builds for one target alone.
    "pipeline/commands/translate.py": {"stages.lib.targets.ai100.qefficient.translation.translate"},
    # A program of format 1 says only through its target's name whether its shapes are static.
    "stages/lib/ir/program_spec.py": {"ai100"},
}
ORDINARY = {"Gelu", "GatedDeltaNet", "LinearAttention", "RotaryEmbedding"}
"""Kernel ops and transformers' classes have these names too."""
COMMON = {"MatMulNBits"}
"""Every target takes this operator of ONNX Runtime's."""
GENERAL_SETTINGS = {"sdk_version", "vision_size", *(field.name for field in dataclasses.fields(RunOptions))}


def code(source):
    """Return the nodes of a module without its docstrings, which may well give a target as a reason."""
    nodes = list(ast.walk(ast.parse(source)))
    prose = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [node for node in nodes if not (isinstance(node, ast.Constant) and node in prose)]


def words(node):
    texts = (value for _, value in ast.iter_fields(node) if isinstance(value, str))
    return {word for text in texts for word in re.findall(r"\w+", text)}


def private_words(name):
    """Return the target's custom operators, and those of its settings whose names are no ordinary words."""
    fields = {field.name for field in dataclasses.fields(find_target(name).settings)}
    found = {field for field in fields if "_" in field} - GENERAL_SETTINGS
    for node in (node for path in (TARGETS / name).rglob("*.py") for node in code(path.read_text())):
        if isinstance(node, ast.Call) and any(keyword.arg == "domain" for keyword in node.keywords):
            named = words(node.func).union(*map(words, ast.walk(node.args[0])) if node.args else ())
            found |= {word for word in named if re.fullmatch(r"[A-Z]\w*[a-z]\w*", word)}
    return found


PRIVATE = {"accuracy_level", "qaicrt"}.union(*map(private_words, target_names())) - ORDINARY - COMMON
PRECISIONS = {str(precision) for name in target_names() for precision in find_target(name).precisions}
TARGET_PACKAGE = re.compile(rf"stages\.lib\.targets\.({'|'.join(target_names())})\b")


def leaks(source):
    """Return each thing in shared source that belongs to one target."""
    found = set()
    for node in code(source):
        found |= words(node) & PRIVATE
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            found |= {base + alias.name for alias in node.names if TARGET_PACKAGE.match(base + alias.name)}
        if isinstance(node, ast.Compare | ast.MatchValue):
            compared = {word.lower() for inner in ast.walk(node) for word in literal(inner)}
            found |= compared & {*target_names(), *PRECISIONS}
    return found


def literal(node):
    """Return the text of a string, or the name of a member of `Precision`."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and not node.value.isupper():
        return [node.value]
    return [node.attr] if isinstance(node, ast.Attribute) and words(node.value) == {"Precision"} else []


def test_no_shared_module_names_what_belongs_to_one_target():
    found = {}
    for path in (path for package in ("pipeline", "stages") for path in (ROOT / package).rglob("*.py")):
        if not any(path.is_relative_to(TARGETS / name) for name in target_names()):
            name = path.relative_to(ROOT).as_posix()
            allowed = PRECISIONS if path.is_relative_to(SCHEMES) else EXCUSED.get(name, set())
            found[name] = leaks(path.read_text()) - allowed
    assert "stages/validate/stage.py" in found
    assert {name: own for name, own in found.items() if own} == {}


@pytest.mark.parametrize(
    ("source", "leak"),
    [
        ("READERS = {'MatMul', 'CustomRMSNorm'}", "CustomRMSNorm"),
        ("op.QMoE(x)", "QMoE"),
        ("node.op_type == 'CtxScatter'", "CtxScatter"),
        ("op.Linear(x, accuracy_level=4)", "accuracy_level"),
        ("raise Error(f'Set hw.fp32_nodes for {layer}.')", "fp32_nodes"),
        ("on_card = precision in ('fp16', 'other')", "fp16"),
        ("on_card = precision is Precision.FP16", "fp16"),
        ("static = target == 'ai100'", "ai100"),
        ("from stages.lib.targets import cpu", "stages.lib.targets.cpu"),
    ],
)
def test_each_kind_of_leak_is_seen(source, leak):
    assert leaks(source) == {leak}
