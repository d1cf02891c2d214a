"""These are the keys that all stages share. conf/config.yaml holds their values and explains them."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from stages.errors import InputError
from stages.lib.parts import MOST_TENTATIVE, Speculation
from stages.user_cache import cache_root

MAX_COUNT = 2**24
MAX_IMAGE_SIDE = 16384
MAX_IMAGE_SIZES = 64
MAX_PREFIXES = 64
MACHINE_KEYS = ("cache", "executor", "jobs", "memory_gib")
"""They say where and how work is done, never what is built, so a whole sweep shares them."""


@dataclass(frozen=True)
class AdapterConfig:
    source: str
    revision: str | None = None
    subfolder: str | None = None
    base_tokenizer: bool = False


@dataclass(frozen=True)
class ModelConfig:
    source: str | None = None
    revision: str | None = None
    subfolder: str | None = None
    adapter: str | None = None
    adapter_revision: str | None = None
    adapter_subfolder: str | None = None
    adapters: dict[str, str | AdapterConfig] = field(default_factory=dict, hash=False)
    miniature: str | None = None
    seed: int = 0
    real_preset: str | None = None
    layers: int | None = None
    vision: bool | None = None
    split_images: bool = True
    chat_template: str | None = None
    use: str | None = None

    def __post_init__(self) -> None:
        _check_count("model.layers", self.layers)
        if not (self.source or self.miniature):
            raise InputError("No model is named. Give model=PRESET, model=Owner/Name or model=FOLDER.")
        if self.source and self.miniature:
            raise InputError("Both model.source and model.miniature are set. Keep one of them.")
        if self.subfolder and not self.source:
            raise InputError("model.subfolder is set, but a miniature has none. Remove it.")
        if (self.adapter_revision or self.adapter_subfolder) and not self.adapter:
            raise InputError(
                "model.adapter_revision and model.adapter_subfolder need model.adapter. "
                "With model=ADAPTER, give model.revision and model.subfolder instead."
            )
        for key in ("subfolder", "adapter_subfolder"):
            if (inner := Path(getattr(self, key) or "")).is_absolute() or ".." in inner.parts:
                raise InputError(f"model.{key} is {inner}. Give a path inside the repository, like fp16.")
        for name in self.adapters:
            self._check_adapter(name)
        if not 0 <= self.seed < 2**32:
            raise InputError(f"model.seed is {self.seed}. Give 0 to {2**32 - 1}.")

    def adapter_named(self, name: str) -> AdapterConfig:
        """Return one of `adapters`, for which a source alone is short."""
        return AdapterConfig(given) if isinstance(given := self.adapters[name], str) else given

    def with_adapter(self, name: str) -> Self:
        """Return the model with one of `adapters` as the adapter that is laid over it."""
        own = self.adapter_named(name)
        return replace(
            self,
            adapters={},
            adapter=own.source,
            adapter_revision=own.revision,
            adapter_subfolder=own.subfolder,
        )

    def _check_adapter(self, name: str) -> None:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_.-]{0,63}", name)):
            raise InputError(
                f"model.adapters has the name {name!r:.100}. Give a letter, and then up to 63 letters, "
                "digits, dots, dashes or underscores."
            )
        if self.adapter_named(name).source.strip().lower() in ("", "false"):
            raise InputError(f"model.adapters.{name} names no adapter. Give a folder or a Hub id.")
        self.with_adapter(name)


@dataclass(frozen=True)
class SpeculationConfig:
    method: Speculation = "auto"
    model: str | None = None
    precision: str | None = None
    guesses: int | None = None

    def __post_init__(self) -> None:
        if self.guesses is not None and not 1 <= self.guesses <= MOST_TENTATIVE:
            raise InputError(f"speculation.guesses is {self.guesses}. Give 1 to {MOST_TENTATIVE}.")
        if not self.model and (self.method == "draft" or self.precision):
            key = "precision" if self.precision else "method=draft"
            raise InputError(
                f"speculation.{key} needs a draft. Add speculation.model=CHECKPOINT, a smaller model with "
                "the same vocabulary."
            )


@dataclass(frozen=True)
class CacheConfig:
    dir: str | None = None
    remote: str | None = None
    push: bool = True
    push_private: bool = False
    timeout_s: float = 30

    def __post_init__(self) -> None:
        _check_positive("cache.timeout_s", self.timeout_s)

    @property
    def root(self) -> Path:
        return cache_root(self.dir)


@dataclass(frozen=True)
class Config:
    """A composed config also has a section for each stage that declares `settings`."""

    model: ModelConfig
    hw: dict[str, Any]
    """It is checked against the `Settings` of the target that it names."""
    batch_size: int
    prefill_seq_len: int
    ctx_len: int | Literal["auto"]
    full_batch_size: int | Literal["auto"] | None = None
    kv_cache_batch_size: int | None = None
    comp_ctx_lengths: tuple[int, ...] | None = None
    precision: str | None = None
    mode: Literal["combined", "disaggregated"] = "combined"
    image_sizes: tuple[tuple[int, int], ...] = ()
    prefixes: tuple[str, ...] = ()
    until: str | None = None
    speculation: SpeculationConfig = field(default_factory=SpeculationConfig)
    cache: CacheConfig = field(default_factory=CacheConfig)
    executor: Literal["local", "ray"] = "local"
    jobs: int = 1
    memory_gib: float | None = None

    def __post_init__(self) -> None:
        for key in (
            "batch_size",
            "prefill_seq_len",
            "ctx_len",
            "full_batch_size",
            "kv_cache_batch_size",
            "jobs",
        ):
            _check_count(key, getattr(self, key))
        for length in self.comp_ctx_lengths or ():
            _check_count("An entry of comp_ctx_lengths", length)
        _check_positive("memory_gib", self.memory_gib)
        if not 1 <= len(self.image_sizes) <= MAX_IMAGE_SIZES:
            raise InputError(
                f"image_sizes has {len(self.image_sizes)} sizes. Give 1 to {MAX_IMAGE_SIZES}, "
                "or build without the tower: model.vision=false."
            )
        for size in self.image_sizes:
            if not all(1 <= side <= MAX_IMAGE_SIDE for side in size):
                raise InputError(f"image_sizes has {list(size)}. Give sides of 1 to {MAX_IMAGE_SIDE} pixels.")
        if len(self.prefixes) > MAX_PREFIXES:
            raise InputError(f"prefixes has {len(self.prefixes)} files. Give at most {MAX_PREFIXES}.")
        if self.full_batch_size is not None and self.batch_size != 1:
            raise InputError(
                f"full_batch_size={self.full_batch_size} prefills one prompt at a time, "
                f"but batch_size is {self.batch_size}. Set only one of them."
            )
        if self.ctx_len == self.full_batch_size == "auto":
            raise InputError("ctx_len and full_batch_size share the memory, so only one of them can be auto.")
        slots, rows = self.kv_cache_batch_size, self.full_batch_size
        if slots and rows != "auto" and (rows is None or rows > slots):
            raise InputError(
                f"kv_cache_batch_size={slots} counts the slots of which full_batch_size run at once. "
                f"Give full_batch_size={slots} or less."
            )
        if self.executor == "ray" and not self.cache.remote:
            raise InputError("executor=ray passes artifacts through the remote cache. Add cache.remote=URL.")
        if self.executor == "ray" and not self.cache.push:
            raise InputError("executor=ray writes to the remote cache. Remove cache.push=false.")


def _check_count(key: str, value: int | str | None) -> None:
    if isinstance(value, int) and not 1 <= value <= MAX_COUNT:
        raise InputError(f"{key} is {value}. Give 1 to {MAX_COUNT}.")


def _check_positive(key: str, value: float | None) -> None:
    if value is not None and value <= 0:
        raise InputError(f"{key} is {value}. Give a number above 0.")
