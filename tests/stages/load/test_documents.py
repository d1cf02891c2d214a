import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stages.errors import InputError
from stages.lib.models.checkpoints.documents import MAX_CONFIG_BYTES, parse_document, read_document

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


@given(
    VALUES, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]), st.sampled_from(["\n", "\r\n"])
)
def test_a_document_reads_the_same_however_an_editor_saves_it(value, encoding, newline):
    text = json.dumps({"key": value}, indent="\t", ensure_ascii=False).replace("\n", newline)
    assert parse_document(text.encode(encoding), "x") == {"key": value}


@given(st.binary(max_size=20) | st.text('{}[]":,1a\\', max_size=20).map(str.encode))
def test_any_bytes_give_an_object_or_a_message_that_names_the_file(data):
    try:
        assert isinstance(parse_document(data, "config.json"), dict)
    except InputError as error:
        assert str(error).startswith(("config.json ", "config.json, line"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"a": 1,\n}', "line 2"),
        (b'{"a": 1, "a": 2}', "'a' is given twice"),
        (b'{"a": "caf\xe9"}', "Save the file as UTF-8"),
        (b"[]", "must hold a JSON object"),
        (b'{"a":' * 40 + b"1" + b"}" * 40, "limit of 32 levels"),
        (b"[" * 10**6, "limit of 32 levels"),
    ],
    ids=range(6),
)
def test_a_bad_document_is_refused_with_the_cause(data, message):
    with pytest.raises(InputError, match=message):
        parse_document(data, "config.json")


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "config.json").open("wb") as file:
        file.truncate(MAX_CONFIG_BYTES + 1)
    with pytest.raises(InputError, match=r"over the limit of 16\.8 MB"):
        read_document(tmp_path / "config.json")
