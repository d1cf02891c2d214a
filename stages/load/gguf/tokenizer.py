"""Makes transformers' tokenizer and generation settings of a GGUF file's metadata.

The file holds the vocabulary, but only a name for the way in which text is prepared and split into words.
"""

import json
from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import LlamaTokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from stages.lib.models.checkpoints.files import GENERATION_CONFIG
from stages.lib.models.config import one_line
from stages.lib.models.tokenizer import AS_WRITTEN
from stages.load.gguf.header import Header


@dataclass(frozen=True)
class _ByteLevel:
    """What the name of a byte-level pre-tokenizer implies, beside transformers' pattern for its words."""

    splits_digits: bool = False
    ignores_merges: bool = False
    """Whether a word that is in the vocabulary is one token, whatever the merges would make of it."""
    adds_bos: bool = False
    composes: bool = False
    """Whether text is normalised to NFC."""


_PRE_TOKENIZERS = {
    "gpt-2": _ByteLevel(),
    "smollm": _ByteLevel(splits_digits=True),
    "smaug-bpe": _ByteLevel(),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _ByteLevel(ignores_merges=True, adds_bos=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen", "qwen35"), _ByteLevel(composes=True)),
}
_KEY = "tokenizer.ggml."
_UNSUPPORTED = (
    "normalizer.lowercase",
    "normalizer.strip_accents",
    "precompiled_charsmap",
    "remove_extra_whitespaces",
    "suppress_tokens",
)
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_STOP_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
"""The converter records only one of a model's stop tokens, so llama.cpp knows the others by their text."""
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def text_files(header: Header) -> dict[str, dict[str, Any]]:
    """Return the documents that transformers would have saved, by the names of their files."""
    if (model := header.get(f"{_KEY}model", str, "none")) in ("none", "no_vocab"):
        return {}
    if model not in ("gpt2", "llama"):
        raise header.unsupported(f"a tokenizer of the kind {model!r:.60}")
    for key in _UNSUPPORTED:
        if header.metadata.get(_KEY + key):
            raise header.unsupported(f"the setting {_KEY}{key}")
    vocabulary = _Vocabulary(header)
    tokenizer, adds_bos = (
        _byte_level(header, vocabulary) if model == "gpt2" else _sentencepiece(header, vocabulary)
    )
    if header.get(f"{_KEY}normalizer.nfc", bool, False):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(vocabulary.added())
    tokenizer.post_processor = _post_processor(header, vocabulary, adds_bos)
    settings = {
        "tokenizer_class": "TokenizersBackend",
        AS_WRITTEN: True,
        "clean_up_tokenization_spaces": False,
        **{name: token for name, role in _NAMED_TOKENS.items() if (token := vocabulary.named(role))},
        **_templates(header),
    }
    return {
        "tokenizer.json": json.loads(tokenizer.to_str()),
        "tokenizer_config.json": settings,
        GENERATION_CONFIG: {"eos_token_id": vocabulary.stop_ids(), **_sampling(header)},
    }


class _Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header, self._tokens = header, header.get(f"{_KEY}tokens", list[str])
        self.types: list[int] = header.get(
            f"{_KEY}token_type", list[int], [TokenType.NORMAL] * len(self._tokens)
        )
        if not len(self.types) == len(self._tokens) == len(set(self._tokens)):
            raise header.damaged("its tokens repeat, or are not as many as their types")
        # The converter fills the vocabulary up to the embedding's rows.
        while self._tokens and self._tokens[-1] == f"[PAD{len(self._tokens) - 1}]":
            self._tokens.pop()
        self.ids = {token: index for index, token in enumerate(self._tokens)}

    def of_type(self, *types: TokenType) -> list[str]:
        return [token for token, own in zip(self._tokens, self.types, strict=False) if own in types]

    def added(self) -> list[AddedToken]:
        """Return the tokens that are found in a text before it is split into words."""
        special = self.of_type(TokenType.CONTROL, TokenType.UNKNOWN)
        return [
            *(AddedToken(token, normalized=False, special=True) for token in special),
            *(AddedToken(token, normalized=False) for token in self.of_type(TokenType.USER_DEFINED)),
        ]

    def named(self, role: str) -> str | None:
        """Return the token that has a role such as `bos`. As in llama.cpp, an id out of range names none."""
        index = self._header.get(f"{_KEY}{role}_token_id", int, -1)
        return self._tokens[index] if 0 <= index < len(self._tokens) else None

    def stop_ids(self) -> list[int]:
        tokens = {*map(self.named, ("eos", "eot", "eom")), *_STOP_TOKENS}
        return sorted(self.ids[token] for token in tokens if token in self.ids)


def _byte_level(header: Header, vocabulary: _Vocabulary) -> tuple[Tokenizer, bool]:
    """Return the tokenizer, and whether it begins a text with BOS where the file does not say."""
    if (name := header.get(f"{_KEY}pre", str, "default")) not in _PRE_TOKENIZERS:
        raise header.unsupported(
            f"the pre-tokenizer {name!r:.60}",
            f"Those that are: {', '.join(_PRE_TOKENIZERS)}. Use a newer file, or the original checkpoint.",
        )
    own, pattern = _PRE_TOKENIZERS[name], GGUF_PRE_TOKENIZER_SPLITS.get(name)
    merges: list[Any] = [tuple(merge.split(" ")) for merge in header.get(f"{_KEY}merges", list[str])]
    try:
        tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, ignore_merges=own.ignores_merges))
    except Exception as error:  # tokenizers raises plain Exception.
        raise header.damaged(f"its merges do not fit its tokens ({one_line(error)})") from error
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if own.splits_digits else []
    steps += [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    prefix = header.get(f"{_KEY}add_space_prefix", bool, False) and not pattern
    steps += [pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=not pattern)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if own.composes:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer, own.adds_bos


def _sentencepiece(header: Header, vocabulary: _Vocabulary) -> tuple[Tokenizer, bool]:
    """Return the tokenizer as transformers makes it of a SentencePiece model, which begins texts with BOS."""
    scores: list[float] = header.get(f"{_KEY}scores", list[float])
    if len(scores) != len(vocabulary.types):
        raise header.damaged("its tokens are not as many as their scores")
    ids = {token: vocabulary.ids[token] for token in vocabulary.of_type(TokenType.NORMAL)}
    ranks = {token: scores[index] for token, index in ids.items()}
    if len(set(ranks.values())) == 1:  # A file that was converted from tokenizer.json has only their order.
        ranks = {token: -index for token, index in ids.items()}
    original = LlamaTokenizer(
        vocab=vocabulary.ids,
        merges=generate_merges(ids, ranks),
        add_prefix_space=header.get(f"{_KEY}add_space_prefix", bool, True),
        legacy=header.get(f"{_KEY}metaspace.prepend_scheme", str, "first") == "always",
        **dict.fromkeys(("bos_token", "eos_token", "unk_token")),
    )
    return original.backend_tokenizer, True


def _post_processor(header: Header, vocabulary: _Vocabulary, adds_bos: bool) -> Any:
    """Return what puts BOS before a text and EOS after it, as far as the file asks for them."""
    first, last = (
        [token]
        if header.get(f"{_KEY}add_{role}_token", bool, usual) and (token := vocabulary.named(role))
        else []
        for role, usual in (("bos", adds_bos), ("eos", False))
    )
    return processors.TemplateProcessing(
        single=[*first, "$A", *last],
        pair=[*first, "$A", *last, *first, "$B", *last],
        special_tokens=[(token, vocabulary.ids[token]) for token in (*first, *last)],
    )


def _templates(header: Header) -> dict[str, Any]:
    key = "tokenizer.chat_template"
    templates = [
        {"name": name.removeprefix(key).removeprefix(".") or "default", "template": header.get(name, str)}
        for name in header.metadata
        if name == key or name.startswith(f"{key}.")
    ]
    return {"chat_template": templates} if templates else {}


def _sampling(header: Header) -> dict[str, Any]:
    """The converter drops `do_sample`. llama.cpp always samples, so settings for it are meant to apply."""
    given = {name: header.metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
    settings = {name: value for name, value in given.items() if value is not None}
    if settings.keys() - {"repetition_penalty"}:
        settings["do_sample"] = settings.get("temperature") != 0
    return settings
