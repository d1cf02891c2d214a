"""Small tokenizers in each of the layouts that checkpoints have. Each function writes one into a folder."""

import base64
import io
from functools import cache
from pathlib import Path
from tempfile import mkdtemp

import sentencepiece
from tokenizers import Tokenizer

from stages.lib.models.checkpoints.opening import open_checkpoint
from stages.lib.models.miniatures import write_tokenizer as write_miniature_tokenizer
from stages.lib.probes import prose
from stages.lib.runtime.text.codec import TextCodec
from stages.load.tokenizer import write_tokenizer
from stages.progress import Progress
from tests.support.checkpoints import Memo, edit_config, edit_json, read_config, write_config

LLAMA_2_TEMPLATE = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content | trim }} [/INST]{% endfor %}"


def new_checkpoint(parent, layout, **settings):
    """A checkpoint without weights, with these changes to its tokenizer_config.json."""
    folder = write_config(Path(mkdtemp(dir=parent)), {"model_type": "llama"})
    layout(folder)
    return configure(folder, **settings) if settings else folder


def stored(folder):
    """The codec of what the load stage stores for a checkpoint."""
    out = Path(mkdtemp(dir=folder.parent))
    checkpoint = open_checkpoint(str(folder), None, Memo(), Progress())
    write_tokenizer(out / "tokenizer", checkpoint, read_config(folder), Progress())
    return TextCodec(out)


def configure(folder, **settings):
    edit_json(folder / "tokenizer_config.json", **settings)
    return folder


def byte_level(folder):
    write_miniature_tokenizer(folder, {"model_type": "llama"})


def only_tokenizer_json(folder):
    byte_level(folder)
    (folder / "tokenizer_config.json").unlink()


def padded_and_truncated(folder):
    byte_level(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding(length=64, pad_id=505, pad_token="<|endoftext|>")
    tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))


def tokens_added_in_the_config(folder):
    byte_level(folder)
    added = {"512": {"content": "<think>", "special": False}, "513": {"content": "<end>", "special": True}}
    configure(folder, added_tokens_decoder=added, eos_token="<end>")


def special_tokens_split(folder):
    byte_level(folder)
    configure(folder, split_special_tokens=True)


def vocab_and_merges(folder):
    only_tokenizer_json(folder)
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "added_tokens.json").write_text('{"<think>": 512}')
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<|im_end|>"}')
    configure(folder, tokenizer_class="Qwen2Tokenizer")


def class_in_the_models_config(folder):
    vocab_and_merges(folder)
    (folder / "tokenizer_config.json").unlink()
    edit_config(folder, tokenizer_class="GPT2Tokenizer")


def only_sentencepiece(folder):
    (folder / "tokenizer.model").write_bytes(_sentencepiece("bpe"))


def llama_2(folder):
    only_sentencepiece(folder)
    configure(folder, tokenizer_class="LlamaTokenizer", add_bos_token=True, chat_template=LLAMA_2_TEMPLATE)


def code_llama(folder):
    only_sentencepiece(folder)
    configure(folder, tokenizer_class="CodeLlamaTokenizer")


def unigram(folder):
    (folder / "spiece.model").write_bytes(_sentencepiece("unigram"))
    configure(folder, tokenizer_class="T5Tokenizer", extra_ids=0, clean_up_tokenization_spaces=True)


def word_pieces(folder):
    letters = "abcdefghijklmnopqrstuvwxyz"
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    (folder / "vocab.txt").write_text("\n".join([*special, *".,?!'", *letters, *(f"##{c}" for c in letters)]))
    configure(folder, tokenizer_class="BertTokenizer", clean_up_tokenization_spaces=True)


def tiktoken(folder):
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the"]
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tokenizer.model").write_text("".join(lines))
    configure(folder, tokenizer_class="PreTrainedTokenizerFast", eos_token="<|im_end|>")


def written_in_python(folder):
    configure(folder, tokenizer_class="ByT5Tokenizer")


LAYOUTS = (
    byte_level,
    only_tokenizer_json,
    padded_and_truncated,
    tokens_added_in_the_config,
    special_tokens_split,
    vocab_and_merges,
    class_in_the_models_config,
    only_sentencepiece,
    llama_2,
    code_llama,
    unigram,
    word_pieces,
    tiktoken,
    written_in_python,
)


@cache
def _sentencepiece(kind):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(f"{prose.ESSAY}. the sky is blue".split(". ")),
        model_writer=model,
        model_type=kind,
        vocab_size=400 if kind == "bpe" else 100,
        byte_fallback=kind == "bpe",
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()
