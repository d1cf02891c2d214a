import pytest

from pipeline.engine.syntax import read_syntax

SOURCE = "def f(a, b=1):\n    return {**a, 'b': b}\n"


def digest(source):
    return read_syntax(source.encode(), "stages").digest


def test_comments_docstrings_and_layout_do_not_count():
    same = '"""Doc."""\r\n\r\n\r\ndef f(a,\r\n  b=0x1):  # why\r\n\t"""Doc."""\r\n\treturn {**a, "b": (b)}'
    assert digest(same) == digest(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("b=1", "b=1.0"),
        ("b=1", "b=True"),
        ("b=1", "b=None"),
        ("a, b", "a, *, b"),
        ("**a,", "None: a,"),
        ("'b'", "'b '"),
    ],
)
def test_anything_that_runs_counts(old, new):
    assert digest(SOURCE.replace(old, new)) != digest(SOURCE)


def test_every_version_of_python_gives_this_digest():
    assert digest(SOURCE) == "984f29fc0374da0f"


def test_imports_are_told_apart_by_when_they_happen():
    source = b"import a\nif TYPE_CHECKING:\n    import b\ndef f():\n    from . import c\n"
    syntax = read_syntax(source, "stages")
    assert (syntax.imports, syntax.late_imports) == (("a",), ("stages", "stages.c"))
