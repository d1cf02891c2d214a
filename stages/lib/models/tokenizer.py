"""Asks transformers what it makes of a folder of tokenizer files."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers.models import BPE
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, ProcessorMixin, TokenizersBackend
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from stages.errors import InputError
from stages.lib.models.facts import TOKENIZER_FOLDER
from stages.lib.models.text_facts import TextFacts

AS_WRITTEN = "use_as_written"
"""We set this in a tokenizer_config.json of our own making, so that no class rebuilds the tokenizer."""
_READ_BY_EVERY_CLASS = ("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model")


def open_tokenizer(folder: Path, config: PreTrainedConfig | None = None, class_name: str = "") -> Any:
    """Return the tokenizer of the named class, or else the one that transformers chooses for the config."""
    if not any(any(folder.glob(name)) for name in ("*.model", "*vocab*", "token*", "tekken.json")):
        raise InputError("The checkpoint has no tokenizer files, so it cannot read text.")
    try:
        if class_name:
            tokenizer = tokenizer_class_from_name(class_name).from_pretrained(folder)  # type: ignore[union-attr]
        else:
            tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:  # tokenizers raises plain Exception.
        cause = " ".join(str(error).replace(str(folder), folder.name).split())[:400]
        raise InputError(f"The checkpoint's tokenizer does not load ({cause}).") from error
    # Without a vocabulary, transformers makes a tokenizer that drops every word.
    own = sorted(set(tokenizer.vocab_files_names.values()) - {"tokenizer_config.json"})
    if own and not any((folder / name).is_file() for name in (*own, *_READ_BY_EVERY_CLASS)):
        raise InputError(f"The checkpoint's tokenizer has no vocabulary: it lacks {' or '.join(own)}.")
    return tokenizer


def open_format_1(model: Path) -> Any:
    """Return the tokenizer of a load artifact that has only the checkpoint's own files."""
    config = (
        AutoConfig.from_pretrained(model, trust_remote_code=False) if any(model.glob("config.json")) else None
    )
    return open_tokenizer(model / TOKENIZER_FOLDER, config)


def class_as_written(folder: Path, config: PreTrainedConfig) -> str:
    """Return the class that leaves tokenizer.json as it is, if the one that transformers chooses is wrong.

    Llama's class would rebuild a byte-level tokenizer as SentencePiece, which loses spaces. DeepSeek's
    checkpoints are such. transformers sees to this for most model types, and here it holds for all.
    """
    with suppress(OSError, ValueError, AttributeError):  # transformers will name what is wrong.
        path = folder / "tokenizer_config.json"
        settings = json.loads(path.read_bytes()) if path.is_file() else {}
        if settings.get(AS_WRITTEN):
            return TokenizersBackend.__name__
        if (settings.get("tokenizer_class") or config.tokenizer_class).removesuffix(
            "Fast"
        ) == "LlamaTokenizer":
            written = json.loads((folder / "tokenizer.json").read_bytes())
            if '"ByteLevel"' in json.dumps([written.get("pre_tokenizer"), written.get("decoder")]):
                return TokenizersBackend.__name__
    return ""


def text_facts(tokenizer: Any, folder: Path) -> TextFacts:
    """Describe a tokenizer that `open_tokenizer` read from the folder."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    spared = isinstance(getattr(backend, "model", None), BPE) and not (
        tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
    )
    return TextFacts(
        tokenizer_class=type(tokenizer).__name__,
        size=len(tokenizer),
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        special_tokens=tokenizer.special_tokens_map,
        templates=_by_name(tokenizer.chat_template),
        image_templates=_by_name(_processor_template(folder)),
        response_template=own if isinstance(own := tokenizer.response_template, dict) else None,
        splits_special_tokens=bool(tokenizer.split_special_tokens),
        control_tokens=tuple(tokenizer.chat_control_tokens or ()),
        fill_token=str(fill) if (fill := getattr(tokenizer, "fill_token", None)) else None,
        cleans_up_spaces=bool(tokenizer.clean_up_tokenization_spaces) and not spared,
        gives_token_types="token_type_ids" in tokenizer.model_input_names,
    )


def _processor_template(folder: Path) -> Any:
    with suppress(OSError, ValueError, KeyError, TypeError):  # Text needs no processor, nor a sound one.
        return ProcessorMixin.get_processor_dict(folder)[0].get("chat_template")


def _by_name(templates: Any) -> dict[str, str]:
    named = templates if isinstance(templates, dict) else {"default": templates}
    return {name: source for name, source in named.items() if source and isinstance(source, str)}
