import csv
import io
import json
import sys
from types import SimpleNamespace

import pytest

from pipeline.cli.prompting import read_conversation
from stages.errors import InputError
from stages.lib.corpus import Conversation, Document, encode, read_documents
from stages.lib.runtime.text.codec import TextCodec
from tests.support.checkpoints import miniature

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
        SHAREGPT,
        [{"from": turn["from"], "text": turn["value"]} for turn in SHAREGPT],
        {"conversations": [{"from": "User", "value": "Hi"}, {"from": "chatgpt", "value": "Grüß dich"}]},
        {"Messages": [{"Role": "HUMAN ", "Content": "Hi"}, {"role": "model", "content": "Grüß dich"}]},
        {"messages": json.dumps(TURNS), "system": "", "tools": ""},
        {"instruction": "Hi", "input": "", "output": "Grüß dich"},
        {"instruction": "Hi", "context": "", "response": "Grüß dich", "category": "greeting"},
    ],
)
def test_the_usual_forms_of_a_conversation(read, record):
    (document,) = read(json.dumps(record))
    assert (document.content.messages, document.content.tools, document.where) == (TURNS, None, "line 1")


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
            "line 3: the record has no field 'text', 'messages' or 'instruction', only 'body'",
        ),
        ('{"text": 5}', "line 1: 5 is neither a text nor a list"),
        ('{"messages": [{"content": "a"}]}', "line 1: the message .* has no field 'role'"),
        ('{"messages": [{"role": "user"}]}', "line 1: a message of the user has no field 'content'"),
        ('[{"role": "user", "content": [{"type": "image"}]}]', "line 1: .* only text can be read"),
        ('{"text": "\\ud83d"}', "line 1: it has half of a surrogate pair"),
        ('[{"from": "function_call", "value": "f(1)"}]', "line 1: the function call must be JSON"),
        ('[{"from": "function_call", "value": "{}"}]', "line 1: the function call .* has no 'name'"),
        ('{"messages": [{"role": "user", "content": "a"}], "tools": "f"}', "line 1: the tools must be JSON"),
        ('{"messages": [{"role": "user", "content": "a"}], "images": ["a.png"]}', "line 1: .* has 'images'"),
        ('{"instruction": "a", "reply": "b"}', "line 1: .* and 'reply', but no 'output'"),
        ('{"chat": 1, "role": "user", "content": "a"}', "line 1: the record has no field 'text'"),
        (b'"a"\n"caf\xe9"', "line 2: this is not UTF-8"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_fault_is_named_with_its_line(read, data, message):
    with pytest.raises(InputError, match=f"data.jsonl, {message}"):
        read(data)


def test_what_cannot_be_read_is_refused_by_name(read, tmp_path):
    with pytest.raises(InputError, match=r"is a \.xlsx file"):
        read("PK", "data.XLSX")
    with pytest.raises(InputError, match="is plain text, so it has no field 'body'"):
        read("words", "data.txt", "body")
    with pytest.raises(InputError, match="Is a directory"):
        read_documents(tmp_path)
    with pytest.raises(InputError, match=r"line 7: .* no chat template"):
        encode(Document(Conversation(TURNS), "line 7"), SimpleNamespace(has_template=False), tmp_path)


WEATHER = {"name": "weather", "description": "Tells it", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Köln"}}
WITH_TOOLS = {
    "system": "Be brief.",
    "tools": json.dumps([WEATHER]),
    "conversations": [
        {"from": "human", "value": 'Rain, or "sun"?\nSay.'},
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": '{"sky": "grey"}'},
        {"from": "gpt", "value": "Rain."},
    ],
}
AS_OPENAI = Conversation(
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": 'Rain, or "sun"?\nSay.'},
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "tool", "content": '{"sky": "grey"}'},
        {"role": "assistant", "content": "Rain."},
    ],
    [{"type": "function", "function": WEATHER}],
)


def save(records, path):
    if path.suffix == ".parquet":
        parquet = pytest.importorskip("pyarrow.parquet", reason="the parquet extra is not installed")
        parquet.write_table(sys.modules["pyarrow"].Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            cells = ([v if isinstance(v, str) else json.dumps(v) for v in r.values()] for r in records)
            csv.writer(file).writerows([records[0], *cells])
    else:
        path.write_text(json.dumps(records))
    return path


@pytest.mark.parametrize("suffix", [".json", ".csv", ".parquet"])
def test_a_sharegpt_record_is_read_whole_by_every_reader(tmp_path, suffix):
    path = save([WITH_TOOLS], tmp_path / f"chat{suffix}")
    assert [document.content for document in read_documents(path)] == [AS_OPENAI]
    assert read_conversation(str(path)) == AS_OPENAI


def test_all_of_a_sharegpt_record_reaches_the_template(build, tmp_path):
    from transformers import AutoTokenizer

    checkpoint = miniature("llama", tmp_path)
    template = (
        "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}{% endfor %}"
    )
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(checkpoint)
    codec = TextCodec(build(f"model={checkpoint}", "until=load").step("load").path)
    (document,) = read_documents(path := save([WITH_TOOLS], tmp_path / "chat.json"))
    expected = tokenizer.apply_chat_template(AS_OPENAI.messages, AS_OPENAI.tools)["input_ids"]
    assert encode(document, codec, path) == expected
    assert all(word in codec.decode(expected) for word in ("Be brief.", "Tells it", "Köln", "grey"))


def test_calls_join_the_answer_before_them_and_keep_their_reasoning(read):
    calls = f"<think> Ask twice. </think>{json.dumps([CALL, CALL])}"
    turns = [SHAREGPT[0], {"from": "gpt", "value": "Wait."}, {"from": "function_call", "value": calls}]
    _, answer = read(json.dumps(turns))[0].content.messages
    assert (answer["content"], answer["reasoning_content"]) == ("Wait.", "Ask twice.")
    assert [call["function"] for call in answer["tool_calls"]] == [CALL, CALL]


def test_openais_older_functions_and_the_templates_arguments(read):
    system, user, _, result, answer = AS_OPENAI.messages
    turns = [
        system,
        user,
        {"role": "assistant", "function_call": CALL},
        result | {"role": "function"},
        answer,
    ]
    record = {"messages": turns, "functions": [WEATHER], "system": "Be brief."}
    assert read(json.dumps(record))[0].content == AS_OPENAI
    record |= {"chat_template_kwargs": {"enable_thinking": False}, "documents": [{"text": "a"}]}
    arguments = read(json.dumps(record))[0].content.template_arguments
    assert arguments == {"enable_thinking": False, "documents": [{"text": "a"}]}


def test_a_conversation_reads_other_names_as_the_usual_roles_and_keeps_a_templates_own():
    typed = ["System", "User", "chatgpt", " human", "ipython"]
    messages = Conversation([{"role": role, "content": "a"} for role in typed]).messages
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user", "ipython"]


@pytest.mark.parametrize("suffix", [".json", ".csv", ".parquet"])
def test_an_alpaca_record_is_a_conversation_or_without_a_template_a_text(tmp_path, suffix):
    record = {
        "system": "S",
        "history": [["Q", "A"]],
        "instruction": "Subtract.",
        "input": "1, 1",
        "output": 0,
    }
    (document,) = read_documents(path := save([record], tmp_path / f"alpaca{suffix}"))
    said = [(message["role"], message["content"]) for message in document.content.messages]
    earlier = [("system", "S"), ("user", "Q"), ("assistant", "A")]
    assert said == [*earlier, ("user", "Subtract.\n1, 1"), ("assistant", "0")]
    base_model = SimpleNamespace(has_template=False, encode=str)
    assert encode(document, base_model, path) == "S\n\nQ\n\nA\n\nSubtract.\n1, 1\n\n0"


def test_a_list_of_posts_is_texts_and_a_message_on_each_line_is_one_conversation(read):
    posts = [{"from": "Ann", "text": "a"}, {"from": "Bo", "text": "b"}]
    assert [document.content for document in read(json.dumps(posts))] == ["a", "b"]
    lines = read("\n".join(map(json.dumps, TURNS)))
    table = read("role,content\nuser,Hi\nassistant,Grüß dich", "chat.csv")
    assert [document.content for document in lines + table] == [Conversation(TURNS)] * 2


@pytest.mark.parametrize(
    "table",
    [
        'id,text\n1,"a, b; ""c""\nd"\n2,é\n',
        'Text\nid, text\n1, "a, b; ""c""\nd"\n2, é\n',
        'sep=;\nOur notes;\n;\nID; Text \n1;"a, b; ""c""\nd"\n;\n2;é;;\n',
        'text\tid\n"a, b; ""c""\nd"\t1\ntext\tid\n\t2\né\t3',
        'text\n"a, b; ""c""\nd"\n\né',
    ],
)
def test_a_table_as_spreadsheets_save_it(read, table):
    saved = table.replace("\n", "\r\n").encode("utf-16")
    assert [document.content for document in read(saved, "data.csv")] == ['a, b; "c"\nd', "é"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("id,text\n1,a\n2,b, c\n", "line 3: the row has 3 cells, and the header has 2"),
        ("id,text\n1,a\nb\n", "line 3: the row has 1 cells"),
        ('id,text\n1,"a\n2,b\n', "line 2: the quotes of the row that starts here do not match"),
        ("text,Text\na,b\n", "line 1: two columns are named 'text'"),
        ("kind,body\ntext,a\ntext,b\n", "line 2: .* only 'kind', 'body'"),
        ("id;body\n1;a\n", "line 2: .* only 'id', 'body'"),
        ("messages\n\"[{'role': 'user', 'content': 'a'}]\"", "line 2: the messages must be JSON"),
        ("text\n", "line 1: the file is empty"),
    ],
)
def test_a_fault_in_a_table_is_named_with_its_line(read, table, message):
    with pytest.raises(InputError, match=f"data.csv, {message}"):
        read(table, "data.csv")


def test_a_comma_is_text_in_a_table_of_one_column(read):
    assert read("text\na, b", "data.csv") == [Document("a, b", "line 2")]


def test_a_long_cell_of_a_named_column(read):
    assert read(f"id,Body\n1,{'a' * 200_000}", "data.csv", "body") == [Document("a" * 200_000, "line 2")]


def test_parquet_adds_no_argument_to_a_call_and_its_faults_are_named(read, tmp_path, monkeypatch):
    calls = [{"function": {"name": "f", "arguments": {name: 1}}} for name in "ab"]
    path = save([{"messages": [{"role": "assistant", "tool_calls": calls}]}], tmp_path / "calls.parquet")
    assert read_documents(path)[0].content.messages[0]["tool_calls"] == calls
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        read(path.read_bytes()[:-9], "cut.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match=r"pip install '\.\[parquet\]'"):
        read_documents(path)


def test_only_a_key_that_exists_is_suggested(cli, tmp_path):
    path = save([{"body": "a"}], tmp_path / "data.json")
    calibrating = cli("model=llama", "precision=int4", f"quantize.calibration={path}").stderr
    assert calibrating.rstrip().endswith("the column that is to be read 'text'.")
    assert "or set evaluate.field" in cli("model=llama", f"evaluate.data={path}").stderr


def test_messages_are_one_conversation_which_may_show_images(tmp_path, monkeypatch):
    shown = {"role": "user", "content": [{"type": "image", "image": "cat.png"}]}
    for document in (shown, [shown], {"messages": [shown], "tools": None}):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(json.dumps(document).encode())))
        assert read_conversation("-").images == ["cat.png"]
    with pytest.raises(InputError, match="holds 2 records"):
        read_conversation(str(save([WITH_TOOLS] * 2, tmp_path / "two.json")))
    with pytest.raises(InputError, match="--prompt-file"):
        read_conversation(__file__)
