"""A user's own target is found by its module, and a mistake in it is named."""

import sys
from dataclasses import dataclass, replace

import onnx
import pytest

import pipeline
from stages.errors import InputError, StageError
from stages.lib.runtime.options import RunOptions
from stages.lib.targets import find_target

TOY = ("model=llama", "hw=toy", "prefill_seq_len=16", "ctx_len=64")


@pytest.fixture
def build_toy(build, manual):
    return lambda *overrides, **options: build(*TOY, *overrides, config_dir=manual / "team", **options)


@pytest.mark.parametrize(
    ("name", "words"),
    [("ai10", "ai100"), ("no.such", "importable module"), ("", "importable module"), ("json", "TARGET must")],
)
def test_a_name_that_is_no_target_is_refused(name, words):
    with pytest.raises(InputError, match=words):
        find_target(name)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (("TARGET = Toy()", "TARGET = Toy"), "an instance"),
        (("    static_shapes = True\n", ""), "lacks static_shapes"),
        (("def open_inspected", "def open_inspect"), "open_inspected"),
        (("import partial", "import partial\nimport toy_driver"), "toy_driver"),
    ],
)
def test_an_incomplete_target_is_refused_with_the_cause(manual, tmp_path, monkeypatch, edit, words):
    (tmp_path / "flawed_target.py").write_text((manual / "toy_target.py").read_text().replace(*edit))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=words):
        find_target("flawed_target")
    sys.modules.pop("flawed_target", None)


def test_its_own_settings_are_checked_and_compiled_in(build_toy):
    with pytest.raises(InputError, match=r"hw\.cores is 5"):
        build_toy("hw.cores=5")
    binary = build_toy("hw.cores=2", "until=compile").programs["lang_qpc_path"]
    assert (binary / "cores.txt").read_text() == "2"


def test_a_stored_program_never_makes_python_import_its_target(build_toy, monkeypatch):
    path = build_toy("until=compile").programs["lang_qpc_path"]
    monkeypatch.delitem(sys.modules, "toy_target")
    with pytest.raises(InputError, match="import it before"), pipeline.load_program(path) as program:
        program.logits([[5]])
    assert "toy_target" not in sys.modules


def test_export_refuses_a_dialect_that_breaks_the_schema(build_toy, monkeypatch):
    target = find_target("toy_target")
    dialect = target.dialect()
    kernels = {**dialect.kernels, "RmsNorm": lambda op, x, weight: x, "Rope": dialect.kernels["Rotate"]}
    del kernels["Rotate"]
    monkeypatch.setattr(target, "dialect", lambda: replace(dialect, kernels=kernels))
    with pytest.raises(StageError) as raised:
        build_toy("until=export", force="export")
    for fault in ("must take (scope, x, weight, *, epsilon)", "no lowering for Rotate", "Rope, which is no"):
        assert fault in str(raised.value)


@dataclass(frozen=True)
class AdapterOptions(RunOptions):
    adapter: str = ""


def test_its_own_run_options_reach_it_and_its_notes_are_reported_once(build_toy, monkeypatch):
    target = find_target("toy_target")
    usual = target.open_inspected

    def open_inspected(part, options, inspection):
        return replace(usual(part, options, inspection), notes=(f"It ran on {options.adapter}.",))

    monkeypatch.setattr(target, "run_options", lambda settings: AdapterOptions(adapter="the second"))
    monkeypatch.setattr(target, "open_inspected", open_inspected)
    report = build_toy("hw.cores=3", "mode=disaggregated").validation
    assert report["notes"].count("It ran on the second.") == 1


def test_an_edit_of_its_kernel_is_exported_and_not_taken_from_the_cache(
    build_toy, manual, tmp_path, monkeypatch
):
    source = (manual / "toy_target.py").read_text()
    monkeypatch.syspath_prepend(tmp_path)

    def operators_of(text):
        (tmp_path / "edited_target.py").write_text(text)
        try:
            graph = onnx.load(build_toy("hw.target=edited_target", "until=export").onnx_path)
        finally:
            sys.modules.pop("edited_target", None)
        return {node.op_type for function in graph.functions for node in function.node}

    assert "Reciprocal" in operators_of(source)
    assert "Reciprocal" not in operators_of(source.replace("op.Reciprocal(", "op.Div(1.0, "))
