"""Loads a built or packed model, and generates from it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import numpy as np

from stages.errors import InputError
from stages.lib.ir.program_spec import ProgramSpec
from stages.lib.models.facts import ModelFacts
from stages.lib.runtime.bundle import Bundle, Part
from stages.lib.runtime.conversation import Conversation
from stages.lib.runtime.generation import Completion, complete
from stages.lib.runtime.images import Picture, load_processor, pixel_values
from stages.lib.runtime.prompts import (
    Prompt,
    Prompts,
    answer_stream,
    listed,
    new_token_budget,
    open_pictures,
    tokenize,
)
from stages.lib.runtime.results import Generation, Output
from stages.lib.runtime.sampling import Sampler, Sampling
from stages.lib.runtime.sequences import Sequences
from stages.lib.runtime.session import Session
from stages.lib.runtime.spans import Span, image_span, join_features
from stages.lib.runtime.text import TextCodec
from stages.lib.runtime.tower import compiled_grids, encode_image
from stages.progress import Progress


class Program:
    """A loaded model. Use it in a `with` block, or call `close`. One thread at a time may generate."""

    def __init__(
        self,
        bundle: Bundle,
        open_session: Callable[[Part], Session],
        progress: Progress | None = None,
        as_opened: Callable[[ProgramSpec], ProgramSpec] = lambda spec: spec,
    ) -> None:
        """`as_opened` amends the language half's spec, once `open_session` has opened an edited graph."""
        self._bundle, self._open_session, self._progress = bundle, open_session, progress or Progress()
        self._facts = ModelFacts.read(bundle.model)
        self._specs = {part: ProgramSpec.read(files.folder) for part, files in bundle.programs.items()}
        self.codec = TextCodec(bundle.model)
        self._closed = False
        parts = ["lang"] if "lang" in self._specs else ["prefill", "decode"]
        with ExitStack() as self._sessions:
            sessions = [self._open(part) for part in parts]
            if type(sessions[0]) is not type(sessions[-1]):
                raise InputError(
                    f"Prefill would run on {sessions[0].runner}, and decode on {sessions[-1].runner}. They "
                    "hold state differently, so build both for the devices that this machine has."
                )
            self._sessions = self._sessions.pop_all()
        spec = as_opened(self._specs[parts[0]])
        self._sequences = Sequences(spec, sessions[0], sessions[-1])
        assert spec.shapes is not None
        self.ctx_len = spec.shapes.ctx_len
        self.slots = self._sequences.slots
        """How many prompts are served at once."""
        self.vocab_size = self._facts.vocab_size
        self.stop_token_ids = self._facts.stop_token_ids
        self.runner = sessions[-1].runner
        self.notes = (*self._facts.notes, *bundle.notes)

    @property
    def sequences(self) -> Sequences:
        """The program's slots, for a caller that drives them itself."""
        self._check_open()
        return self._sequences

    def generate(
        self,
        prompts: Prompts,
        *,
        images: Sequence[Path] = (),
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        chat: bool = True,
        ignore_stop: bool = False,
        on_text: Callable[[int, str], None] | None = None,
    ) -> Generation:
        """Continue each prompt, a text or token ids. Every prompt is shown all the `images`.

        `on_text` gets a prompt's index and the next piece of its answer.
        """
        sampling = Sampling(temperature, top_p, seed)
        asked = listed(prompts)
        pictures = self._prepare(asked, images)
        self.codec.decode([])
        stops = () if ignore_stop else self._facts.stop_token_ids

        started = perf_counter()
        spans = self._spans(asked, pictures, chat=chat)
        streams = [
            answer_stream(prompt, span.token_ids, self.codec, chat=chat)
            for prompt, span in zip(asked, spans, strict=True)
        ]
        texts = [""] * len(spans)

        def show(index: int, token: int | None) -> None:
            piece = streams[index].flush() if token is None else streams[index].push(token)
            texts[index] += piece
            if piece and on_text:
                on_text(index, piece)

        completions = [
            Completion(
                span,
                new_token_budget(len(span), self.ctx_len, max_new_tokens),
                Sampler(sampling, index),
                partial(show, index),
            )
            for index, span in enumerate(spans)
        ]
        metrics = complete(self._sequences, completions, stops, started)

        for index in range(len(spans)):
            show(index, None)
        outputs = [Output(each.token_ids, text) for each, text in zip(completions, texts, strict=True)]
        return Generation(outputs, metrics, tuple(picture.note for picture in pictures if picture.note))

    def logits(self, rows: Sequence[Sequence[int]]) -> np.ndarray:
        """Return the next token's logits after each row of token ids, as [rows, vocabulary]."""
        prompts = listed(rows)
        waiting = self._spans(prompts, self._prepare(prompts, ()), chat=False)
        logits = []
        for start in range(0, len(waiting), self.slots):
            self._sequences.release_all()
            batch = self._sequences.extend(dict(enumerate(waiting[start : start + self.slots])))
            logits += [batch[slot][-1] for slot in sorted(batch)]
        return np.stack(logits)

    def close(self) -> None:
        """Free the program's memory and devices."""
        self._closed = True
        self._sessions.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("The program is closed. Load it again.")

    def _open(self, part: str) -> Session:
        if part not in self._specs:
            raise InputError(
                f"There is no {part} program among {', '.join(self._specs)}. Build or pack again."
            )
        with self._progress.task(f"Loading the {part} program"):
            session = self._open_session(self._bundle.programs[part])
        self._sessions.callback(session.close)
        return session

    @cached_property
    def _tower(self) -> tuple[Session, Any]:
        return self._open("vision"), load_processor(self._bundle.model)

    def _prepare(self, prompts: Sequence[Prompt], images: Sequence[Path]) -> list[Picture]:
        """Load whatever these prompts need, so that loading stays out of the metrics."""
        self._check_open()
        if any(isinstance(prompt, str | Conversation) for prompt in prompts):
            with self._progress.task("Loading the tokenizer"):
                self.codec.load()
        grids = compiled_grids(self._specs["vision"]) if "vision" in self._specs else []
        pictures = open_pictures(images, grids, self._facts.vision if grids else None)
        if pictures:
            _ = self._tower
        return pictures

    def _spans(self, prompts: Sequence[Prompt], pictures: Sequence[Picture], *, chat: bool) -> list[Span]:
        grids = [picture.grid for picture in pictures]
        token_ids = [tokenize(prompt, self.codec, self._facts, grids, chat=chat) for prompt in prompts]
        if not pictures or self._facts.vision is None:
            return [Span(ids) for ids in token_ids]
        session, processor = self._tower
        inputs = (
            (pixel_values(processor, picture.image, picture.grid), picture.grid) for picture in pictures
        )
        features = join_features([encode_image(session, self._specs["vision"], *image) for image in inputs])
        return [image_span(ids, grids, features, self._facts.vision) for ids in token_ids]
