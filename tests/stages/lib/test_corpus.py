import json
from types import SimpleNamespace

import pytest

from stages.errors import InputError
from stages.lib.corpus import Conversation, Document, encode, read_documents

TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Grüß dich"}]
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Grüß dich"}]
PARTS = [turn | {"content": [{"type": "text", "text": turn["content"]}], "name": None} for turn in TURNS]


@pytest.fixture
def read(tmp_path):
    def run(data, name="data.jsonl", field=None):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_documents(tmp_path / name, field)

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_change_nothing(read, encoding, newline):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    assert read(saved("[1] Café\n\nau lait\n"), "notes.txt") == [Document("[1] Café\n\nau lait\n")]
    assert read(saved('{"text": "é\u2028"}\n\n{"text": " "}\n"b"')) == [
        Document("é\u2028", "line 1"),
        Document("b", "line 4"),
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": TURNS, "text": "a title"},
        {"messages": PARTS},
        {"conversations": SHAREGPT},
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
        TURNS,
    ],
)
def test_the_usual_forms_of_a_conversation(read, record):
    assert read(json.dumps(record)) == [Document(Conversation(TURNS), "line 1")]


def test_a_tool_call_gets_its_arguments_as_a_mapping(read):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"arguments": '{"a": 1}'}}]}
    (document,) = read(json.dumps({"messages": [call], "tools": [{"name": "f"}]}))
    parsed = {"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": {"a": 1}}}]}
    assert document.content == Conversation([parsed], [{"name": "f"}])


def test_json_in_other_layouts_and_under_other_names(read):
    records = [{"text": "a"}, {"prompt": "b", "completion": "c"}]
    spread = "\n".join(json.dumps(record, indent=1) for record in records)
    assert read(spread, "data.txt") == [Document("a", "line 1"), Document("bc", "line 4")]
    assert read(json.dumps(records, indent=1), "data.json")[1] == Document("bc", "line 1, item 2")
    assert read('{"text": "a", "body": "b"}', field="body") == [Document("b", "line 1")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "line 1: the file is empty"),
        ('{"text": ""}\n', "line 1: the file is empty"),
        (
            '{"text": "a"}\n{"text": "b"\n{"text": "c"}',
            "line 2: the record that starts here is not valid JSON",
        ),
        ("words\n", "line 1: the record that starts here is not valid JSON"),
        ("[" * 100_000, "line 1: the record that starts here is not valid JSON"),
        (
            '{"text": "a"}\n\n{"body": "b"}',
            "line 3: the record has no field 'text' or 'messages', only 'body'",
        ),
        ('{"text": 5}', "line 1: 5 is neither a text nor a list"),
        ('{"messages": [{"content": "a"}]}', "line 1: the message .* has no field 'role'"),
        ('{"messages": [{"role": "user"}]}', "line 1: a message of the user has no field 'content'"),
        ('[{"role": "user", "content": [{"type": "image"}]}]', "line 1: .* only text can be read"),
        ('{"text": "\\ud83d"}', "line 1: it has half of a surrogate pair"),
        (b'"a"\n"caf\xe9"', "line 2: this is not UTF-8"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_fault_is_named_with_its_line(read, data, message):
    with pytest.raises(InputError, match=f"data.jsonl, {message}"):
        read(data)


def test_what_cannot_be_read_is_refused_by_name(read, tmp_path):
    with pytest.raises(InputError, match=r"is a \.csv file"):
        read("id,text\n1,a\n", "data.CSV")
    with pytest.raises(InputError, match="is plain text, so it has no field 'body'"):
        read("words", "data.txt", "body")
    with pytest.raises(InputError, match="Is a directory"):
        read_documents(tmp_path)
    with pytest.raises(InputError, match=r"line 7: .* no chat template"):
        encode(Document(Conversation(TURNS), "line 7"), SimpleNamespace(has_template=False), tmp_path)
