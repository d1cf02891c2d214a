"""Reads a checkpoint's settings as sentence-transformers does, in its older and its newer spelling.

Nothing that a checkpoint names is imported. A module or a setting that is not understood is refused.
"""

import json
from collections.abc import Collection
from dataclasses import replace
from typing import Any, TypeVar, get_args

from stages.errors import InputError, UnsupportedError
from stages.lib.models.checkpoints import files
from stages.lib.models.checkpoints.documents import MAX_TABLE_BYTES, read_document, read_text
from stages.lib.models.checkpoints.folder import Checkpoint
from stages.lib.uses.shared.settings import (
    Activation,
    Dense,
    Head,
    PoolingMode,
    ScoreActivation,
    Task,
    TextSettings,
)
from stages.progress import Progress
from stages.records import RecordError, decode

T = TypeVar("T")

_MOST_LABELS = 1 << 20
_NO_LIMIT = 1 << 24
"""transformers writes a huge `model_max_length` where a tokenizer has none."""
_OLDER_MODES: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TRANSFORMER_KEYS = (
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name"),
    *("processing_kwargs", "unpad_inputs"),
)
_VECTORS = ("sentence_embedding", "scores")
"""The names under which modules pass on one row for each text."""


class _Document:
    """One of the checkpoint's JSON objects, whose fields are checked as they are read. It may be absent."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.name, self.fields = name, fields

    def get(self, key: str, kind: type[T], default: Any = None) -> Any:
        if (value := self.fields.get(key)) is None:
            return default
        try:
            return decode(kind, value)
        except RecordError as error:
            raise InputError(f"{self.name} has a bad {key}: {error}. Correct it.") from error

    def count(self, key: str, default: int | None = None) -> Any:
        if (value := self.get(key, int, default)) is not None and value < 1:
            raise InputError(f"{self.name} has {key}={value}. Give 1 or more.")
        return value

    def choice(self, key: str, value: Any, known: Collection[str]) -> Any:
        if not isinstance(value, str) or value not in known:
            raise UnsupportedError(
                f"{self.name} has {key}={value!r:.100}, which is not one of {', '.join(known)}."
            )
        return value

    def activation(self, key: str, kind: Any = ScoreActivation) -> Any:
        path = self.get(key, str)
        name = path.rpartition(".")[2] if path and path.startswith("torch.") else path
        return path and self.choice(key, name, get_args(kind))

    def within(self, key: str) -> "_Document":
        return _Document(self.name, self.get(key, dict[str, Any], {}))

    def refuse_others(self, known: Collection[str]) -> None:
        if others := [key for key, value in self.fields.items() if value and key not in known]:
            raise UnsupportedError(f"{self.name} sets {others[0]!r:.100}, which is not supported. Remove it.")


class SettingsReader:
    def __init__(self, checkpoint: Checkpoint, progress: Progress) -> None:
        self._checkpoint, self._progress = checkpoint, progress
        self._config, self._model = self._read(files.CONFIG), self._read(files.MODULES_CONFIG)
        self.has_modules = files.MODULES in checkpoint.files
        self._transformer = self._read(files.TRANSFORMER_CONFIG if self.has_modules else "")

    def inferred_use(self) -> str | None:
        """Return the use that the checkpoint declares. A bare encoder does not say how it is pooled."""
        if not (self.has_modules or self._is_a("ForSequenceClassification")):
            return None
        head = self.head(scores=True)
        if head.pooling and self._model.get("model_type", str) != "CrossEncoder":
            return "embed"
        return "rerank" if head.score_count == 1 else "classify"

    def head(self, *, scores: bool) -> Head:
        """Return the head. A checkpoint that lists no modules gets the usual one for scores or vectors."""
        if self.has_modules:
            return self._listed_head()
        if not scores:
            is_causal = self._is_a("ForCausalLM") and self._config.get("is_causal", bool, True)
            return Head("feature-extraction", ("lasttoken" if is_causal else "mean",))
        if self._is_a("ForCausalLM"):
            return Head("text-generation", tokens=(self._token_id("yes"), self._token_id("no")))
        return Head("sequence-classification", labels=len(self._label_names()))

    def settings(self, head: Head, *, may_use_template: bool) -> TextSettings:
        model, transformer, tokenizer = self._model, self._transformer, self._read("tokenizer_config.json")
        processing = transformer.within("processing_kwargs")
        processing.refuse_others(["chat_template", "text"])
        (text := processing.within("text")).refuse_others(["max_length"])
        own_limit = tokenizer.get("model_max_length", float, _NO_LIMIT)
        limit = text.count("max_length") or transformer.count("max_seq_length") or own_limit
        if self.has_modules:
            has_template = "message" in transformer.within("modality_config").fields
        else:
            has_template = (
                "chat_template.jinja" in self._checkpoint.files or "chat_template" in tokenizer.fields
            )
            has_template &= may_use_template
        prompts = {name: text or "" for name, text in model.get("prompts", dict[str, str | None], {}).items()}
        default = model.get("default_prompt_name", str)
        return TextSettings(
            head,
            max_length=int(limit) if 0 < limit < _NO_LIMIT else None,
            cuts_start=tokenizer.get("truncation_side", str) == "left",
            lower_case=transformer.get("do_lower_case", bool, False),
            template=processing.within("chat_template").fields if has_template else None,
            prompts=prompts,
            default_prompt=prompts[model.choice("default_prompt_name", default, prompts)] if default else "",
            dimensions=model.count("truncate_dim"),
            label_names=self._label_names() if head.labels else (),
            problem_type=self._config.get("problem_type", str),
            score_activation=model.activation("activation_fn")
            or self._config.within("sentence_transformers").activation("activation_fn")
            or self._config.activation("sbert_ce_default_activation_function")
            or "Sigmoid",
        )

    def padding_token(self) -> dict[str, Any]:
        """Return the config's field by which a decoder's classifier finds a text's end, if it has that."""
        return {key: value for key, value in self._config.fields.items() if key == "pad_token_id"}

    def _listed_head(self) -> Head:
        (first, folder), *others = self._modules()
        if first != "Transformer" or folder:
            raise _lacking(first, f" in the folder {folder!r:.100}" if first == "Transformer" else "")
        transformer = self._transformer
        named = transformer.get("transformer_task", str, "feature-extraction")
        head = Head(transformer.choice("transformer_task", named, get_args(Task)))
        if head.task == "sequence-classification":
            head = replace(head, labels=len(self._label_names()))
        for kind, folder in others:
            head = self._with_module(head, kind, folder)
        if not (head.pooling or head.labels or head.tokens):
            needed = "Pooling" if head.task == "feature-extraction" else "LogitScore"
            raise UnsupportedError(f"{files.MODULES} lists no {needed} module, so a text gets no single row.")
        transformer.refuse_others(_TRANSFORMER_KEYS)
        output = "last_hidden_state" if head.pooling else "logits"
        for modality in ("text", "message"):
            call = transformer.within("modality_config").within(modality)
            call.choice("method", call.get("method", str, "forward"), ["forward"])
            call.choice("method_output_name", call.fields.get("method_output_name", output), [output])
        return head

    def _with_module(self, head: Head, kind: str, folder: str) -> Head:
        config = self._read(f"{folder}/{files.CONFIG}")
        if kind not in ("Pooling", "Dense", "Normalize", "LogitScore"):
            raise _lacking(kind)
        if kind != "Normalize" and not config.fields:
            raise InputError(
                f"The checkpoint lacks the {files.CONFIG} of its {kind} module, in a folder named like "
                f"1_{kind}. Download or save it again."
            )
        if kind == "Pooling" and head.task == "feature-extraction" and not head.pooling:
            pools_prompt = config.get("include_prompt", bool, True)
            return replace(head, pooling=_pooling_modes(config), pools_prompt=pools_prompt)
        if kind == "LogitScore" and head.task == "text-generation" and not head.tokens:
            tokens = config.get("true_token_id", int, -1), config.get("false_token_id", int)
            return replace(head, tokens=tuple(token for token in tokens if token is not None))
        if kind in ("Dense", "Normalize") and head.pooling:
            for key in ("module_input_name", "module_output_name"):
                config.choice(key, config.get(key, str, _VECTORS[0]), _VECTORS)
            return replace(
                head, steps=(*head.steps, _dense(folder, config) if kind == "Dense" else "normalize")
            )
        raise _lacking(kind, " at that place in the list")

    def _modules(self) -> list[tuple[str, str]]:
        """Return each module's class and folder. Classes have moved between releases, so only names count."""
        path = self._checkpoint.path(files.MODULES, self._progress)
        try:
            listed = decode(list[dict[str, Any]], json.loads(read_text(path)))
            modules = [(decode(str, each["type"]), decode(str, each["path"])) for each in listed]
        except (ValueError, KeyError, RecursionError):
            modules = []
        if not modules:
            raise InputError(f"{path} must list modules, each with a type and a path. Download it again.")
        return [
            (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, folder)
            for kind, folder in modules
        ]

    def _label_names(self) -> tuple[str, ...]:
        names = self._config.get("id2label", dict[str, Any], {})
        if (count := len(names) or self._config.count("num_labels", 2)) > _MOST_LABELS:
            raise InputError(
                f"{files.CONFIG} has {count} labels, over the limit of {_MOST_LABELS}. Correct it."
            )
        return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))

    def _token_id(self, word: str) -> int:
        vocabulary = self._read("tokenizer.json").within("model").fields.get("vocab")
        if not isinstance(vocabulary, dict) or word not in vocabulary:
            raise UnsupportedError(
                f"A language model scores by its logits for 'yes' and 'no', and this tokenizer.json has no "
                f"token {word!r}. Save it with sentence-transformers, with a LogitScore module."
            )
        return decode(int, vocabulary[word])

    def _is_a(self, suffix: str) -> bool:
        names = self._config.fields.get("architectures")
        return isinstance(names, list) and any(str(name).endswith(suffix) for name in names)

    def _read(self, name: str) -> _Document:
        if name not in self._checkpoint.files:
            return _Document(name, {})
        return _Document(name, read_document(self._checkpoint.path(name, self._progress), MAX_TABLE_BYTES))


def _pooling_modes(config: _Document) -> tuple[PoolingMode, ...]:
    modes = config.fields.get("pooling_mode")
    modes = modes or [mode for key, mode in _OLDER_MODES.items() if config.get(key, bool)] or "mean"
    listed = modes if isinstance(modes, list) else [modes]
    return tuple(config.choice("pooling_mode", mode, get_args(PoolingMode)) for mode in listed)


def _dense(folder: str, config: _Document) -> Dense:
    return Dense(
        folder,
        config.count("in_features", 0),
        config.count("out_features", 0),
        has_bias=config.get("bias", bool, True),
        activation=config.activation("activation_function", Activation) or "Tanh",
        has_residual=config.get("use_residual", bool, False),
    )


def _lacking(kind: str, where: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"{files.MODULES} lists the module {kind!r:.100}, which is not supported{where}. A model can be a "
        "Transformer with Pooling and then any of Dense and Normalize, or one with a LogitScore."
    )
