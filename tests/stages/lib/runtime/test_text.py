"""The runtime's ids and text are transformers' own, whatever the layout of the tokenizer."""

import json
import random

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from stages.errors import InputError
from stages.lib.runtime.prompts import answer_readers
from stages.lib.runtime.text.codec import TextCodec
from stages.lib.runtime.text.conversation import Conversation
from tests.support import tokenizer_layouts as layouts
from tests.support.checkpoints import edit_config
from tests.support.tokenizer_layouts import new_checkpoint, stored

TEXTS = [
    "the sky is blue , is n't it ? It 's !",
    "  two  spaces\n\ttab 12345 ",
    "cafe\u0301 \N{SNOWMAN} 模型 \N{ROCKET}",
    "<think>a<|im_end|>b</s> c<end>",
    "def f(<FILL_ME>): pass",
    "",
]


@pytest.fixture(scope="module", params=layouts.LAYOUTS, ids=lambda layout: layout.__name__)
def both(request, tmp_path_factory):
    folder = new_checkpoint(tmp_path_factory.mktemp("tokenizer"), request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", "")
        return stored(folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def llama_2(tmp_path_factory):
    return stored(new_checkpoint(tmp_path_factory.mktemp("tokenizer"), layouts.llama_2))


def pieces(stream, ids):
    return [piece for piece in [*map(stream.push, ids), stream.flush()] if piece]


def test_ids_text_and_the_stop_token_are_transformers_own(both):
    codec, tokenizer = both
    for text in TEXTS:
        assert (ids := codec.encode(text)) == tokenizer.encode(text)
        assert codec.decode(ids) == tokenizer.decode(ids, skip_special_tokens=True)
    assert len(codec.encode(TEXTS[0])) > 10
    assert codec.facts.eos_token_id == tokenizer.eos_token_id


def test_a_stream_adds_up_to_transformers_text_wherever_it_is_cut(both):
    codec, tokenizer = both
    ids, chance = [token for text in TEXTS for token in codec.encode(text)], random.Random(0)
    runs = [ids[:end] for end in range(0, len(ids), 3)]
    runs += [chance.choices(pool, k=12) for pool in (ids, range(len(tokenizer))) for _ in range(30)]
    for run in runs:
        assert "".join(pieces(codec.stream(), run)) == tokenizer.decode(run, skip_special_tokens=True)


@pytest.mark.parametrize("layout", [layouts.byte_level, layouts.llama_2])
def test_a_character_is_held_until_it_is_whole_and_its_tokens_have_their_bytes(layout, tmp_path):
    codec = stored(new_checkpoint(tmp_path, layout))
    start, ids = codec.encode("the"), codec.encode("the \N{SNOWMAN} sky")
    rest = ids[len(start) :]
    shown = pieces(codec.stream(start), [*rest, codec.facts.eos_token_id, 10**6])
    assert "".join(shown) == " \N{SNOWMAN} sky" and len(shown) > 2
    assert b"".join(map(codec.token_bytes, rest)) == " \N{SNOWMAN} sky".encode()
    assert codec.token_bytes(codec.facts.eos_token_id).decode() == codec.facts.special_tokens["eos_token"]


def test_a_continuation_keeps_its_first_space_and_a_reply_has_none(llama_2):
    prompt = llama_2.encode("the")
    answer = llama_2.encode("the sky is blue")[len(prompt) :]

    def text(given, chat):
        return "".join(pieces(answer_readers(given, prompt, llama_2, chat=chat)[0], answer))

    assert text("the", False) == text(prompt, True) == " sky is blue"
    assert text("the", True) == "sky is blue"


def test_a_rendered_turn_gets_no_second_bos(llama_2):
    turn = Conversation([{"role": "user", "content": "Hi"}])
    ids = llama_2.encode(llama_2.render(turn))
    assert ids == llama_2.encode_chat(turn) and ids.count(1) == 1
    assert llama_2.encode("Hi")[0] == 1


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_a_byte_level_tokenizer_that_names_llamas_class_is_used_as_written(model_type, tmp_path):
    folder = new_checkpoint(tmp_path, layouts.byte_level, tokenizer_class="LlamaTokenizerFast")
    codec, written = (
        stored(edit_config(folder, model_type=model_type)),
        Tokenizer.from_file(f"{folder}/tokenizer.json"),
    )
    for text in TEXTS[:3]:
        assert codec.encode(text) == written.encode(text).ids
        assert codec.decode(codec.encode(text)) == text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no tokenizer files"),
        ({"tokenizer_config.json": json.dumps({"tokenizer_class": "LlamaTokenizer"})}, "no vocabulary"),
        ({"tokenizer.json": "{"}, "tokenizer does not load"),
    ],
)
def test_without_a_tokenizer_that_works_text_is_refused_and_ids_are_not(files, message, tmp_path):
    folder = new_checkpoint(
        tmp_path, lambda at: [(at / name).write_text(text) for name, text in files.items()]
    )
    codec = stored(folder)
    assert codec.decode([1, 2]) == "" and pieces(codec.stream([1]), [1, 2]) == []
    with pytest.raises(InputError, match=f"{message}.*--token-ids"):
        codec.encode("Hello")


def test_bytes_that_are_not_text_are_refused(llama_2):
    with pytest.raises(InputError, match="UTF-8"):
        llama_2.encode(b"caf\xe9".decode(errors="surrogateescape"))


def test_format_1_has_only_the_checkpoints_files_and_gives_the_same(tmp_path):
    folder = new_checkpoint(tmp_path, layouts.padded_and_truncated)
    new, turn = stored(folder), Conversation([{"role": "user", "content": TEXTS[2]}])
    (folder / "config.json").rename(tmp_path / "config.json")
    folder.rename(tmp_path / "tokenizer")
    ids, old = new.encode_chat(turn), TextCodec(tmp_path)
    assert (old.decode(ids), old.encode_chat(turn)) == (new.decode(ids), ids)
