"""Loads a built or packed model, and generates from it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import numpy as np

from stages.errors import InputError
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.runtime.base_program import BaseProgram
from stages.lib.runtime.bundle import Bundle, PartFiles, adapter_id, read_generation_config
from stages.lib.runtime.completion import Completion, Update
from stages.lib.runtime.generation import cancelling, metrics, relay
from stages.lib.runtime.options import RunOptions
from stages.lib.runtime.prompts import (
    Prompt,
    Prompts,
    answer_readers,
    listed,
    new_token_budget,
    open_pictures,
    tokenize,
)
from stages.lib.runtime.results import Generation, Load
from stages.lib.runtime.sampling.checkpoint_settings import CheckpointSettings
from stages.lib.runtime.sampling.decoding import Decoding
from stages.lib.runtime.sampling.sampler import Constraint, Sampling
from stages.lib.runtime.scheduling.batcher import Batcher
from stages.lib.runtime.scheduling.worker import Worker
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.session import Session
from stages.lib.runtime.spans import Features, Span, image_span, join_features
from stages.lib.runtime.speculation.opening import open_guessing
from stages.lib.runtime.state.budget import default_budget
from stages.lib.runtime.text.codec import TextCodec
from stages.lib.runtime.text.conversation import Conversation, Video
from stages.lib.runtime.text.stream import TextStream
from stages.lib.runtime.vision.pictures import Picture, PictureReader, tower_runs
from stages.lib.runtime.vision.tower import encode_image, fixed_grids, max_patches
from stages.progress import Progress


class Program(BaseProgram):
    """A loaded model. Use it in a `with` block, or call `close`. Any number of threads may share it."""

    def __init__(
        self,
        bundle: Bundle,
        open_session: Callable[[PartFiles], Session],
        progress: Progress | None = None,
        as_opened: Callable[[ProgramSpec], ProgramSpec] = lambda spec: spec,
        options: RunOptions | None = None,
    ) -> None:
        """`as_opened` amends the language half's spec, once `open_session` has opened an edited graph.

        `options` give the budget for state, and the sizes with which `open_session` opens the program.
        """
        options = options or RunOptions()
        super().__init__(bundle, open_session, progress)
        self.facts.check_context(options.ctx_len)
        self.codec = TextCodec(bundle.model, self._files.opening)
        self.codec.decode([])  # This reads the tokenizer, which is then safe from a rename of its folder.
        self._settings = CheckpointSettings(
            read_generation_config(bundle.model), self.facts.vocab_size, self.facts.stop_token_ids
        )
        specs = [spec.resized(options.ctx_len, options.slots) for spec in bundle.stateful_specs]
        if not (specs and specs[0].part.prefills and specs[-1].part.decodes):
            raise InputError(
                f"{', '.join(bundle.programs)} cannot both prefill and decode. Build or pack again."
            )
        with ExitStack() as self._sessions:
            sessions = [self.open_part(spec) for spec in specs]
            if not isinstance(sessions[-1], type(sessions[0])):
                raise InputError(
                    f"Prefill would run on {sessions[0].runner}, and decode on {sessions[-1].runner}. They "
                    "hold state differently, so build both for the devices that this machine has."
                )
            spec = as_opened(specs[0])
            budget = options.state_bytes or default_budget(bundle.weight_bytes)
            guessing = open_guessing(self, spec, sessions, options, budget)
            self._sequences, speculator = guessing.sequences, guessing.speculator
            if speculator and speculator.drafter:
                self._sessions.callback(speculator.drafter.sequences.runner.close)
            self._sessions = self._sessions.pop_all()
        grids = fixed_grids(bundle.tower_spec) if bundle.tower_spec else []
        self._pictures = PictureReader(
            bundle.model, self.facts, grids, self._files.opening, max_patches(sessions[0])
        )
        self.notes += (guessing.note,) if guessing.note else ()
        self.speculation = guessing.methods
        """The methods that guess tokens ahead, such as `("lookup", "draft")`. It may be empty."""
        self.speculator = speculator
        """What chooses the guesses, if any method does. Only benchmarks and tests need it."""
        self._batcher = batcher = Batcher(self._sequences, self.facts.stop_token_ids, speculator)
        self._scheduler, self._worker = batcher.scheduler, Worker(batcher)
        self._sessions.callback(self._sequences.runner.close)
        assert spec.shapes is not None
        self.ctx_len = spec.shapes.ctx_len
        self.slots = self._sequences.allocator.rows
        """How many prompts are served at once."""
        self.token_capacity = self._sequences.allocator.capacity
        """How many tokens fit at once, over all of them. Requests that share a prefix count it once."""
        self.adapters = bundle.adapters
        """The names of the LoRA adapters that a request may choose."""
        self.vocab_size = self.facts.vocab_size
        self.stop_token_ids = self.facts.stop_token_ids
        self.says_whether_to_sample = self._settings.says_whether_to_sample
        """Whether the checkpoint's generation_config.json chooses between sampling and greedy decoding."""
        self.runner = sessions[-1].runner

    @property
    def sequences(self) -> Sequences:
        """The program's slots, for a caller that drives them itself while nothing else generates."""
        self._check_open()
        return self._sequences

    @property
    def load(self) -> Load:
        """What the program has to do at this moment."""
        running, allocator = len(self._scheduler.running), self._sequences.allocator
        return Load(running, self._worker.waiting, self.slots, allocator.kept_bytes)

    @property
    def snapshot_limit(self) -> int:
        """The most bytes of host memory that hold earlier requests' prefixes, apart from the slots."""
        return self._scheduler.prefixes.limit

    @snapshot_limit.setter
    def snapshot_limit(self, limit: int) -> None:
        self._worker.call(partial(self._scheduler.prefixes.set_limit, limit))

    @property
    def prefixes(self) -> dict[str, int]:
        """The number of tokens in each shipped prefix that requests start from, by the name of its file."""
        return self._batcher.shipped.lengths if self._batcher.shipped else {}

    def load_prefixes(self, runner_version: str) -> None:
        """Read the bundle's prefixes, before the first request. One that does not suit gets a note."""
        from stages.lib.runtime.scheduling.shipped import ShippedPrefixes

        self._batcher.shipped = shipped = ShippedPrefixes(self.sequences, self._scheduler)
        self._sessions.callback(shipped.close)
        with self._progress.task("Loading the prefixes"):
            self.notes += tuple(shipped.open(self.bundle.prefixes, self.runner, runner_version))

    def preload(self) -> None:
        """Read now what the first text or image would. After that, the program's folder may be replaced."""
        self.codec.load()
        if self.bundle.tower_spec:
            self._pictures.load()
            self._worker.call(lambda: self._tower)

    def generate(
        self,
        prompts: Prompts,
        *,
        adapter: str | Sequence[str | None] | None = None,
        images: Sequence[Any] = (),
        videos: Sequence[Any] = (),
        system: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        chat: bool = True,
        max_new_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_stop: bool = False,
        checkpoint_settings: bool | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = 0,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
        reuse_prefix: bool = True,
        on_text: Callable[[int, str], None] | None = None,
    ) -> Generation:
        """Continue each prompt: a text, a conversation or token ids. Each is shown the `images` and `videos`.

        `adapter` is one of `adapters` or None for the base model, or else a list with one for each prompt.
        `on_text` gets a prompt's index and the next piece of its answer, in the caller's thread. `Decoding`,
        `Sampling` and the method `sampling` describe the other keywords.
        """
        given = _given(
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
        )
        decoding = Decoding(
            max_new_tokens=max_new_tokens,
            sampling=replace(self.sampling(checkpoint_settings=checkpoint_settings, **given), seed=seed),
            stop=stop,
            ignore_stop=ignore_stop,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            reuse_prefix=reuse_prefix,
        )
        if decoding.max_new_tokens == 0 and prompt_logprobs is None:
            raise InputError("max-new-tokens is 0. Give 1 or more.")
        asked = listed(prompts, system=system, tools=tools, template_arguments=template_arguments)
        decodings = _with_adapters(decoding, adapter, len(asked))
        shown = [*images, *map(Video, videos)]
        pictures = self._prepare(asked, shown, chat=chat, max_new_tokens=max_new_tokens)

        started = perf_counter()
        spans = self._spans(asked, pictures, chat=chat)
        readers = [
            answer_readers(prompt, list(span.token_ids), self.codec, chat=chat)
            for prompt, span in zip(asked, spans, strict=True)
        ]
        streams = [stream for stream, _ in readers]
        updates: SimpleQueue[Update] = SimpleQueue()
        completions = self.submit(spans, decodings, updates.put if on_text else None, streams=streams)
        with cancelling(completions):
            if on_text:
                relay(updates, len(completions), on_text)
            outputs = [completion.wait() for completion in completions]
        speed = metrics(completions, perf_counter() - started, self._sequences.runner.limits.prompts_at_once)
        outputs = [
            reply.with_message(output) if reply else output
            for output, (_, reply) in zip(outputs, readers, strict=True)
        ]

        notes = {id(picture): picture.note for own in pictures for picture in own if picture.note}
        unread = {note for each in asked if isinstance(each, Conversation) for note in self.codec.notes(each)}
        unused = self._settings.notes(checkpoint_settings, given)
        return Generation(outputs, speed, (*notes.values(), *sorted(unread), *unused))

    def logits(
        self, rows: Sequence[Sequence[int]], *, adapter: str | Sequence[str | None] | None = None
    ) -> np.ndarray:
        """Return the next token's logits after each row of token ids, as [rows, vocabulary]."""
        prompts = listed(rows)
        spans = self._spans(prompts, self._prepare(prompts, (), chat=False), chat=False)
        decodings = _with_adapters(Decoding(0, reuse_prefix=False), adapter, len(spans))
        with cancelling(completions := self.submit(spans, decodings)):
            for completion in completions:
                completion.wait()
        return np.array([completion.logits for completion in completions])

    def sampling(self, *, checkpoint_settings: bool | None = None, **settings: Any) -> Sampling:
        """Return the given settings over the checkpoint's own. One that is None is not given.

        By default the checkpoint gives only what transformers' greedy answer depends on. With
        `checkpoint_settings=True` it also says how to sample, and with False it gives nothing.
        """
        return self._settings.sampling(checkpoint_settings, **_given(**settings))

    def encode(self, prompt: Prompt, *, images: Sequence[Any] = (), chat: bool = True) -> Span:
        """Return one prompt as `submit` takes it: tokenized, and with the features of its images."""
        prompts = listed([prompt])
        return self._spans(prompts, self._prepare(prompts, images, chat=chat), chat=chat)[0]

    def tokenize(self, prompt: Prompt) -> list[int]:
        """Return the ids that `encode` would give, without running the vision tower."""
        (pictures,) = self._prepare([prompt], (), chat=True)
        return [*map(int, tokenize(prompt, self.codec, self.facts, pictures, chat=True))]

    def submit(
        self,
        prompts: Sequence[Span],
        decoding: Decoding | Sequence[Decoding],
        on_update: Callable[[Update], None] | None = None,
        constraints: Sequence[Constraint | None] | None = None,
        streams: Sequence[TextStream] | None = None,
    ) -> list[Completion]:
        """Start to answer the prompts, and return at once. Each sequence has an item for each prompt.

        `on_update` is called on the scheduler's thread, so it must be quick and must not wait for the
        program. `streams` turn the answers into text. Without them, each answer is spelt as a new text.
        """
        decodings = [decoding] * len(prompts) if isinstance(decoding, Decoding) else decoding
        decodings = [self._fitted(prompt, decodings[index]) for index, prompt in enumerate(prompts)]
        completions = [
            Completion(
                replace(prompt, adapter=adapter_id(decodings[index].adapter, self.adapters)),
                decodings[index],
                self._with_stops(streams[index] if streams else self.codec.stream(), decodings[index]),
                self.stop_token_ids,
                index,
                on_update,
                constraints[index] if constraints else None,
            )
            for index, prompt in enumerate(prompts)
        ]
        self._worker.submit(completions)
        return completions

    def close(self) -> None:
        """Free the program's memory and devices. Calls that are under way raise `InputError`."""
        self._worker.close()
        super().close()

    def _check_open(self) -> None:
        self._worker.check_open()

    def _fitted(self, prompt: Span, decoding: Decoding) -> Decoding:
        """Return the decoding with its number of new tokens, or refuse a request that cannot be served."""
        decoding.sampling.check_tokens(self.vocab_size)
        if decoding.sampling.stop_strings:
            decoding = replace(decoding, stop=(*decoding.stop, *decoding.sampling.stop_strings))
        if decoding.max_new_tokens != 0:
            budget = new_token_budget(len(prompt), self.ctx_len, decoding.max_new_tokens)
            decoding = replace(decoding, max_new_tokens=budget)
        if decoding.prompt_logprobs is not None and prompt.lookahead.any():
            raise InputError(
                "This model's image tokens see later ones, so their prompt has no log-probabilities."
            )
        self._sequences.check(prompt)
        return decoding

    def _with_stops(self, stream: TextStream, decoding: Decoding) -> TextStream:
        """A stop string sees the special tokens that it spells. One that ends the answer is no text."""
        for stop in decoding.stop:
            stream.keep(stop)
        stream.drop([*decoding.stop_token_ids, *(() if decoding.ignore_stop else self.stop_token_ids)])
        return stream

    @cached_property
    def _tower(self) -> Session:
        assert self.bundle.tower_spec is not None
        return self.open_part(self.bundle.tower_spec)

    def _prepare(
        self,
        prompts: Sequence[Prompt],
        images: Sequence[Any],
        *,
        chat: bool,
        max_new_tokens: int | None = None,
    ) -> list[list[Picture]]:
        """Return each prompt's pictures. Load what the prompts need, so that it stays out of the metrics."""
        self._check_open()
        if any(isinstance(prompt, str | Conversation) for prompt in prompts):
            self.codec.load()
        pictures = open_pictures(
            prompts,
            images,
            self._pictures,
            self.codec,
            self.facts,
            chat=chat,
            ctx_len=self.ctx_len,
            max_new_tokens=max_new_tokens,
        )
        if any(pictures):
            self._worker.call(lambda: self._tower)
        return pictures

    def _spans(
        self, prompts: Sequence[Prompt], pictures: Sequence[Sequence[Picture]], *, chat: bool
    ) -> list[Span]:
        token_ids = [
            tokenize(prompt, self.codec, self.facts, own, chat=chat)
            for prompt, own in zip(prompts, pictures, strict=True)
        ]
        for ids, own in zip(token_ids, pictures, strict=True):
            if own:  # The tower is slow, so it does not run for a prompt that cannot fit.
                new_token_budget(len(ids), self.ctx_len, None)
        distinct = {id(picture): picture for own in pictures for picture in own}
        features = {key: self._features(picture) for key, picture in distinct.items()}

        def span(ids: np.ndarray, own: Sequence[Picture]) -> Span:
            if not own or self.facts.vision is None:
                return Span(ids)
            joined = join_features([features[id(picture)] for picture in own])
            return image_span(ids, [grid for _, grid in tower_runs(own)], joined, self.facts.vision)

        return list(map(span, token_ids, pictures))

    def _features(self, picture: Picture) -> Features:
        """Run the tower between steps of the scheduler, since it may share their device."""
        assert self.bundle.tower_spec is not None
        encode = partial(encode_image, self._tower, self.bundle.tower_spec)
        return join_features([self._worker.call(partial(encode, *run)) for run in tower_runs([picture])])


def _with_adapters(decoding: Decoding, adapter: Any, prompts: int) -> list[Decoding]:
    """Return a decoding for each prompt, from one adapter for all or a list of them."""
    names = adapter if isinstance(adapter, list | tuple) else [adapter] * prompts
    if len(names) != prompts:
        raise InputError(f"adapter lists {len(names)} for {prompts} prompts. Give one, or one for each.")
    return [replace(decoding, adapter=name) for name in names]


def _given(**settings: Any) -> dict[str, Any]:
    return {name: x for name, x in settings.items() if x is not None}
