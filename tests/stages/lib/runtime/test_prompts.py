from dataclasses import replace

import pytest
from PIL import Image

from stages.errors import InputError
from stages.lib.runtime.prompts import check_prompts, images_of, listed, new_token_budget, tokenize
from stages.lib.runtime.text.codec import TextCodec
from stages.lib.runtime.text.conversation import Conversation
from stages.lib.runtime.vision.pictures import Picture


def pictures(facts, *grids):
    return [
        Picture([facts.vision.image_token_id] * facts.vision.tokens(grid), [None], grid) for grid in grids
    ]


def check(model, prompts, **changes):
    settings = {"images": (), "image_sizes": [[64, 96]], "chat": False, "ctx_len": 16, "max_new_tokens": None}
    check_prompts(model, prompts, **settings | changes)


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (96, 64)).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ("", "is empty"),
        ([[]], "is empty"),
        ([], "list of prompts"),
        ([1, 2], "list of prompts"),
        (None, "list of prompts"),
        (b"Hi", "list of prompts"),
        ([None], "neither a text"),
        ([b"Hi"], "neither a text"),
        ({"role": "user", "content": "Hi"}, "need the chat template"),
        ([[1, 512]], "id 512.*0 to 511"),
        ([[-1]], "id -1"),
        ([[1.5]], "id 1.5"),
        ([[1], [1] * 16], "16 tokens.*ctx_len=17"),
    ],
)
def test_bad_prompts_are_refused_before_a_build(model, prompts, message):
    with pytest.raises(InputError, match=message):
        check(model, prompts)


def test_a_message_or_a_list_of_them_is_one_conversation():
    hi, brief = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}
    assert listed(hi) == listed([hi]) == listed(Conversation([hi])) == [Conversation([hi])]
    assert listed([[brief, hi], "Hi", [1]]) == [Conversation([brief, hi]), "Hi", [1]]
    options = {"tools": [{"name": "f"}], "template_arguments": {"enable_thinking": False}}
    assert listed(["Hi", [hi]], system="Be brief.", **options) == [Conversation([brief, hi], **options)] * 2
    for prompts, message in (([brief, hi], "only one"), ([[1]], "Token ids take no")):
        with pytest.raises(InputError, match=message):
            listed(prompts, system="Be brief.")


def test_images_stand_where_their_messages_have_them(model, facts):
    later = {"role": "user", "content": ["And", {"type": "image", "image": "own"}, {"type": "image"}]}
    prompt = Conversation([{"role": "system", "content": "S"}, {"role": "user", "content": "Why?"}, later])
    assert images_of(prompt, ["marked", "extra"]) == ["extra", "own", "marked"]
    codec = TextCodec(model)
    one, two, three = (f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in (1, 2, 3))
    turns = ["system\nS", f"user\n{one}Why?", f"user\nAnd{two}{three}"]
    text = "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    assert tokenize(
        prompt, codec, facts, pictures(facts, (2, 2), (2, 4), (2, 6)), chat=True
    ).tolist() == codec.encode(text)
    with pytest.raises(InputError, match="image part with no image"):
        images_of(prompt, [])


def test_an_images_tokens_count_against_the_context(model, facts, photo):
    prompt = [[facts.vision.image_token_id, *[1] * 9]]
    check(model, prompt, images=[photo])
    with pytest.raises(InputError, match="15 tokens, and with 2 new"):
        check(model, prompt, images=[photo], max_new_tokens=2)


def test_a_text_only_build_refuses_an_image(model_copy, facts, photo):
    replace(facts, vision=None).write(model_copy)
    with pytest.raises(InputError, match="text only"):
        check(model_copy, "Hello", images=[photo])


def test_the_default_budget_shrinks_to_the_room_left():
    assert [new_token_budget(10, ctx_len, None) for ctx_len in (11, 100, 4096)] == [1, 90, 256]
    with pytest.raises(InputError, match="1 or more"):
        new_token_budget(10, 100, 0)


@pytest.mark.parametrize("chat", [True, False])
def test_each_image_gets_its_run_of_placeholders(model, facts, chat):
    codec = TextCodec(model)
    text = "".join(f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in (6, 4)) + "Why?"
    text = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" if chat else text
    expected = codec.encode(text)
    for prompt in ("Why?", expected):
        assert tokenize(prompt, codec, facts, pictures(facts, (4, 6), (4, 4)), chat=chat).tolist() == expected


@pytest.mark.parametrize("pattern", ["tt", "iii", "iitii"])
def test_token_ids_must_hold_the_images_placeholders(model, facts, pattern):
    ids = [facts.vision.image_token_id if kind == "i" else 1 for kind in pattern]
    with pytest.raises(InputError, match="runs of 4"):
        tokenize(ids, TextCodec(model), facts, pictures(facts, (4, 4)), chat=False)
