"""A GGUF file's tokenizer gives the ids of the one that it was made from."""

import io
import json

import pytest
import sentencepiece
from tokenizers import Tokenizer
from transformers import AutoTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer

from stages.lib.models.text_facts import VOCABULARY_FILE, TextFacts
from tests.support.gguf_files import VARIED_TEXTS, converted

KEY = "tokenizer.ggml."


def resolved(loaded):
    return Tokenizer.from_file(str(loaded.folder / "tokenizer" / VOCABULARY_FILE))


def assert_same_ids(ours, theirs, texts):
    for text in texts:
        assert (ids := ours.encode(text).ids) == theirs.encode(text), text
        assert ours.decode(ids, skip_special_tokens=False) == theirs.decode(ids), text


@pytest.mark.parametrize(("name", "kind"), [("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer)])
def test_qwens_split_and_normalise_as_their_classes_do(name, kind, miniature, load, tmp_path):
    """Qwen2's architecture makes transformers prefer its own class, which must not decide."""
    theirs = kind().train_new_from_iterator(
        VARIED_TEXTS * 2, 450, new_special_tokens=["<|im_end|>"], show_progress=False
    )
    theirs.add_tokens(["<think>"])
    theirs.chat_template = "{{ messages }}"
    theirs.save_pretrained(folder := miniature("qwen2"))
    ours = resolved(load(converted(folder, name).write(tmp_path / "model.gguf")))
    assert_same_ids(ours, theirs, VARIED_TEXTS)
    assert ours.get_vocab() == theirs.get_vocab()
    assert ours.decode(ours.encode("<think>a<|im_end|>").ids) == "<think>a"


@pytest.mark.parametrize("has_scores", [True, False])
def test_sentencepiece_gives_the_ids_of_its_model_file(has_scores, contents, load, tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(VARIED_TEXTS[:6]),
        model_writer=model,
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    pieces, ids = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()), range(420)
    contents.metadata = {key: x for key, x in contents.metadata.items() if not key.startswith(KEY)} | {
        f"{KEY}model": "llama",
        f"{KEY}tokens": [pieces.id_to_piece(index) for index in ids],
        f"{KEY}scores": [pieces.get_score(index) if has_scores else -1000.0 for index in ids],
        f"{KEY}token_type": [2, 3, 3] + [6 if pieces.is_byte(index) else 1 for index in ids[3:]],
        f"{KEY}bos_token_id": 1,
        f"{KEY}eos_token_id": 2,
    }
    loaded = load(contents.write(tmp_path / "model.gguf"))
    assert_same_ids(resolved(loaded), AutoTokenizer.from_pretrained(tmp_path), VARIED_TEXTS)
    assert resolved(loaded).encode(VARIED_TEXTS[0]).ids == [1, *pieces.encode(VARIED_TEXTS[0])]
    assert loaded.facts.stop_token_ids == (2,)


def test_llama_3_takes_whole_words_and_begins_with_bos_unless_the_file_says_not(contents, load, tmp_path):
    contents.metadata |= {f"{KEY}pre": "llama-bpe", f"{KEY}bos_token_id": 506}
    contents.metadata[f"{KEY}tokens"][511], contents.metadata[f"{KEY}token_type"][511] = "123", 1
    assert resolved(load(contents.write(tmp_path / "model.gguf"))).encode("123123").ids == [506, 511, 511]
    contents.metadata |= {f"{KEY}add_bos_token": False, f"{KEY}add_eos_token": True}
    assert resolved(load(contents.write(tmp_path / "model.gguf"))).encode("123").ids == [511, 507]


def test_templates_stop_tokens_and_sampling_come_from_the_metadata(contents, load, tmp_path):
    contents.metadata |= {
        "tokenizer.chat_template.tool_use": "{{ tools }}",
        "tokenizer.chat_templates": ["tool_use"],
        f"{KEY}eot_token_id": 509,
        "general.sampling.temp": 0.6,
        "general.sampling.penalty_repeat": 1.05,
    }
    loaded = load(contents.write(tmp_path / "model.gguf"))
    templates = {"default": contents.metadata["tokenizer.chat_template"], "tool_use": "{{ tools }}"}
    assert TextFacts.read(loaded.folder / "tokenizer").templates == templates
    assert loaded.facts.stop_token_ids == (505, 507, 509)
    settings = json.loads((loaded.folder / "generation_config.json").read_bytes())
    assert settings.items() >= {"do_sample": True, "temperature": 0.6, "repetition_penalty": 1.05}.items()
