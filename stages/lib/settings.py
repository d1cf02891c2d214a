"""These are the keys that all stages share.

The docstring under a key is its description for users, in `--help`, in completion and in the reference.
"""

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
    """This is the folder or Hub id of an adapter that peft wrote."""
    revision: str | None = None
    """This is the adapter's commit, tag or branch on the Hub. Null is `main`."""
    subfolder: str | None = None
    """This is the folder inside the adapter's repository that holds it."""
    base_tokenizer: bool = False
    """True accepts an adapter that brings another vocabulary, chat template or stop token.

    Such an adapter is otherwise refused, since all requests share the base's tokenizer and generation
    settings.
    """


@dataclass(frozen=True)
class ModelConfig:
    """These keys say which checkpoint is built.

    `model=NAME` takes a preset, a Hub id such as `Owner/Name`, a folder, or a LoRA adapter, which finds its
    own base. A preset wins over a folder of its name, so write `./llama` for the folder.
    """

    source: str | None = None
    """This is the checkpoint's Hub id, folder or `.gguf` file. `model=Owner/Name` and `model=PATH` set it."""
    revision: str | None = None
    """This is the commit, tag or branch to take from the Hub.

    Null is `main`, and some presets pin a commit. A branch is resolved at each run, and offline its last
    answer is used. A commit needs no network once it is downloaded.
    """
    subfolder: str | None = None
    """This is the folder inside the repository that holds the config, the weights and the tokenizer."""
    gguf_file: str | None = None
    """This is the GGUF file to build, by its path inside the folder or repository.

    Any file of a split model names them all. Null takes the weights that transformers saved, or else the only
    GGUF model that is there.
    """
    adapter: str | None = None
    """This LoRA adapter, a folder or a Hub id, is merged into the weights as they are read.

    It is laid over `model`, whichever base it names. `false` leaves out an adapter that lies beside the
    weights.
    """
    adapter_revision: str | None = None
    """This is the commit, tag or branch of `model.adapter`. Null is `main`."""
    adapter_subfolder: str | None = None
    """This is the folder inside the repository of `model.adapter` that holds it."""
    adapters: dict[str, str | AdapterConfig] = field(default_factory=dict, hash=False)
    """These LoRA adapters are kept apart from the weights, so that each request can choose one.

    `model.adapters.NAME=SOURCE` adds one, and the keys under that name say more of it. A name is a letter,
    and then up to 63 letters, digits, dots, dashes or underscores.
    """
    miniature: str | None = None
    """A miniature of this model type is built in place of a checkpoint.

    A miniature has the real architecture with a few small layers and random weights. It is made offline, and
    its text means nothing.
    """
    seed: int = 0
    """This seeds a miniature's random weights. It is from 0 to 2^32 - 1."""
    real_preset: str | None = None
    """This is the real model that a miniature's note suggests in its place. Presets set it."""
    layers: int | None = None
    """Only the first so many layers are kept, for a quick trial. Null keeps all."""
    vision: bool | None = None
    """This says whether the vision tower, the part of a model that reads images, is built.

    Null builds it for the families that are known to work, if the checkpoint has its weights and an image
    processor, and otherwise says why not. True tries the tower of any model type, and fails if it cannot be
    built. False builds for text only.
    """
    split_images: bool = True
    """This says whether a processor that cuts an image into tiles, as SmolVLM's does, may do so.

    False shows each image as one tile, which is faster and loses fine detail.
    """
    chat_template: str | None = None
    """This file replaces the checkpoint's chat templates.

    It holds Jinja, or JSON with a `chat_template`, and a pack carries it. It counts as your own text, so see
    `cache.push_private`.
    """
    use: str | None = None
    """This says what the model is built to do.

    Null infers it from the checkpoint. A use of your own is named by its importable module.
    """

    def __post_init__(self) -> None:
        _check_count("model.layers", self.layers)
        if not (self.source or self.miniature):
            raise InputError("No model is named. Give model=PRESET, model=Owner/Name or model=FOLDER.")
        if self.source and self.miniature:
            raise InputError("Both model.source and model.miniature are set. Keep one of them.")
        for key in ("subfolder", "gguf_file"):
            if getattr(self, key) and not self.source:
                raise InputError(f"model.{key} is set, but a miniature has none. Remove it.")
        if (self.adapter_revision or self.adapter_subfolder) and not self.adapter:
            raise InputError(
                "model.adapter_revision and model.adapter_subfolder need model.adapter. "
                "With model=ADAPTER, give model.revision and model.subfolder instead."
            )
        for key in ("subfolder", "gguf_file", "adapter_subfolder"):
            if (inner := Path(getattr(self, key) or "")).is_absolute() or ".." in inner.parts:
                raise InputError(f"model.{key} is {inner}. Give a path inside the repository or folder.")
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
    """These keys steer speculative decoding.

    A program guesses the next few tokens, checks them all in one run and keeps the right ones, so the same
    answer comes sooner.
    """

    method: Speculation = "auto"
    """This says where the guesses come from.

    `lookup` takes what followed an earlier match in the request's own text, `mtp` asks the checkpoint's own
    draft head, and `draft` asks `speculation.model`. `auto` uses those that there are, but only where that
    pays and cannot change a token. A pack keeps its method, unless you give another beside `--program`.
    """
    model: str | None = None
    """This is the draft: a smaller checkpoint with the same vocabulary, named as `model` is."""
    precision: str | None = None
    """This is the draft's precision, which needs `speculation.model`. Null is the model's."""
    guesses: int | None = None
    """A step checks at most this many guesses for one answer, from 1 to 8.

    Null is 3 on `ai100` and `hexagon`, whose shapes are fixed, and 8 elsewhere.
    """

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
    """These keys say where finished stages are kept. They hold for a whole run, and cannot be swept."""

    dir: str | None = None
    """This is the cache's folder on this machine.

    Null is `$PIPELINE_CACHE`, or else `qpc-pipeline` in the user's cache folder.
    """
    remote: str | None = None
    """This is a cache that machines share.

    It is a folder, or a URL of any fsspec file system that is installed, such as `s3://bucket/prefix` with
    the `s3` extra.
    """
    push: bool = True
    """This says whether what is built here is written to `cache.remote`. False only reads it."""
    push_private: bool = False
    """True also pushes what holds your own text.

    That is whatever is made from `evaluate.data`, your own task files, `prefixes` or `model.chat_template`,
    and the statistics of a `quantize.calibration` file.
    """
    timeout_s: float = 30
    """The remote is given up once all its transfers have been silent for this many seconds."""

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
    """`hw=PRESET` chooses the hardware, and its target has the keys under `hw`, as its `Settings`."""
    batch_size: int
    """A program runs this many prompts at once. For a server, see `full_batch_size` instead."""
    prefill_seq_len: int
    """A prompt is read in chunks of this many tokens, which is called prefill.

    The default shrinks to what the model supports. A number that you give is refused if it is too large.
    """
    ctx_len: int | Literal["auto"]
    """This is the context: the most tokens of a prompt and its answer together.

    The default shrinks to what the model supports, and a number that you give is refused if it is too large.
    On `ai100`, `auto` takes the longest that the devices hold. A `cpu` program also takes the key beside
    `--program`.
    """
    full_batch_size: int | Literal["auto"] | None = None
    """This many requests run at once, each in a slot of state, which is called continuous batching.

    It needs `batch_size=1`. With null, `serve` on `cpu` takes 16. On `ai100`, `auto` takes the most that the
    devices hold, unless `ctx_len` is `auto` too. A `cpu` program also takes the key beside `--program`, up to
    4096.
    """
    kv_cache_batch_size: int | None = None
    """On `ai100` and `hexagon`, the state has this many slots, of which `full_batch_size` run at once.

    The others keep earlier conversations on the device. Each costs memory, but no time in a step.
    """
    comp_ctx_lengths: tuple[int, ...] | None = None
    """On `ai100`, a step reads only the shortest of these lengths of the cache that holds its tokens.

    `ctx_len` is always the last, and longer ones are dropped. Null is 4096, 8192 and so on, of which the five
    longest are kept, or none for a program that checks guesses. `[]` always reads the whole cache.
    """
    precision: str | None = None
    """This is the form in which the weights are stored.

    Fewer bits make a program smaller and faster, and less accurate. Null is the first that the target has.
    """
    mode: Literal["combined", "disaggregated"] = "combined"
    """`disaggregated` builds one program that reads prompts, and another that writes answers.

    They share their weights. `combined` does both in one program.
    """
    image_sizes: tuple[tuple[int, int], ...] = ()
    """These are the heights and widths of the images that validation tries.

    A target with fixed shapes, such as `ai100`, also compiles its vision tower for them. Give 1 to 64 pairs,
    with sides of up to 16,384 pixels.
    """
    prefixes: tuple[str, ...] = ()
    """These files hold the openings of conversations, such as an agent's instructions and tools.

    The build computes their state once, and a pack carries it. Give at most 64.
    """
    until: str | None = None
    """Only this stage and those that it needs are run. `until=compile` skips validation. Null runs all."""
    speculation: SpeculationConfig = field(default_factory=SpeculationConfig)
    cache: CacheConfig = field(default_factory=CacheConfig)
    executor: Literal["local", "ray"] = "local"
    """This says where the stages run.

    `ray` sends them to a Ray cluster, and needs the `ray` extra and a `cache.remote` that may be written.
    """
    jobs: int = 1
    """Up to this many stages run at once on this machine, each in a process of its own.

    A process takes seconds to start, so this pays for long stages such as AI 100 compiles.
    """
    memory_gib: float | None = None
    """The stages that run at once may use this many GiB together, by their estimates.

    A stage that needs more runs alone. Null is what is free.
    """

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
