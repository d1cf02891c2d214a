import json

import pytest
from hypothesis import given, settings, strategies
from tokenizers import Tokenizer, decoders, models

from stages.errors import InputError
from stages.lib.runtime.text import TextCodec, TextStream


@pytest.fixture(scope="module")
def codec(model):
    return TextCodec(model)


def with_template(model, template):
    path = model / "tokenizer" / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": template}))
    return TextCodec(model)


def streamed(decode, ids):
    pieces = []
    stream = TextStream(decode, pieces.append)
    for token in ids:
        stream.push(token)
    stream.flush()
    return pieces


@pytest.mark.parametrize("images", [0, 2])
def test_a_prompt_becomes_one_user_turn_that_awaits_its_answer(codec, images):
    pictures = "<|vision_start|><|image_pad|><|vision_end|>" * images
    turn = f"<|im_start|>user\n{pictures}{{{{ 1 + 1 }}}}?<|im_end|>\n<|im_start|>assistant\n"
    assert codec.encode_chat("{{ 1 + 1 }}?", images) == codec.encode(turn)


def test_a_checkpoint_may_have_no_template(model_copy):
    assert with_template(model_copy, None).encode_chat("Hello", 0) is None


@pytest.mark.parametrize("template", ["{{ raise_exception('No') }}", "{% if %}", "{{ 1 / 0 }}"])
def test_a_template_that_fails_can_be_skipped(model_copy, template):
    with pytest.raises(InputError, match="--no-chat"):
        with_template(model_copy, template).encode_chat("Hello", 0)


def test_bytes_that_are_not_text_are_refused(codec):
    with pytest.raises(InputError, match="UTF-8"):
        codec.encode(b"caf\xe9".decode(errors="surrogateescape"))


def test_token_ids_need_no_tokenizer(tmp_path):
    codec = TextCodec(tmp_path)
    assert codec.decoder()([1, 2]) == ""
    with pytest.raises(InputError, match=r"no tokenizer files.*--token-ids"):
        codec.encode("Hello")


def test_a_damaged_tokenizer_is_named(model_copy):
    (model_copy / "tokenizer" / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="tokenizer does not load"):
        TextCodec(model_copy).encode("Hello")


@given(strategies.text(max_size=30))
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
def test_streamed_pieces_add_up_to_the_text(codec, text):
    ids = codec.encode(text)
    assert "".join(streamed(codec.decoder(), ids)) == text


def test_a_character_is_held_until_it_is_whole_and_stop_tokens_are_not_shown(model, codec):
    assert streamed(TextCodec(model).decoder(), codec.encode("A\N{SNOWMAN}B<|im_end|>")) == [
        "A",
        "\N{SNOWMAN}",
        "B",
    ]


def test_spaces_survive_a_tokenizer_that_drops_the_first():
    tokenizer = Tokenizer(models.WordLevel({"\u2581one": 0, "\u2581two": 1}))
    tokenizer.decoder = decoders.Metaspace()
    assert streamed(tokenizer.decode, [0, 1, 0]) == ["one", " two", " one"]
