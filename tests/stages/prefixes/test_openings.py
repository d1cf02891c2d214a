"""An opening's tokens start every prompt that has it, and reach as far as they can."""

import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stages.errors import InputError
from stages.lib.models.facts import TOKENIZER_FOLDER, ModelFacts
from stages.lib.models.text_facts import TextFacts
from stages.lib.runtime.text.codec import TextCodec
from stages.lib.runtime.text.conversation import Conversation
from stages.prefixes.openings import opening_tokens

TEXT = "You answer for the bookshop"
SYSTEM, USER, ANSWER = ({"role": role, "content": TEXT} for role in ("system", "user", "assistant"))
TOOLS = [{"type": "function", "function": {"name": "find"}}]
ONE_TURN = "[INST] {% for each in messages %}{{ each.content }}\n\n{% endfor %}[/INST]"
"""It ends no message with a token, and joins the system prompt to the user's text."""
texts = st.text(" \n.,:?1aest", min_size=1, max_size=6)


@pytest.fixture(scope="module")
def tokens_with(build, tmp_path_factory):
    """Gives a codec with another template, and a function from a record to its opening's tokens."""
    model = build("model=llama", "until=load").step("load").path

    def opened(template="own"):
        folder = shutil.copytree(model, tmp_path_factory.mktemp("model") / "model")
        if template != "own":
            facts = TextFacts.read(folder / TOKENIZER_FOLDER)
            replace(facts, templates={"default": template} if template else {}).write(
                folder / TOKENIZER_FOLDER
            )
        codec, ends = TextCodec(folder), ModelFacts.read(folder).stop_token_ids
        return codec, lambda record: opening_tokens(record, codec, ends)

    return opened


@pytest.mark.parametrize("template", ["own", ONE_TURN], ids=["own", "one turn"])
@pytest.mark.parametrize(
    ("record", "prompt", "end"),
    [
        ([SYSTEM], lambda x: Conversation([SYSTEM, USER | {"content": x}]), TEXT),
        ({"system": TEXT}, lambda x: Conversation([SYSTEM, USER | {"content": x}]), TEXT),
        ({"tools": TOOLS, "messages": []}, lambda x: Conversation([USER | {"content": x}], TOOLS), "find"),
        ([USER, ANSWER], lambda x: Conversation([USER, ANSWER, USER | {"content": x}]), TEXT),
        ([USER], lambda x: Conversation([USER]), TEXT),
        ([USER], lambda x: Conversation([USER, ANSWER, USER | {"content": x}]), TEXT),
        (f"{TEXT}\n", lambda x: Conversation([SYSTEM | {"content": f"{TEXT}\n{x}"}, USER]), TEXT[:-4]),
        (f"{TEXT}\n", lambda x: Conversation([SYSTEM, USER]), TEXT[:-4]),
        (
            {"messages": [SYSTEM, USER], "chat_template_kwargs": {"continue_final_message": True}},
            lambda x: Conversation([SYSTEM, USER | {"content": f"{TEXT} {x}"}]),
            TEXT,
        ),
    ],
)
def test_every_prompt_with_the_opening_starts_with_its_tokens(tokens_with, template, record, prompt, end):
    codec, tokens = tokens_with(template)
    ids = tokens(json.loads(json.dumps(record)))
    assert end in codec.decode(ids)

    @settings(max_examples=10)
    @given(texts)
    def check(text):
        assert codec.encode_chat(prompt(text))[:-1][: len(ids)] == ids

    check()


def test_without_a_template_a_text_is_the_start_of_a_raw_prompt(tokens_with):
    codec, tokens = tokens_with(None)
    ids = tokens(TEXT)
    assert (codec.encode(f"{TEXT}. Hi")[: len(ids)], TEXT[:-4] in codec.decode(ids)) == (ids, True)
    with pytest.raises(InputError, match="no chat template"):
        tokens([SYSTEM])


def test_a_template_that_writes_the_date_is_refused_unless_that_is_fixed(tokens_with):
    _, tokens = tokens_with("{{ date_string if date_string is defined else strftime_now('%d') }}" + ONE_TURN)
    with pytest.raises(InputError, match="today's date"):
        tokens([SYSTEM])
    assert tokens({"messages": [SYSTEM], "chat_template_kwargs": {"date_string": "1 May"}})
