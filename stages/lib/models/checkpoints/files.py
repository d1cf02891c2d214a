"""Which files of a folder or repository make up its checkpoint."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints.documents import MAX_TABLE_BYTES, read_document
from stages.records import Record

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
MINIATURE = "miniature.json"
MODULES, MODULES_CONFIG = "modules.json", "config_sentence_transformers.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
"""These three are sentence-transformers'. Each further module that it lists has a folder like `2_Dense`."""
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
NO_ADAPTER = "false"
"""As `model.adapter`, this leaves out an adapter that lies beside the weights."""
TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "emoji.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "special_tokens_map.json",
    "spiece.model",
    "tekken.json",
    "tiktoken.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
)
VOCABULARY_FILES = frozenset(
    name for name in TOKENIZER_FILES if re.fullmatch(r"(tokenizer|tekken)\.json|vocab\..*|.*\.model", name)
)
TEMPLATE_FOLDER = "additional_chat_templates"
_NAMED_TEMPLATE = re.compile(rf"{TEMPLATE_FOLDER}/\w[\w.+ -]{{0,200}}\.jinja")
_SMALL_FILES = (
    *(CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG, MINIATURE, ADAPTER_CONFIG),
    *(MODULES, MODULES_CONFIG, TRANSFORMER_CONFIG),
)
_MODULE_CONFIG = re.compile(rf"\d{{1,3}}_\w{{1,100}}/{re.escape(CONFIG)}")
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# These are in transformers' order of preference.
_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_WEIGHT_SUFFIXES = (
    ".safetensors",
    ".bin",
    ".gguf",
    ".h5",
    ".msgpack",
    ".npz",
    ".onnx",
    ".pt",
    ".pth",
    ".ckpt",
)
_SHARD_NAME = re.compile(r"\w[\w.+ -]{0,200}\.(safetensors|bin)")
_GGUF_NAME = re.compile(r"(.*?)(?:-(\d{5})-of-(\d{5}))?(\.gguf)", re.IGNORECASE | re.DOTALL)
_BESIDE_GGUF_MODELS = re.compile(r"^\.|^mtp-|mmproj|imatrix", re.IGNORECASE)
"""Draft heads, vision towers and a quantiser's statistics are published as GGUF files too."""
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class MiniatureMarker(Record):
    """The file that marks a checkpoint as a miniature."""

    FILE = MINIATURE

    seed: int
    real_preset: str | None
    """The preset of the real model that the miniature stands in for."""


def select_files(
    where: str,
    present: Collection[str],
    fetch: Callable[[str], Path],
    *,
    gguf_file: str | None = None,
    as_adapter: bool = False,
) -> tuple[list[str], list[str]]:
    """Return the names of the small files, and of the weight files, among those `present`.

    Where there are both a model and an adapter, they are the model's unless `as_adapter` is set.
    A GGUF file holds its own config and tokenizer, so no small file counts with it.
    """
    if gguf_file:
        return [], _gguf_files(where, present, gguf_file)
    modules = sorted(filter(_MODULE_CONFIG.fullmatch, present)) if MODULES in present else []
    small = sorted(name for name in present if name in _SMALL_FILES or is_tokenizer_file(name)) + modules
    entry = next((name for name in _ENTRY_POINTS if name in present), None)
    if as_adapter or (entry is None and ADAPTER_CONFIG in present):
        of_base = (CONFIG, MODELOPT_CONFIG, MINIATURE)
        return [name for name in small if name not in of_base], [_adapter_weights(where, present)]
    if entry is None:
        if only := _only_gguf_model(where, present):
            return [], _gguf_files(where, present, only)
        _refuse_other_weights(where, present)
    if CONFIG not in present:
        raise InputError(
            f"{where} has no {CONFIG}. "
            + _inner_folders(present, "model.subfolder", CONFIG, ADAPTER_CONFIG)
            + "Give the folder or Hub id of a transformers checkpoint."
        )
    if entry is None:
        return small, []
    added = [name for config in modules for name in _module_weights(config.removesuffix(CONFIG), present)]
    if not entry.endswith(".json"):
        return small, [entry, *added]
    return [*small, entry], [*_shards(where, fetch(entry), present), *added]


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def portable_name(name: str) -> str:
    """Return the name that a weight file has in keys and indices. A GGUF file's own name means nothing."""
    parts = _GGUF_NAME.fullmatch(name)
    return f"{int(parts[2] or 1)}.gguf" if parts else name


def _gguf_models(present: Collection[str]) -> list[str]:
    """Return the first file of each model. If that is absent, another stands for it."""
    models: dict[tuple[str, str | None], str] = {}
    for name in sorted(present):
        if (parts := _GGUF_NAME.fullmatch(name)) and not _BESIDE_GGUF_MODELS.search(name.rpartition("/")[2]):
            models.setdefault((parts[1], parts[3]), name)
    return list(models.values())


def _only_gguf_model(where: str, present: Collection[str]) -> str | None:
    """Return the GGUF file that is meant where none is named, or None if there is none to choose."""
    models = _gguf_models(present)
    at_top = [name for name in models if "/" not in name]
    if not at_top and (not models or any(name.endswith(CONFIG) for name in present)):
        return None
    if len(models) > 1 or not at_top:
        raise InputError(f"{where} holds GGUF files. {_gguf_choices(models)}")
    return models[0]


def _gguf_choices(models: list[str]) -> str:
    listed = ", ".join(models[:40]) + ", ..." * (len(models) > 40)
    return f"Choose one with model.gguf_file=NAME: {listed}." if models else "It holds no model in GGUF."


def _gguf_files(where: str, present: Collection[str], name: str) -> list[str]:
    """Return a GGUF file, or all those of the split model that it belongs to."""
    if name not in present or not (parts := _GGUF_NAME.fullmatch(name)):
        raise InputError(f"{where} has no GGUF file {name[:200]}. {_gguf_choices(_gguf_models(present))}")
    stem, _, count, suffix = parts.groups()
    names = [f"{stem}-{number + 1:05}-of-{count}{suffix}" for number in range(int(count or 0))] or [name]
    if absent := [name for name in names if name not in present]:
        raise InputError(
            f"{where} lacks {absent[0]} ({len(absent)} of the model's {len(names)} files are absent). "
            "Download them all into one folder."
        )
    return names


def _module_weights(folder: str, present: Collection[str]) -> list[str]:
    return [folder + name for name in MODULE_WEIGHTS if folder + name in present][:1]


def is_tokenizer_file(name: str) -> bool:
    return name in TOKENIZER_FILES or _NAMED_TEMPLATE.fullmatch(name) is not None


def refuse_lfs_pointer(path: Path) -> None:
    """Raise if the file is the placeholder that Git leaves when LFS has not fetched it."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(
                f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
            )


def _adapter_weights(where: str, present: Collection[str]) -> str:
    if ADAPTER_CONFIG not in present:
        raise InputError(
            f"{where} has no {ADAPTER_CONFIG}. "
            + _inner_folders(present, "model.adapter_subfolder", ADAPTER_CONFIG)
            + "Give the folder or Hub id of a PEFT adapter."
        )
    if found := next((name for name in ADAPTER_WEIGHTS if name in present), None):
        return found
    raise InputError(
        f"{where} holds a PEFT adapter's config, but not its {ADAPTER_WEIGHTS[0]}. Save or download it again."
    )


def _inner_folders(present: Collection[str], key: str, *configs: str) -> str:
    """Return a sentence on the subfolders that hold one of these files, or nothing if none does."""
    folders = sorted({folder for folder, _, name in (n.rpartition("/") for n in present) if name in configs})
    return f"For one of its subfolders ({', '.join(folders[:5])}), add {key}. " if folders else ""


def _refuse_other_weights(where: str, present: Collection[str]) -> None:
    others = sorted(
        name
        for name in present
        if name.endswith(_WEIGHT_SUFFIXES) and name != "training_args.bin" and "/" not in name
    )
    if others:
        raise UnsupportedError(
            f"{where} has {others[0]}, but no weights in an accepted format. Those are model.safetensors, "
            "pytorch_model.bin, shards of either with their .index.json, and a language model in GGUF."
        )


def _shards(where: str, index: Path, present: Collection[str]) -> list[str]:
    refuse_lfs_pointer(index)
    weight_map = read_document(index, MAX_TABLE_BYTES).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{index} has no weight_map. Download it again.")
    shards = sorted({str(name) for name in weight_map.values()})
    for name in shards:
        if not _SHARD_NAME.fullmatch(name):
            raise InputError(
                f"{index} lists the shard {name[:200]!r}. A shard must be a .safetensors or .bin file "
                "that lies beside the index."
            )
    if absent := [name for name in shards if name not in present]:
        raise InputError(
            f"{where} lacks {absent[0]}, which {index.name} lists ({len(absent)} of {len(shards)} shards "
            "are absent). Download the checkpoint again."
        )
    return shards
